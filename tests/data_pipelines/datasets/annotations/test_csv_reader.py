"""Tests for reading CSV annotation files, and for matching their rows to videos."""

import csv
import math

import pytest

from tcgl_jax.data_pipelines.datasets.annotations.loading import read_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry, TimeRange
from tcgl_jax.errors import UserError
from tests.data_pipelines.datasets.helpers import match_csv


@pytest.mark.parametrize(
    "text",
    [
        "path,label,split\ncat/é 1.mp4,cat,train\ndog/2.mp4,dog,test\n",
        "\ufeffPath;Label;Split\r\ncat\\é 1.mp4;Cat;Train\r\n;;\r\nDOG\\2.MP4;dog;TEST\r\n",
        'Videos\n\nsplit\tnotes\t"path"\tlabel\ntrain\t"a\tb"\t./cat/e\u0301 1.mp4\tcat\ntest\t\tdog/2.mp4\t dog \n',
        "sep=,\npath, split,\nC:\\data\\cat\\é 1.avi, train,\ndog/2, test,\ndog/2.mp4,test\n",
    ],
)
def test_csv_accepts_spreadsheet_dialects(tmp_path, text):
    catalog = match_csv(tmp_path, text, "cat/é 1.mp4", "dog/2.mp4")
    assert [(entry.path, entry.label, entry.split) for entry in catalog.entries] == [
        ("cat/é 1.mp4", "cat", "train"),
        ("dog/2.mp4", "dog", "test"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("where,label\na/1.mp4,x", "header row with a path column"),
        ("path,split\na/1.mp4,dev", "line 2: split must be"),
        ("path,split\na/1.mp4,train\nA/1.mp4,test", "both train and test"),
        ("path,split,start,end\na/1.mp4,train,0,5\na/1.mp4,test,4,9", "both train and test"),
        ("path,label\na/1.mp4,x\na/1.mp4,y", "both 'x' and 'y'"),
        ("path,label\na/1.mp4,x,y", "line 2 does not match the header"),
        ("path;start;end\na/1.mp4;1,500;", "decimal or thousands"),
        ("path;start;end\na/1.mp4;1.500;", "decimal or thousands"),
        ("path,start,end\na/1.mp4,5,2", "not after the start"),
        ("path,start,end\na/1.mp4,0,1:75", "line 2: in the column 'end', '1:75' is not a time"),
        ("path,start\na/1.mp4,1:60:00", "line 2: .*'1:60:00' is not a time"),
        ("path,start\na/1.mp4,1:1e1", "line 2: .*'1:1e1' is not a time"),
        ("path,split,group\na/1.mp4,train,Day 1\nb/1.mp4,test,day 1", "line 3: the group 'day 1' is in both.*line 2"),
        ("path,split,group\na/1.mp4,train,x\nb/1.mp4,val,x", "line 3: the group 'x' is in both train and validation"),
        ("path\n1.mp4", "could be a/1.mp4 or b/1.mp4"),
        ("path\nc/1.mp4", "None of the 1 listed"),
    ],
)
def test_csv_rejects_invalid_or_ambiguous_rows(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        match_csv(tmp_path, text, "a/1.mp4", "b/1.mp4")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["jump", "Jump.", "\uff4a\uff55\uff4d\uff50"], ["jump"] * 3),
        (["1", "1.0", "\uff11"], ["1"] * 3),
        (["1.1", "1.10", "10", "x2", "x²"], ["1.1", "1.10", "10", "x2", "x²"]),
    ],
)
def test_csv_merges_spellings_of_one_label(tmp_path, labels, expected):
    paths = [f"{index}.mp4" for index in range(len(labels))]
    lines = [f"{path},{label}" for path, label in zip(paths, labels, strict=True)]
    catalog = match_csv(tmp_path, "\n".join(["path,label", *lines]), *paths)
    assert [entry.label for entry in catalog.entries] == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,label\ntrain/1.mp4,x\ntest/2.mp4,x", ["train", "test"]),
        ("path,split\ntrain/1.mp4,test\ntest/2.mp4,", ["test", None]),
        ("path,label\ntest/2.mp4,x", [None]),
    ],
)
def test_csv_without_splits_inherits_directory_splits(tmp_path, text, expected):
    catalog = match_csv(tmp_path, text, "train/1.mp4", "test/2.mp4")
    assert [entry.split for entry in catalog.entries] == expected


def test_csv_reads_time_ranges_and_groups_and_reports_missing_files(tmp_path):
    text = "path;group;start;end\na.mp4;Day 1;0;2,5\na.mp4;day 1;1:02.5;\nmissing.mp4;;;\nb.mp4;;;"
    catalog = match_csv(tmp_path, text, "a.mp4", "b.mp4")
    assert [(entry.group, entry.time_range) for entry in catalog.entries] == [
        ("day 1", TimeRange(0, 2.5)),
        ("day 1", TimeRange(62.5, math.inf)),
        ("b.mp4", None),
    ]
    assert catalog.missing == ["missing.mp4"]


def test_csv_total_row_is_not_reported_as_missing(tmp_path):
    catalog = match_csv(tmp_path, "path,start,end\na.mp4,1,2\nTotal,1,2\nmissing.mp4,,\n", "a.mp4")
    assert catalog.missing == ["missing.mp4"]


def test_kinetics_csv_matches_trimmed_and_untrimmed_files(tmp_path):
    text = 'label,youtube_id,time_start,time_end,split\n"a, b",-a_cdefghij,10,20,train\n'
    text += "c,abcdefghijk,5,15,train\nd,ABCDEFGHIJK,5,15,val"
    catalog = match_csv(tmp_path, text, "x/-a_cdefghij_000010_000020.mp4", "abcdefghijk.mp4", "ABCDEFGHIJK.mp4")
    assert [(entry.path, entry.label, entry.time_range) for entry in catalog.entries] == [
        ("x/-a_cdefghij_000010_000020.mp4", "a, b", None),
        ("abcdefghijk.mp4", "c", TimeRange(5, 15, may_be_trimmed=True)),
        ("ABCDEFGHIJK.mp4", "d", TimeRange(5, 15, may_be_trimmed=True)),
    ]
    assert catalog.entries[1].public_id == "abcdefghijk_000005_000015"


def test_official_kinetics_csv_has_published_counts(real_data_directory):
    csv_path = real_data_directory / "protocols/kinetics400/kinetics-400_val.csv"
    with csv_path.open(newline="") as file:
        expected_labels = {f"{row['youtube_id']}.mp4": row["label"] for row in csv.DictReader(file)}
    files = [CatalogEntry(path, None, path) for path in expected_labels]
    entries = match_rows(read_annotations(csv_path.parent, 1), files).entries
    assert {entry.path: entry.label for entry in entries} == expected_labels
    assert len(entries) == 19906
    assert len(set(expected_labels.values())) == 400
