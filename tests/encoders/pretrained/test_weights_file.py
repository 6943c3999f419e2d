import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

from tcgl_jax import UserError
from tcgl_jax.encoders.pretrained.weights_file import WeightsFile


@pytest.fixture
def tensors():
    rng = np.random.default_rng(0)
    return {
        f"{np.dtype(dtype).name} {shape}": np.asarray(100 * rng.standard_normal(shape)).astype(dtype)
        for dtype in ("f2", "f4", "f8", "i8", jnp.bfloat16)
        for shape in ((), (7,), (5, 3), (6, 1, 2, 3))
    }


@pytest.fixture
def weights_path(tensors, tmp_path):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file(tensors, path, {"format": "pt"})
    return path


def test_weights_file_reads_every_dtype_as_float32(weights_path, tensors):
    weights = WeightsFile(weights_path)
    assert sorted(weights.tensor_names) == sorted(tensors)
    actual_tensors = dict(weights.read_tensors(tensors))
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(actual_tensors[name], tensor.astype("f4"), strict=True)
        if tensor.ndim:
            rows = [4, 0, 4]
            np.testing.assert_array_equal(weights.read_rows(name, rows), tensor[rows].astype("f4"), strict=True)


def test_weights_file_reports_missing_data(weights_path):
    weights = WeightsFile(weights_path)
    with pytest.raises(UserError, match="has no tensor table"):
        weights.read_rows("table", [0])
    with pytest.raises(UserError, match="only 5 rows"):
        weights.read_rows("float32 (5, 3)", [5])
    weights_path.write_bytes(weights_path.read_bytes()[:-1])
    with pytest.raises(UserError, match="truncated"):
        list(weights.read_tensors(weights.tensor_names))
    with pytest.raises(UserError, match="truncated"):
        weights.read_rows("float32 (5, 3)", [4])
    with pytest.raises(UserError, match="corrupt"):
        WeightsFile(weights_path)
