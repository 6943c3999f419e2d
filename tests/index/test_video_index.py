import json
import logging
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from tcgl_jax import Hit, build_index, classify, cli, embed, load_encoder, open_index, write_video
from tcgl_jax.data_pipelines.video.synthetic import render_motion
from tcgl_jax.encoders.calibration import Calibration
from tcgl_jax.encoders.routing import get_calibration
from tcgl_jax.features import extraction
from tcgl_jax.utils.arrays import l2_normalize
from tests.support import make_seeded_clips


def assert_scores_are_sorted_similarities(hits, similarities, tolerance):
    np.testing.assert_allclose([hit.score for hit in hits], np.sort(similarities)[::-1], atol=tolerance)


def get_record_file_bytes(index_directory):
    return sum(path.stat().st_size for path in index_directory.glob("*.bin"))


def test_search_matches_brute_force_over_embeddings(video_directory, pretrained_run, tmp_path):
    build_index(video_directory, tmp_path / "index", pretrained_run)
    index = open_index(tmp_path / "index")
    paths = sorted(video_directory.glob("*/*"))
    embeddings = l2_normalize(load_encoder(pretrained_run).embed_videos(paths))
    similarities = embeddings @ embeddings[3]
    assert index.search(paths[3])[0] == Hit(str(paths[3]), pytest.approx(1, abs=2e-5), start=0, end=2.84)
    hits = index.search(paths[3], k=99)
    assert [hit.path for hit in hits] == [str(paths[i]) for i in np.argsort(-similarities)]
    assert_scores_are_sorted_similarities(hits, similarities, tolerance=1e-5)


def test_open_index_sees_later_updates_and_compaction(video_directory, pretrained_run, tmp_path):
    new_videos = (video_directory / "bob").rename(tmp_path / "new_videos")
    query = new_videos / "0000.mp4"
    build_index(video_directory, tmp_path / "index", pretrained_run)
    index = open_index(tmp_path / "index")
    assert len(index.search(query, k=99)) == 8

    shutil.copytree(new_videos, video_directory / "bob")
    shutil.rmtree(video_directory / "circle")
    build_index(video_directory, tmp_path / "index", prune=True)
    build_index(video_directory, tmp_path / "rebuilt", pretrained_run)
    assert index.search(query, k=99) == open_index(tmp_path / "rebuilt").search(query, k=99)
    assert get_record_file_bytes(tmp_path / "index") == get_record_file_bytes(tmp_path / "rebuilt")


def test_search_locates_hit_in_long_video_and_skips_static_segment(pretrained_run, tmp_path):
    def render_two_seconds(motion):
        frames, _ = render_motion(motion, np.random.default_rng(0))
        return frames[:50]

    bob, sway, hop = map(render_two_seconds, ("bob", "sway", "hop"))
    static_frames = hop[-1:].repeat(50, 0)
    write_video(tmp_path / "videos/long.mp4", np.concatenate([bob, sway, hop, static_frames]), 25)
    write_video(tmp_path / "query.mp4", sway, 25)
    build_index(tmp_path / "videos", tmp_path / "index", pretrained_run, segment_seconds=2)
    index = open_index(tmp_path / "index")
    hits = index.search(tmp_path / "query.mp4")
    assert (hits[0].start, hits[0].end) == (2, 4)
    assert max(hit.end for hit in hits) <= 6
    assert index.search(tmp_path / "query.mp4", one_per_file=True) == hits[:1]
    assert index.search(tmp_path / "videos/long.mp4", start=4, end=6)[0].start == 4


def test_text_search_ranks_by_text_embedding(video_directory, tiny_hub_directory, tmp_path):
    encoder = load_encoder(tiny_hub_directory / "xclip")
    build_index(video_directory, tmp_path / "index", encoder)
    video_embeddings = l2_normalize(encoder.embed_videos(sorted(video_directory.glob("*/*"))))
    similarities = video_embeddings @ l2_normalize(encoder.embed_texts(["hop"])[0])
    hits = open_index(tmp_path / "index").search(text="hop", k=3)
    assert_scores_are_sorted_similarities(hits, np.sort(similarities)[-3:], tolerance=1e-5)


def test_default_encoders_decode_once_and_route_queries(video_directory, mock_hub, tmp_path, monkeypatch):
    decoded_jobs = []
    encode_jobs = extraction.encode_jobs

    def record_jobs(networks, jobs, *arguments):
        decoded_jobs.extend(jobs)
        return encode_jobs(networks, jobs, *arguments)

    monkeypatch.setattr(extraction, "encode_jobs", record_jobs)
    build_index(video_directory, tmp_path / "index")
    classify(video_directory, labels="bob,hop")
    mock_hub.clear()
    classify(video_directory, examples=video_directory)
    xclip_embeddings = embed(video_directory).embeddings
    assert len(decoded_jobs) == 10
    assert set(mock_hub) == {"xclip"}

    index = open_index(tmp_path / "index")
    paths = sorted(video_directory.glob("*/*"))
    siglip = load_encoder("siglip2")
    (text_embedding,) = siglip.embed_texts(["hop"])
    text_similarities = l2_normalize(siglip.embed_videos(paths)) @ l2_normalize(text_embedding)
    video_similarities = l2_normalize(xclip_embeddings) @ l2_normalize(xclip_embeddings[0])
    assert_scores_are_sorted_similarities(index.nearest(text_embedding, 10), text_similarities, tolerance=1e-4)
    assert_scores_are_sorted_similarities(index.nearest(xclip_embeddings[0], 10), video_similarities, tolerance=1e-4)
    assert index.search(text="hop")[0].score >= get_calibration(siglip, "text")(text_similarities.max() - 1e-4)
    assert index.search(paths[4])[0].path == str(paths[4])


def test_search_warns_if_all_scores_are_low(video_directory, mock_hub, tmp_path, monkeypatch, caplog):
    build_index(video_directory, tmp_path / "index")
    calibrations = load_encoder("siglip2").search_profile.calibrations
    for midpoint, expects_warning in ((-2, False), (2, True)):  # Every cosine similarity is between these.
        monkeypatch.setitem(calibrations, "text", Calibration(midpoint, 0.1))
        with caplog.at_level(logging.WARNING):
            open_index(tmp_path / "index").search(text="hop")
        assert ("Nothing matches well" in caplog.text) == expects_warning


@pytest.mark.parametrize("suffix", ["png", "JPG", "webp"])
def test_image_query_applies_exif_orientation(mock_hub, tmp_path, suffix):
    scenes = make_seeded_clips((3, 3, 4, 3)).repeat(16, 1).repeat(16, 2)
    write_video(tmp_path / "videos/a.mp4", scenes.repeat(50, 0), 5)  # Each scene lasts 10 seconds.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate by 90 degrees clockwise to display.
    image_path = tmp_path / f"query.{suffix}"
    Image.fromarray(np.rot90(scenes[1])).save(image_path, exif=exif, quality=98)
    build_index(tmp_path / "videos", tmp_path / "index")
    index = open_index(tmp_path / "index")
    rotated_query = index.create_query(image_path)
    upright_query = index.create_query(scenes[1:2])
    assert l2_normalize(rotated_query.vector) @ l2_normalize(upright_query.vector) > 0.995
    hit = index.search_moments(rotated_query._replace(calibration=None))[0]
    assert (hit.start, hit.end) == (10, 20)


def test_index_and_search_commands_find_identical_copy(video_directory, pretrained_run, tmp_path, capsys):
    def run_json_command(*arguments):
        cli.main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    original_path = video_directory / "bob/0000.mp4"
    copy_path = shutil.copy(original_path, video_directory / "copy.mp4")
    index_directory = tmp_path / "index"
    update = run_json_command("index", video_directory, "--encoder", pretrained_run, "--out", index_directory)
    assert update["embedded"] == 11
    expected_paths = {str(original_path), str(copy_path)}
    hits = run_json_command("search", index_directory, "-k", 2, copy_path)
    assert {hit["path"] for hit in hits} == expected_paths
    best_pair = run_json_command("search", index_directory, "--duplicates")[0]
    assert {best_pair["path"], best_pair["other_path"]} == expected_paths
