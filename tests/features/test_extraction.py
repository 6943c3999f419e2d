import dataclasses
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import tcgl_jax
from tcgl_jax import Frames, UserError, build_index, classify, cli, embed, load_encoder, open_index, write_video
from tcgl_jax.data_pipelines.datasets.catalog import WHOLE_FILE, TimeRange
from tcgl_jax.encoders.base import ClipSelection
from tcgl_jax.features.cache import FeatureCache
from tcgl_jax.features.extraction import ExtractionRequest
from tcgl_jax.utils.files import get_cache_directory
from tests.data_pipelines.media import decode_video, encode_video
from tests.support import make_seeded_clips, run_config


def test_cache_key_covers_video_weights_and_sampling(pretrained_run, tmp_path):
    encoder = load_encoder(pretrained_run)
    frames = make_seeded_clips((40, 16, 16, 3))
    video_path = tmp_path / "a.mp4"
    write_video(video_path, frames, 25)

    def extract_features(encoder=encoder, max_segments=3, time_range=WHOLE_FILE, cache_name="shared"):
        requests = [ExtractionRequest(video_path, time_range)]
        feature_cache = FeatureCache(tmp_path / cache_name)
        ((_, (result,)),) = encoder.extract(requests, ClipSelection(max_segments=max_segments), feature_cache)
        return result.features

    original_features = extract_features()
    rgb_spec = dataclasses.replace(encoder.spec, clip=dataclasses.replace(encoder.spec.clip, input="rgb"))
    doubled_variables = jax.tree.map(lambda weight: 2 * weight, encoder.variables)
    variations = [
        {"max_segments": 2},
        {"time_range": TimeRange(0.5, 1.5)},
        {"encoder": dataclasses.replace(encoder, spec=rgb_spec)},
        {"encoder": dataclasses.replace(encoder, variables=doubled_variables)},
    ]
    for index, variation in enumerate(variations):
        assert not np.array_equal(extract_features(**variation), original_features)
        uncached_features = extract_features(**variation, cache_name=f"empty_{index}")
        np.testing.assert_array_equal(extract_features(**variation), uncached_features)

    for path in (tmp_path / "shared").rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:100])
    np.testing.assert_array_equal(extract_features(), original_features)
    # A cache directory that is a file cannot be written.
    np.testing.assert_array_equal(extract_features(cache_name=video_path.name), original_features)
    write_video(video_path, frames[::-1], 25)
    assert not np.array_equal(extract_features(), original_features)


def test_commands_and_tasks_encode_each_video_once(video_directory, tiny_hub_directory, tmp_path, encoded_videos):
    model = tiny_hub_directory / "xclip"
    shutil.copy(video_directory / "bob/0000.mp4", video_directory / "bob/copy.mp4")
    expected_embeddings = embed(video_directory, model).embeddings
    assert len(encoded_videos) == 10

    shutil.rmtree(get_cache_directory())
    build_index(video_directory, tmp_path / "index", model)
    np.testing.assert_array_equal(embed(tmp_path / "index").embeddings, expected_embeddings)
    assert classify(tmp_path / "index", labels="bob,hop") == classify(video_directory, model, labels="bob,hop")

    copied_directory = shutil.copytree(video_directory, tmp_path / "copied_videos")
    classify(copied_directory, model, examples=copied_directory)
    open_index(tmp_path / "index").search(copied_directory / "hop/0004.mp4")
    assert build_index(copied_directory, tmp_path / "other_index", model).embedded == 0
    run_config("linear", {"data.path": copied_directory, "data.test_fraction": 0.5}, tmp_path / "run", encoder=model)
    assert len(encoded_videos) == 20


def test_long_video_has_separate_whole_file_and_segment_entries(tiny_hub_directory, tmp_path, encoded_videos):
    video_path = tmp_path / "videos/a.mp4"
    write_video(video_path, make_seeded_clips((60, 16, 16, 3)), 3)
    encoder = load_encoder(tiny_hub_directory / "xclip")
    whole_file_embedding = encoder.embed_videos([video_path])
    assert build_index(video_path.parent, tmp_path / "index", encoder).segments == 2
    np.testing.assert_array_equal(encoder.embed_videos([video_path]), whole_file_embedding)

    segment_embeddings = encoder.embed_videos(np.split(decode_video(video_path), 2))
    np.testing.assert_allclose(embed(tmp_path / "index").embeddings[0], segment_embeddings.mean(0), atol=1e-3)
    assert [(row.start, row.end) for row in classify(tmp_path / "index", labels="bob,hop")] == [(0, 20)]
    assert encoded_videos.count(video_path) == 2


def test_prepare_jobs_fill_cache_without_duplicate_work(video_directory, tiny_hub_directory, tmp_path, encoded_videos):
    xclip = tiny_hub_directory / "xclip"
    resnet = tiny_hub_directory / "resnet"
    for job_index, expected_video_count in enumerate((4, 3, 3)):
        cli.main(["prepare", str(video_directory), f"--encoder={xclip}", "--jobs=3", f"--job={job_index}"])
        config = tcgl_jax.load_config("linear", {"data.path": video_directory, "encoder": resnet})
        assert len(tcgl_jax.prepare(config, job_index, 3)) == expected_video_count
    build_index(video_directory, tmp_path / "index", xclip)
    embed(video_directory, resnet)
    assert sorted(encoded_videos) == sorted(2 * list(video_directory.glob("*/*")))


def test_features_are_independent_of_device_count(video_directory, tiny_hub_directory, pretrained_run, tmp_path):
    models = [tiny_hub_directory / "xclip", tiny_hub_directory / "resnet", pretrained_run]
    command = [sys.executable, "-m", "tcgl_jax.cli", "embed", video_directory, "--out", tmp_path / "a.npz"]
    command += [f"--encoder={model}" for model in models]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "XDG_CACHE_HOME": str(tmp_path / "other_cache")}
    subprocess.run(command, check=True, env=environment)
    expected = embed(video_directory, models).embeddings
    np.testing.assert_allclose(np.load(tmp_path / "a.npz")["embeddings"], expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 9, 40), (33, 50, 21), (400, 16, 16)])
def test_in_memory_frames_match_lossless_file(video_directory, tiny_hub_directory, pretrained_run, tmp_path, shape):
    frames = make_seeded_clips((*shape, 3))
    path = encode_video(tmp_path / "a.mkv", frames, "ffv1", "bgr0")
    backbone = load_encoder(pretrained_run)
    for encoder in (backbone, load_encoder(tiny_hub_directory / "xclip")):
        embeddings = encoder.embed_videos([frames, list(frames), Frames(frames, 25), path])
        expected = np.broadcast_to(embeddings[-1], embeddings.shape)
        np.testing.assert_allclose(embeddings, expected, atol=1e-3 * np.abs(embeddings).max())

    assert tcgl_jax.check([frames])[0] == dataclasses.replace(tcgl_jax.check(path)[0], path="<frames 0>")
    assert tcgl_jax.check(Frames(frames, 50))[0].seconds == len(frames) / 50
    assert classify(frames, backbone, video_directory)[0].label == classify(path, backbone, video_directory)[0].label
    assert tcgl_jax.frame_strip(frames).size == tcgl_jax.frame_strip(path).size
    expected_shape = tcgl_jax.explain(backbone, path, seconds=0.4).heat.shape
    assert tcgl_jax.explain(backbone, frames, seconds=0.4).heat.shape == expected_shape

    build_index(video_directory, tmp_path / "index", tiny_hub_directory / "xclip")
    index = open_index(tmp_path / "index")
    assert index.search(frames)[0].path == index.search(path)[0].path


@pytest.mark.parametrize(
    "frames", [np.zeros((2, 8, 8, 3)), np.zeros((8, 8, 3), np.uint8), np.zeros((0, 8, 8, 3), np.uint8)]
)
def test_in_memory_frames_must_be_nonempty_uint8_video(frames):
    with pytest.raises(UserError, match="must be a non-empty uint8"):
        tcgl_jax.check(frames)
