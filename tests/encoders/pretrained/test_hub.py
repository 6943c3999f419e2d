import hashlib
import json
import shutil
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

from tcgl_jax import UserError, load_encoder
from tcgl_jax.classification.serialization import compute_tarn_input
from tcgl_jax.data_pipelines.video.file_identity import compute_full_digest
from tcgl_jax.data_pipelines.video.formats import Segment
from tcgl_jax.data_pipelines.video.synthetic import render_motion
from tcgl_jax.encoders.pinning import load_pinned_encoder
from tcgl_jax.features.segment_features import SegmentFeatures
from tcgl_jax.models.tarn.layers import TARNConfig
from tests.support import compute_relative_error, load_reference_outputs, make_seeded_clips


def render_full_size_clip(frame_stride):
    """Returns one synthetic clip, uint8 [1, T, 224, 224, 3]."""
    frames = render_motion("hop", np.random.default_rng(0))[0]
    upscaled_frames = frames[::frame_stride, :, :48].repeat(5, 1).repeat(5, 2)
    return upscaled_frames[None, :, :224, :224]


@pytest.mark.parametrize("name", ["xclip", "resnet", "siglip"])
def test_tiny_video_embeddings_match_reference(tiny_hub_directory, name):
    clips = make_seeded_clips((2, 4, 16, 16, 3))
    expected = load_reference_outputs(f"tiny_{name}")["videos"]
    float32_embeddings = load_encoder(tiny_hub_directory / name, "float32").embed_clips(clips)
    np.testing.assert_allclose(float32_embeddings, expected, atol=1e-4)
    bfloat16_embeddings = load_encoder(tiny_hub_directory / name, "bfloat16").embed_clips(clips)
    assert bfloat16_embeddings.dtype == np.float32
    assert 0 < np.abs(bfloat16_embeddings - expected).max() < 0.05 * np.abs(expected).max()


def test_tiny_xclip_text_embeddings_and_logits_match_reference(tiny_hub_directory):
    encoder = load_encoder(tiny_hub_directory / "xclip", "float32")
    expected = load_reference_outputs("tiny_xclip")
    np.testing.assert_allclose(encoder.embed_texts(expected["texts"]), expected["text_features"], atol=1e-4)
    scorer = encoder.create_label_scorer(expected["texts"])
    logits = [scorer(encoder.encode(clip[None])) for clip in make_seeded_clips((2, 4, 16, 16, 3))]
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-3)
    with pytest.raises(UserError, match="at most 10 tokens"):
        encoder.embed_texts(["a " * 11])


def test_tiny_siglip_mixed_case_text_embeddings_match_reference(tiny_hub_directory):
    encoder = load_encoder(tiny_hub_directory / "siglip", "float32")
    expected = load_reference_outputs("tiny_siglip")
    np.testing.assert_allclose(encoder.embed_texts(expected["texts"]), expected["text_features"], atol=1e-4)
    with pytest.raises(UserError, match="at most 7 tokens"):
        encoder.embed_texts(["a " * 8])


def test_tarn_input_averages_tiles(tiny_hub_directory):
    encoder = load_encoder(tiny_hub_directory / "siglip")
    features = np.random.default_rng(0).random((2, 3, 4, 5), np.float32)  # [tiles, clips, frames, D]
    video = SegmentFeatures(Segment(0, 0, 30, 750, tile_count=2), features.reshape(6, 4, 5), load_outputs=dict)
    expected = features.mean(0).reshape(12, 1, 5)
    np.testing.assert_allclose(compute_tarn_input(encoder, video, TARNConfig(), 16), expected, rtol=1e-6)


def test_text_params_are_cached_from_second_use(tiny_hub_directory):
    encoder = load_encoder(tiny_hub_directory / "siglip")
    first, second = (encoder.embed_texts(["a"]) for _ in range(2))
    with mock.patch.object(type(encoder), "load_params", side_effect=AssertionError):
        np.testing.assert_array_equal([second, encoder.embed_texts(["a"])], [first, first])


def test_invalid_model_directory_raises_specific_errors(tiny_hub_directory, tmp_path):
    directory = shutil.copytree(tiny_hub_directory / "xclip", tmp_path / "model")
    original_identity = load_encoder(directory).identity
    weights = safetensors.numpy.load_file(directory / "model.safetensors")
    del weights["vision_model.pre_layernorm.bias"]
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    assert load_encoder(directory).identity != original_identity
    with pytest.raises(UserError, match=r"do not fit.*pre_layernorm"):
        load_encoder(directory).embed_clips(make_seeded_clips((1, 4, 16, 16, 3)))

    (directory / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"lacks tokenizer\.json"):
        load_encoder(directory)

    (directory / "config.json").write_text(json.dumps({"model_type": "bert"}))
    with pytest.raises(UserError, match="holds a bert model"):
        load_encoder(directory)


def test_identity_is_independent_of_download_method(tiny_hub_directory, tmp_path):
    hf_xet = pytest.importorskip("hf_xet")
    encoder = load_encoder(tiny_hub_directory / "resnet")
    xet_directory = shutil.copytree(tiny_hub_directory / "resnet", tmp_path / "model")
    weights_path = xet_directory / "model.safetensors"
    xet_hash = hf_xet.hash_files([str(weights_path)])[0].hash
    weights_path.symlink_to(weights_path.rename(tmp_path / xet_hash))
    assert load_encoder(xet_directory).identity == encoder.identity

    config_digests = [hashlib.sha256((xet_directory / name).read_bytes()).hexdigest() for name in encoder.FILES[:2]]
    legacy_identity = hashlib.sha256("".join([*config_digests, xet_hash]).encode()).hexdigest()[:20]
    for directory in (xet_directory, tiny_hub_directory / "resnet"):
        record = {"hub": str(directory), "identity": legacy_identity}
        assert load_pinned_encoder(tmp_path, record).identity == encoder.identity
    with pytest.raises(UserError, match="has changed"):
        load_pinned_encoder(tmp_path, {"hub": str(tiny_hub_directory / "xclip"), "identity": legacy_identity})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xclip", "resnet50", "siglip2"])
def test_hub_models_are_pinned(name):
    encoder = load_encoder(name)
    assert encoder.directory.name == encoder.REVISION
    assert compute_full_digest(encoder.directory / "model.safetensors") == encoder.WEIGHTS_DIGEST


@pytest.mark.slow
@pytest.mark.parametrize("name", ["xclip", "resnet50", "siglip2"])
def test_hub_model_in_float16_is_close_to_float32(name):
    clips = render_full_size_clip(frame_stride=9)
    expected = load_encoder(name, "float32").embed_clips(clips)
    assert 0 < compute_relative_error(load_encoder(name, "float16").embed_clips(clips), expected) < 0.02


def to_torch_pixels(clips):
    """Returns uint8 `clips` [B, T, H, W, 3] as a tensor [B, T, 3, H, W], standardized with ImageNet's statistics."""
    torch = pytest.importorskip("torch")
    pixels = (clips / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return torch.tensor(pixels, dtype=torch.float32).permute(0, 1, 4, 2, 3)


@pytest.mark.slow
def test_resnet50_matches_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    encoder = load_encoder("resnet50", "float32")
    clips = render_full_size_clip(frame_stride=9)
    with torch.no_grad():
        expected = transformers.ResNetModel.from_pretrained(encoder.REPOSITORY)(to_torch_pixels(clips)[0]).pooler_output
    np.testing.assert_allclose(encoder.encode(clips)["features"][0], expected.flatten(1), atol=1e-3)


@pytest.mark.slow
def test_xclip_matches_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    encoder = load_encoder("xclip", "float32")
    clips = render_full_size_clip(frame_stride=9)
    texts = ["a bouncing ball", "Playing the GUITAR, très bien!", "x"]
    model = transformers.XCLIPModel.from_pretrained(encoder.REPOSITORY)
    tokens = transformers.AutoTokenizer.from_pretrained(encoder.REPOSITORY)(texts, padding=True, return_tensors="pt")
    with torch.no_grad():
        expected = model(pixel_values=to_torch_pixels(clips), **tokens)
        expected_text_embeddings = model.get_text_features(**tokens).pooler_output

    outputs = encoder.encode(clips)
    np.testing.assert_allclose(outputs["features"].mean(1), expected.mit_output.pooler_output, atol=1e-3)
    np.testing.assert_allclose(encoder.embed_texts(texts), expected_text_embeddings, atol=1e-3)
    np.testing.assert_allclose(encoder.create_label_scorer(texts)(outputs), expected.logits_per_video[0], atol=1e-3)


@pytest.mark.slow
def test_siglip2_matches_transformers():
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    encoder = load_encoder("siglip2", "float32")
    clips = render_full_size_clip(frame_stride=40)
    texts = ["a bouncing ball", "Très BIEN, 12 €!", "一只狗 🐕", "x"]
    model = transformers.AutoModel.from_pretrained(encoder.REPOSITORY)
    inputs = transformers.AutoProcessor.from_pretrained(encoder.REPOSITORY)(
        list(clips[0]), [text.lower() for text in texts], padding="max_length", max_length=64, return_tensors="pt"
    )
    with torch.no_grad():
        expected = model(**inputs)

    frame_features = encoder.encode(clips)["features"][0]
    np.testing.assert_allclose(frame_features, expected.vision_model_output.pooler_output, atol=1e-3)
    np.testing.assert_allclose(encoder.embed_texts(texts), expected.text_model_output.pooler_output, atol=1e-3)
