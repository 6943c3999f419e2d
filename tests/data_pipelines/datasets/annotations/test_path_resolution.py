"""Tests for resolving listed paths to scanned files."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tcgl_jax.data_pipelines.datasets.annotations.loading import read_annotations
from tcgl_jax.data_pipelines.datasets.annotations.row_matching import match_rows
from tcgl_jax.data_pipelines.datasets.annotations.rows import AnnotationRow
from tcgl_jax.data_pipelines.datasets.catalog import CatalogEntry, scan_directory
from tcgl_jax.errors import UserError
from tests.data_pipelines.media import encode_video, make_numbered_frames


def join_stems(paths):
    return " ".join(path.removesuffix(".mp4") for path in paths)


def resolve_stems(listed_stems, scanned_stems):
    """Returns the matched files and the missing rows. All values are space-separated paths without extensions."""
    rows = [AnnotationRow(f"{stem}.mp4", None) for stem in listed_stems.split()]
    files = [CatalogEntry(f"{stem}.mp4", None, stem) for stem in scanned_stems.split()]
    catalog = match_rows(rows, files, root=Path("/videos"))
    return join_stems(entry.path for entry in catalog.entries), join_stems(catalog.missing)


@pytest.mark.parametrize(
    ("listed_stems", "scanned_stems", "expected_paths", "expected_missing"),
    [
        ("d1/a d2/c", "d1/a c", "d1/a", "d2/c"),
        ("a missing", "a d2/missing", "a", "missing"),
        ("d1/a missing", "d1/a d2/missing", "d1/a", "missing"),
        ("/m/d1/a /m/b /m/d2/c", "d1/a b c", "d1/a b", "/m/d2/c"),
        ("d1/a d1/b d2/c", "x/d1/a x/d1/b old/d2/c", "x/d1/a x/d1/b", "d2/c"),
        ("a b missing", "x/a x/b x/old/missing", "x/a x/b", "missing"),
        ("videos/a other/b other/c", "a b c", "a", "other/b other/c"),
        ("d1/a /m/d2/c", "d1/a c", "d1/a", "/m/d2/c"),
        ("d1/a /m/d2/c /m/e", "d1/a d2/c e", "d1/a d2/c e", ""),
        ("a b c", "cat/a dog/b dog/old/c", "cat/a dog/b dog/old/c", ""),
        ("cat/a dog/b", "a b", "a b", ""),
        ("cat/a cat/b", "train/cat/a test/cat/b", "train/cat/a test/cat/b", ""),
    ],
)
def test_resolver_applies_one_prefix_rule_to_all_rows(listed_stems, scanned_stems, expected_paths, expected_missing):
    assert resolve_stems(listed_stems, scanned_stems) == (expected_paths, expected_missing)


@pytest.mark.parametrize(
    ("listed_stems", "scanned_stems", "message"),
    [
        ("a b c", "a d2/b d2/c", "do not share one prefix"),
        ("d1/a d2/b", "x/d1/a y/d2/b", "do not share one prefix"),
        ("d1/a d2/a", "a", "d1/a.mp4 and d2/a.mp4 could both be a.mp4"),
        ("cat/a", "train/cat/a test/cat/a", "could be train/cat/a.mp4 or test/cat/a.mp4"),
    ],
)
def test_resolver_rejects_ambiguous_prefix(listed_stems, scanned_stems, message):
    with pytest.raises(UserError, match=message):
        resolve_stems(listed_stems, scanned_stems)


@given(
    st.sets(st.sampled_from(["d1/a", "d1/b", "d1/e/a", "d2/a", "d2/c", "d2/e/b"]), min_size=2).map(sorted),
    st.sampled_from([("", ""), ("/mnt/data/", ""), ("C:/data/", ""), ("", "clips/")]),
    st.sampled_from(["missing", "old/d2/missing", "d1/missing"]),
)
def test_missing_file_never_resolves_to_unrelated_file_with_same_name(stems, prefixes, unrelated_stem):
    listed_prefix, scanned_prefix = prefixes
    listed_stems = " ".join(listed_prefix + stem for stem in stems)
    scanned_stems = " ".join(scanned_prefix + stem for stem in stems)
    missing_stem = f"{listed_prefix}d2/missing"
    result = resolve_stems(f"{listed_stems} {missing_stem}", f"{scanned_stems} {scanned_prefix}{unrelated_stem}")
    assert result == (scanned_stems, missing_stem)


@pytest.mark.parametrize("corrupt_directory", ["a", "replacement"])
@pytest.mark.parametrize("remaining_fraction", [0, 0.9])
def test_kinetics_clip_resolves_to_intact_copy(tmp_path, corrupt_directory, remaining_fraction):
    name = "abcdefghijk_000000_000010.mp4"
    for directory in (corrupt_directory, "train"):
        (tmp_path / directory).mkdir()
    intact_path = encode_video(tmp_path / "train" / name, make_numbered_frames(range(50)), movflags="faststart")
    content = intact_path.read_bytes()
    (tmp_path / corrupt_directory / name).write_bytes(content[: int(remaining_fraction * len(content))])
    csv_path = tmp_path / "train.csv"
    csv_path.write_text("label,youtube_id,time_start,time_end\nx,abcdefghijk,0,10")
    (entry,) = match_rows(read_annotations(csv_path, 1), scan_directory(tmp_path), tmp_path).entries
    assert (entry.path, entry.label) == (f"train/{name}", "x")
