import argparse
import collections
import contextlib
import os
import pickle

import numpy as np
import pytest

from tcgl_jax import UserError
from tcgl_jax.encoders.serialization.torch_file import read_state_dict
from tests.support import FIXTURES_DIRECTORY

# PyTorch 2.16 wrote both from `create_checkpoint`, in the zip format and the legacy format.
CHECKPOINT_PATHS = [FIXTURES_DIRECTORY / "torch_zipped.pt", FIXTURES_DIRECTORY / "torch_old.pt"]
MATRIX = np.arange(12.0).reshape(3, 4)
EXPECTED_TENSORS = {
    "whole": MATRIX,
    "turned": MATRIX.T,
    "part": MATRIX[1:, ::2],
    "scalar": 7,
    "half": MATRIX,
    "bfloat16": MATRIX,
    "double": MATRIX,
    "parameter": MATRIX,
    "annotated": MATRIX,
}
LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
LEGACY_PROTOCOL_VERSION = 1001


def create_checkpoint(torch):
    """Returns `EXPECTED_TENSORS` in a checkpoint, among tensors and objects that the reader must skip."""
    matrix = torch.arange(12.0).reshape(3, 4)
    annotated = matrix.clone()
    annotated.note = "a"
    state_dict = collections.OrderedDict(
        whole=matrix,
        steps=torch.tensor(5),
        turned=matrix.T,
        part=matrix[1:, ::2],
        scalar=matrix[1, 3],
        half=matrix.half(),
        bfloat16=matrix.bfloat16(),
        double=matrix.double(),
        parameter=torch.nn.Parameter(matrix),
        annotated=annotated,
        repeated=torch.zeros(1).expand(10**6, 10**6),
    )
    options = argparse.Namespace(rate=0.1, device=torch.device("cpu"))
    others = [np.float64(0.5), collections.Counter("ab"), collections.defaultdict(list, a=[1]), collections.deque("ab")]
    return {"model": state_dict, "options": options, "others": others}


def assert_has_expected_tensors(path):
    state_dict = read_state_dict(path)
    assert list(state_dict) == [f"model.{name}" for name in EXPECTED_TENSORS]
    for name, expected in EXPECTED_TENSORS.items():
        np.testing.assert_array_equal(state_dict[f"model.{name}"], np.float32(expected), strict=True)


def write_legacy_file(path, pickled_object, storage_keys=(), storage_bytes=b""):
    header = b"".join(pickle.dumps(value, 2) for value in (LEGACY_MAGIC_NUMBER, LEGACY_PROTOCOL_VERSION, {}))
    path.write_bytes(header + pickled_object + pickle.dumps(list(storage_keys), 2) + storage_bytes)
    return path


@pytest.mark.parametrize("path", CHECKPOINT_PATHS)
def test_read_state_dict_reads_zip_and_legacy_formats(path):
    assert_has_expected_tensors(path)


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("is_zip_format", [True, False])
def test_read_state_dict_reads_installed_pytorch_output(tmp_path, is_zip_format, protocol):
    torch = pytest.importorskip("torch")
    path = tmp_path / "a.pt"
    save_options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": is_zip_format}
    torch.save(create_checkpoint(torch), path, **save_options)
    assert_has_expected_tensors(path)
    torch.save(torch.nn.Linear(2, 2), path, **save_options)
    with pytest.raises(UserError, match="state_dict"):
        read_state_dict(path)


@pytest.mark.parametrize("tensor_template", [b"ctorch._utils\n_rebuild_tensor\n%bR", b"ctorch\nFloatTensor\n)R%bb"])
def test_read_state_dict_checks_storage_bounds_in_python_2_pickles(tmp_path, tensor_template):
    def write_checkpoint(tensor_length):
        """Writes an OrderedDict with one tensor "w", at offset 1 of a view at offset 2 of a storage of 6 values."""
        storage = b"(U\x07storagectorch\nFloatStorage\nU\x011U\x06cuda:0K\x06(U\x012K\x02K\x04ttQ"
        tensor_arguments = b"(" + storage + b"K\x01(K%ct(K\x01tt" % tensor_length
        item = b"(U\x01w" + tensor_template % tensor_arguments + b"l"
        pickled_dict = b"\x80\x02ccollections\nOrderedDict\n((" + item + b"ltR."
        storage_bytes = np.int64(6).tobytes() + np.arange(6, dtype="f4").tobytes()
        return write_legacy_file(tmp_path / "a.pt", pickled_dict, ["1"], storage_bytes)

    assert read_state_dict(write_checkpoint(3))["w"].tolist() == [3, 4, 5]
    with pytest.raises(UserError, match="corrupt"):
        read_state_dict(write_checkpoint(4))


def test_read_state_dict_does_not_run_pickled_code(tmp_path):
    marker_directory = tmp_path / "marker"

    class CreatesDirectoryOnLoad:
        def __reduce__(self):
            return os.mkdir, (str(marker_directory),)

    path = write_legacy_file(tmp_path / "a.pt", pickle.dumps({"model": CreatesDirectoryOnLoad()}))
    with pytest.raises(UserError, match="would run code"):
        read_state_dict(path)
    assert not marker_directory.exists()


@pytest.mark.parametrize("path", CHECKPOINT_PATHS)
def test_read_state_dict_raises_only_user_error_on_corruption(tmp_path, path):
    content = path.read_bytes()
    rng = np.random.default_rng(0)
    corrupt_path = tmp_path / "a.pt"
    truncated_contents = [content[:length] for length in rng.integers(len(content), size=50)]
    for invalid_content in (b"", b"<html>", pickle.dumps({}), *truncated_contents):
        corrupt_path.write_bytes(invalid_content)
        with pytest.raises(UserError, match="corrupt"):
            read_state_dict(corrupt_path)
    for offset in rng.integers(len(content), size=200):
        corrupt_path.write_bytes(content[:offset] + rng.bytes(1) + content[offset + 1 :])
        with contextlib.suppress(UserError):  # The legacy format has no checksum, so reading may succeed.
            assert all(tensor.dtype == np.float32 for tensor in read_state_dict(corrupt_path).values())
