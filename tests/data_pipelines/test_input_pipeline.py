"""Tests for the tf.data pipeline from prepared frames to batches."""

import dataclasses
import io

import jax
import numpy as np
import pytest
from PIL import Image

from tcgl_jax import load_config
from tcgl_jax.data_pipelines.cpu_tensorflow import tf
from tcgl_jax.data_pipelines.input_pipeline import InputPipeline
from tcgl_jax.data_pipelines.sampling import decoded_frame_cache
from tcgl_jax.data_pipelines.sampling.clips import Clip, Crop, CropSampler
from tcgl_jax.data_pipelines.sampling.examples import (
    Example,
    ExampleSource,
    create_labeled_examples,
    create_pretraining_examples,
)
from tcgl_jax.data_pipelines.video.writing import write_video
from tcgl_jax.models.preprocessing.transforms import resample_clips
from tcgl_jax.tasks.networks import (
    create_classifier_crop_sampler,
    get_classifier_batch_shapes,
    get_pretraining_batch_shapes,
)
from tests.data_pipelines.datasets.prepared_videos import (
    CLIP_FORMAT,
    prepare_dataset,
    read_counter_values,
    write_counter_videos,
)


@pytest.fixture
def root(tmp_path):
    return write_counter_videos(tmp_path)


def create_pretraining_pipeline(reader, videos):
    sampling_config = load_config("pretrain", {"sampling.frame_sets": 2, "sampling.interval": 3}).sampling
    crop_sampler = CropSampler(CLIP_FORMAT, "resized", min_scale=0.5, random_flip=True)
    return InputPipeline(reader, create_pretraining_examples(videos, sampling_config, crop_sampler, seed=0))


def test_snippets_match_order_labels_and_are_split_into_frame_sets(root):
    dataset, reader = prepare_dataset(root)
    (batch,) = create_pretraining_pipeline(reader, dataset.train[1:2]).iterate_batches(range(16), 16)
    assert batch["clips"].shape == (16, 2, 3, 2, 2, 16, 21, 3)
    assert batch["clips"].dtype == np.uint8
    frame_indices = read_counter_values(np.asarray(jax.vmap(resample_clips)(batch["clips"], batch["grid"])))
    snippet_stride = 7  # Four frames per snippet, and an interval of three.
    expected = snippet_stride * batch["order"][..., None, None] + np.array([[0, 1], [2, 3]])
    np.testing.assert_array_equal(frame_indices - frame_indices.min((2, 3, 4), keepdims=True), expected)
    assert len(np.unique(batch["order"].reshape(-1, 3), axis=0)) == 6


@pytest.mark.parametrize("input_kind", ["motion", "flow"])
def test_decoded_frame_cache_matches_uncached_decoding(root, input_kind, monkeypatch):
    y, x = np.indices((16, 24))
    frames = [np.stack([4 * y + index, 5 * x + 2 * index, np.full_like(y, 90)], -1) for index in range(40)]
    write_video(root / "videos/plain.mp4", np.uint8(frames), 25)
    dataset, reader = prepare_dataset(root)
    clip_format = dataclasses.replace(CLIP_FORMAT, input=input_kind)
    crop_sampler = CropSampler(clip_format, "resized", min_scale=0.5, random_flip=True)
    videos = [dataclasses.replace(dataset.train[1], first_frame=7, frame_count=30), dataset.train[2]]
    examples = create_pretraining_examples(videos, load_config("pretrain").sampling, crop_sampler, seed=0)
    pipeline = InputPipeline(reader, examples)

    (cached_batch,) = pipeline.iterate_batches(range(8), 8)
    monkeypatch.setattr(decoded_frame_cache, "MAX_CACHE_BYTES", 0)
    monkeypatch.setattr(decoded_frame_cache, "DecodedFrameCache", None)
    (uncached_batch,) = pipeline.iterate_batches(range(8), 8)
    # The two JPEG decoders round differently.
    assert np.abs(cached_batch.pop("clips").astype(int) - uncached_batch.pop("clips")).max() <= 4
    np.testing.assert_equal(cached_batch, uncached_batch)


def test_batch_depends_only_on_seed_and_step(root):
    dataset, reader = prepare_dataset(root)
    pipeline = create_pretraining_pipeline(reader, dataset.train)
    _, _, third_batch = pipeline.iterate_batches(range(12), 4)
    host_batches = [next(pipeline.iterate_batches(range(8, 16), 4, host_index, host_count=2)) for host_index in (0, 1)]
    for name, expected in third_batch.items():
        np.testing.assert_array_equal(np.concatenate([batch[name] for batch in host_batches]), expected)


def test_pipeline_disables_autotuning(root, monkeypatch):
    """Otherwise, closing the iterator would wait for the autotuner's thread."""
    dataset, reader = prepare_dataset(root)
    monkeypatch.setattr(tf.data.Dataset, "as_numpy_iterator", lambda tf_dataset: [tf_dataset.options()])
    (options,) = create_pretraining_pipeline(reader, dataset.train).iterate_batches(range(4), 4)
    assert options.autotune.enabled is False


@pytest.mark.parametrize("image_mode", ["RGB", "L"])
def test_crops_and_flips_match_pillow(tmp_path, image_mode):
    y, x = np.indices((16, 24))
    write_video(tmp_path / "videos/a.mp4", np.stack([y * 15, x * 10, x + y], -1)[None].astype(np.uint8), 25)
    dataset, reader = prepare_dataset(tmp_path)
    frame_indices = np.array([0])
    clips = [Clip(frame_indices, Crop(3, 9, 12, 12)), Clip(frame_indices, Crop(2, 4, 8, 10, flip=True))]
    examples = ExampleSource(
        lambda _: Example(dataset.train[:1] * 2, clips, {}),
        leading_shape=(2,),
        canvas_shape=(16, 21, Image.getmodebands(image_mode)),
        crops_fill_canvas=False,
    )
    (batch,) = InputPipeline(reader, examples).iterate_batches(range(1), 1)
    actual = resample_clips(batch["clips"][0], np.stack([clip.crop.compute_grid(12) for clip in clips]))

    (jpeg,) = reader.read_jpegs("a.mp4", frame_indices)
    image = Image.open(io.BytesIO(jpeg)).convert(image_mode)
    resized = np.array(image.crop((4, 2, 14, 10)).resize((12, 12), Image.Resampling.BILINEAR))
    np.testing.assert_allclose(actual.squeeze(), [np.array(image)[3:15, 9:21], resized[:, ::-1]], atol=4)


@pytest.mark.parametrize("config_name", ["pretrain", "pretrain_paper", "finetune", "finetune_paper"])
def test_batch_shapes_match_compiled_train_step(root, config_name):
    config = load_config(config_name, {"clip.frames": 4, "clip.size": 12, "clip.short_side": 16, "train.batch_size": 2})
    dataset, reader = prepare_dataset(root)
    if config.task == "finetune":
        crop_sampler = create_classifier_crop_sampler(config)
        examples = create_labeled_examples(dataset.train, [video.label for video in dataset.train], crop_sampler, 0)
        expected_shapes = get_classifier_batch_shapes(config)
    else:
        examples = create_pretraining_examples(dataset.train, config.sampling, CropSampler.from_config(config), 0)
        expected_shapes = get_pretraining_batch_shapes(config)
    (batch,) = InputPipeline(reader, examples).iterate_batches(range(2), 2)
    assert {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in batch.items()} == expected_shapes
