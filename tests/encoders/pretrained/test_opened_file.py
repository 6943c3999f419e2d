"""A loaded encoder does not depend on later changes to its files."""

import pickle
import shutil

import numpy as np
import pytest
import safetensors.numpy

from tcgl_jax import UserError, build_index, load_encoder, open_index
from tcgl_jax.index.video_index import Index
from tests.server.client import run_server
from tests.support import FIXTURES_DIRECTORY


@pytest.fixture
def original_directory(tiny_hub_directory):
    return tiny_hub_directory / "xclip"


@pytest.fixture
def model_directory(original_directory, tmp_path):
    """A copy of `original_directory` that a test may modify."""
    return shutil.copytree(original_directory, tmp_path / "xclip")


def overwrite_weights(path):
    """Writes different values at different offsets into the same inode, as `cp` does."""
    tensors = {name: np.asarray(-tensor) for name, tensor in safetensors.numpy.load(path.read_bytes()).items()}
    path.write_bytes(safetensors.numpy.save(tensors, metadata={"padding": "x" * 99}))


def assert_reads_original_files(encoder, original_directory):
    original_encoder = load_encoder(original_directory)
    assert encoder.identity == original_encoder.identity
    assert encoder.tokenize("hop") == original_encoder.tokenize("hop")
    expected_tensors = safetensors.numpy.load_file(original_directory / "model.safetensors")
    np.testing.assert_equal(dict(encoder.weights.read_tensors(expected_tensors)), expected_tensors)
    table_name = "text_model.embeddings.token_embedding.weight"
    np.testing.assert_array_equal(encoder.weights.read_rows(table_name, [3, 1]), expected_tensors[table_name][[3, 1]])


def test_encoder_reads_original_files_after_replacement(model_directory, original_directory):
    encoder = load_encoder(model_directory)
    shutil.rmtree(model_directory)
    shutil.copytree(original_directory, model_directory)
    overwrite_weights(model_directory / "model.safetensors")
    (model_directory / "tokenizer.json").write_text("{}")
    assert_reads_original_files(encoder.with_dtype("float32"), original_directory)


def test_snapshot_is_unaffected_by_in_place_overwrite(model_directory, original_directory, tiny_hub_directory):
    members = [
        {"hub": str(directory), "identity": ""} for directory in (model_directory, tiny_hub_directory / "resnet")
    ]
    index = Index(model_directory.parent, {"encoder": {"members": members}})
    index.snapshot_encoder()
    overwrite_weights(model_directory / "model.safetensors")
    (model_directory / "tokenizer.json").write_text("{}")
    assert_reads_original_files(index.encoder.members[0], original_directory)


def test_overwrite_without_snapshot_raises_but_touch_does_not(model_directory, original_directory):
    encoder = pickle.loads(pickle.dumps(load_encoder(model_directory)))
    assert encoder.identity  # This computes the digest that distinguishes a touch from an overwrite.
    (model_directory / "model.safetensors").touch()
    assert_reads_original_files(encoder, original_directory)
    overwrite_weights(model_directory / "model.safetensors")
    with pytest.raises(UserError, match="was overwritten"):
        encoder.embed_texts(["hop"])


@pytest.mark.slow
def test_server_is_unaffected_by_overwritten_weights(model_directory, tmp_path):
    build_index(FIXTURES_DIRECTORY / "format_1/videos", tmp_path / "index", model_directory)
    (expected_hit,) = open_index(tmp_path / "index").search(text="hop")
    with run_server(tmp_path / "index") as client:
        overwrite_weights(model_directory / "model.safetensors")
        (item,) = client.request_json("search?text=hop")["items"]
    assert item["score"] == pytest.approx(expected_hit.score, abs=1e-4)
