import json
from pathlib import Path

from tests.data_pipelines.media import encode_video
from tests.support import make_seeded_clips


def test_check_reports_every_explicitly_named_file(run_command, tiny_overrides, tmp_path):
    text_file = tmp_path / "notes.txt"
    text_file.write_text("words")
    output = run_command("check", tiny_overrides["data.path"] / "bob", "--json", text_file, tmp_path / "missing.mp4")
    *video_rows, text_row, missing_row = json.loads(output)
    assert len(video_rows) == 10
    for row in video_rows:
        assert (row["frames"], row["height"], row["width"], row["error"]) == (72, 48, 64, None)
    for row in (text_row, missing_row):
        assert row["frames"] == 0
        assert row["error"]


def test_check_applies_exclude_patterns(run_command, tmp_path):
    (tmp_path / "old").mkdir()
    for name in ("a.mp4", "a_proxy.mp4", "old/b.mp4"):
        encode_video(tmp_path / name, make_seeded_clips((20, 32, 32, 3)))
    rows = json.loads(run_command("check", tmp_path, "--exclude", "old", "--exclude", "*_proxy.*", "--json"))
    assert [Path(row["path"]).name for row in rows] == ["a.mp4"]
