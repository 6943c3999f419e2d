"""Tests for recognizing the columns of a CSV annotation file."""

import pytest

from tcgl_jax.data_pipelines.datasets.annotations.csv_reader import read_csv_annotations
from tcgl_jax.data_pipelines.datasets.annotations.rows import AnnotationRow
from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE, TimeRange
from tcgl_jax.errors import UserError


def parse_csv(directory, text):
    path = directory / "list.csv"
    path.write_bytes(text.encode())
    return read_csv_annotations(path)


@pytest.mark.parametrize(
    ("headers", "values"),
    [
        ("Start (s),End (s)", "2,5"),
        ("start_sec,end_sec", "2,5"),
        ("StartTime,EndTime", "2,5"),
        ("STARTTIME,ENDTIME", "2,5"),
        ("start,stop", "2,5"),
        ("begin,end", "2,5"),
        ("from,to", "2,5"),
        ("t_start,t_end", "2,5"),
        ("Start time in seconds,End time in seconds", "2,5"),
        ("start [hh:mm:ss],end [hh:mm:ss]", "0:00:02,0:00:05"),
        ("start_ms,end_ms", "2000,5000"),
        ("start,duration", "2,3"),
        ("Start (s),Length (min)", "2,0.05"),
        ("start,end,duration,start_frame", "2,5,60,50"),
    ],
)
def test_time_headers_accept_common_spellings(tmp_path, headers, values):
    (row,) = parse_csv(tmp_path, f"path,label,{headers}\na.mp4,jump,{values}")
    assert row.time_range == TimeRange(2, 5)


@pytest.mark.parametrize(
    "header",
    [
        "path,class_name,subset,group_id",
        "File Name,Action,Set,Recording",
        "video_path,ClassLabel,partition,GroupName",
        "Video\nvideo,category,split,recording_id",
    ],
)
def test_path_label_split_and_group_headers_accept_common_spellings(tmp_path, header):
    rows = parse_csv(tmp_path, f"{header}\nday1/a.mp4,jump,test,one")
    assert rows == [AnnotationRow("day1/a.mp4", "test", "jump", "one")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,species\na.mp4,cat", "'species'.* could be the label"),
        ("path,\na.mp4,cat", "'unnamed column 2'.* could be the label"),
        ("path,k\na.mp4,1\nb.mp4,1", "'k'.* could be the label"),
        ("path,label,species\na.mp4,,cat", "'species'.* could be the label"),
        ("path,label,start_frame,end_frame\na.mp4,x,50,125", "'start_frame'.* could be the start or end"),
        ("path,label,Anfang,Ende\na.mp4,x,2,5", "'Anfang'.* could be the start"),
        ("path,label,start,fin\na.mp4,x,2,5", "'fin'.* could be the start or end"),
        ("path,label,end,duration\na.mp4,x,5,3", "'duration'.* could be the start or end"),
        ("path,label,offset,duration\na.mp4,x,2,3", "'offset'.* could be the start or end"),
        ("path,label,when\na.mp4,x,1:05", "'when'.* could be the start or end"),
        ("path,label,Subject ID\na.mp4,x,7", "'Subject ID'.* could be the group"),
        ("path,label,mouse_id\na.mp4,x,7\nb.mp4,y,7", "'mouse_id'.* could be the group"),
        ("path,label,usage\na.mp4,x,Training", "'usage'.* could be the split"),
        ("path,action,category\na.mp4,x,y", "two columns for the label, 'action' and 'category'"),
        ("path,start_ms,duration\na.mp4,2000,3", "'start_ms' and 'duration' names its unit"),
        ("path,start_ms\na.mp4,1:05", "'start_ms', '1:05' is not a number"),
    ],
)
def test_ambiguous_column_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse_csv(tmp_path, text)


def test_ignored_columns_cause_warning(tmp_path, caplog):
    text = "id,path,class_id,class_name,notes,duration,width,height,#subject\n1,a.mp4,0,jump,dark,9.5,240,320,7"
    assert parse_csv(tmp_path, text) == [AnnotationRow("a.mp4", None, "jump")]
    (warning,) = caplog.messages
    assert warning.endswith("'id', 'class_id', 'notes', 'duration', 'width', 'height'.")


def test_youtube_id_column_allows_trimmed_files(tmp_path):
    (row,) = parse_csv(tmp_path, "path,label,youtube_id,time_start,time_end\na.mp4,x,abcdefghijk,30,40")
    assert row.time_range.resolve_for_duration(10) == WHOLE_FILE
    assert row.time_range.resolve_for_duration(100) == TimeRange(30, 40, may_be_trimmed=True)
