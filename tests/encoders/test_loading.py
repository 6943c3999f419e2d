import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tcgl_jax import UserError, export_encoder, load_encoder
from tests.support import FIXTURES_DIRECTORY, flatten_tree, make_seeded_clips


@pytest.fixture(scope="module")
def encoder(pretrained_run):
    return load_encoder(pretrained_run)


def test_export_round_trip_preserves_all_fields(encoder, tmp_path):
    head = {"kernel": np.arange(16, dtype=np.float32).reshape(2, 8).T, "bias": np.float32([1, 2])}
    expected = dataclasses.replace(encoder, classes=("é", "<b>"), head=head)
    export_encoder(expected, tmp_path / "a.safetensors")
    actual = load_encoder(tmp_path / "a.safetensors")
    assert actual.spec == expected.spec
    assert actual.classes == expected.classes
    assert actual.training_video_ids == expected.training_video_ids
    np.testing.assert_array_equal(
        flatten_tree((actual.variables, actual.head)), flatten_tree((expected.variables, head))
    )


def test_load_encoder_rejects_incomplete_or_truncated_export(encoder, tmp_path):
    path = tmp_path / "a.safetensors"
    export_encoder(encoder, path)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    tensors = safetensors.numpy.load(path.read_bytes())
    del tensors["params/backbone/bn1/bias"]
    safetensors.numpy.save_file(tensors, path, metadata)
    with pytest.raises(UserError, match="params/backbone/bn1/bias is missing"):
        load_encoder(path)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match="corrupt"):
        load_encoder(path)


def test_load_encoder_rejects_export_with_flipped_bit(tmp_path):
    path = tmp_path / "a.safetensors"
    export_encoder(FIXTURES_DIRECTORY / "format_1/export.safetensors", path)
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="checksum"):
        load_encoder(path)


def test_load_encoder_rejects_matcher_file():
    with pytest.raises(UserError, match="does not hold an encoder"):
        load_encoder(FIXTURES_DIRECTORY / "format_1/few_shot/matcher.safetensors")


@pytest.mark.parametrize("name", ["run", "export.safetensors"])
def test_load_encoder_reads_format_1(name):
    expected = json.loads((FIXTURES_DIRECTORY / "format_1/features.json").read_text())
    encoder = load_encoder(FIXTURES_DIRECTORY / "format_1" / name, "float32")
    np.testing.assert_allclose(encoder.embed_clips(make_seeded_clips((2, 4, 12, 12, 3))), expected, atol=1e-5)


def test_load_encoder_prefers_model_directory_to_registered_name(tiny_hub_directory, mock_hub, tmp_path, monkeypatch):
    shutil.copytree(tiny_hub_directory / "xclip", tmp_path / "xclip")
    monkeypatch.chdir(tmp_path)
    assert load_encoder("xclip").source == str(tmp_path.resolve() / "xclip")
    assert not mock_hub
    assert load_encoder("Microsoft/XCLIP-base-patch32").source == "xclip"
