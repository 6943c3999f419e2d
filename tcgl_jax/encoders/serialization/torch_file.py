"""Reading the tensors of a `torch.save` file without importing or calling anything that the file names.

The papers' weights are in the legacy format from before PyTorch 1.6, which PyTorch now loads only by executing it.
"""

import collections
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from tcgl_jax.errors import UserError

type StateDict = dict[str, np.ndarray]
# Maps a storage's key to its bytes.
type _StorageReader = Callable[[str], bytes]

_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_FLOAT_DTYPES: dict[str, Any] = {"Float": "f4", "Double": "f8", "Half": "f2", "BFloat16": jnp.bfloat16}
_INTEGER_DTYPES = {"Long": "i8", "Int": "i4", "Short": "i2", "Char": "i1", "Byte": "u1", "Bool": "?"}
_STORAGE_DTYPES = {f"{name}Storage": np.dtype(dtype) for name, dtype in (_FLOAT_DTYPES | _INTEGER_DTYPES).items()}


class _GlobalStub:
    """An inert substitute for any class or function that a pickle names. It records its arguments and its state."""

    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None:
        """Discards the items of a pickled dict subclass or, as `append`, of a list subclass."""

    append = __setitem__


class _StorageReference(NamedTuple):
    """A tensor's storage: its class name such as "FloatStorage", its key in the file, and the element it starts at."""

    type_name: str
    key: str
    offset: int


# This is the pure Python unpickler, because one corrupt byte can make the C unpickler allocate gigabytes.
class _StubUnpickler(pickle._Unpickler):
    """Unpickles every global but `OrderedDict` as a `_GlobalStub`, and every storage as a `_StorageReference`."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")  # A Python 2 string may contain any bytes.
        self.storage_types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> type:
        if name == "OrderedDict":
            return collections.OrderedDict
        return type("GlobalStub", (_GlobalStub,), {"name": name})

    def persistent_load(self, pid: Any) -> Any:
        tag, pickled_class, *fields = pid
        if tag == "module":
            return pickled_class
        key, _device, _element_count, *legacy_fields = fields
        offset = 0
        if any(legacy_fields):  # The storage is a view into another.
            _view_key, offset, _view_size = legacy_fields[0]
        self.storage_types[key] = pickled_class.name
        return _StorageReference(pickled_class.name, key, offset)


def _read_zip_format(file: IO[bytes]) -> tuple[Any, _StorageReader]:
    """Returns the saved object and a reader of its storages, for the format of PyTorch 1.6 and later."""
    archive = zipfile.ZipFile(file)
    (root,) = (name.removesuffix("data.pkl") for name in archive.namelist() if name.endswith("/data.pkl"))
    if f"{root}byteorder" in archive.namelist() and archive.read(f"{root}byteorder") != b"little":
        raise ValueError("The file is big-endian.")
    saved_object = _StubUnpickler(archive.open(f"{root}data.pkl")).load()
    return saved_object, lambda key: archive.read(f"{root}data/{key}")


def _read_legacy_format(file: IO[bytes]) -> tuple[Any, _StorageReader]:
    """Returns the saved object and a reader of its storages, for the format from before PyTorch 1.6.

    The file has five pickles: a magic number, a protocol version, system information, the saved object, and the keys
    of its storages. Each storage follows as an int64 element count and its raw values.
    """
    if _StubUnpickler(file).load() != _LEGACY_MAGIC_NUMBER:
        raise ValueError("The file does not start with PyTorch's magic number.")
    _protocol_version = _StubUnpickler(file).load()
    _system_info = _StubUnpickler(file).load()
    unpickler = _StubUnpickler(file)
    saved_object = unpickler.load()
    storages = {}
    for key in _StubUnpickler(file).load():
        (element_count,) = struct.unpack("<q", file.read(8))
        byte_count = element_count * _STORAGE_DTYPES[unpickler.storage_types[key]].itemsize
        storages[key] = file.read(byte_count)
        if len(storages[key]) != byte_count:
            raise EOFError
    return saved_object, storages.__getitem__


def _find_tensors(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the (storage, offset, shape, strides) of each tensor in nested dicts."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _find_tensors(item, f"{prefix}{key}.")
    elif isinstance(value, _GlobalStub):
        name = prefix.removesuffix(".")
        if value.name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            yield name, value.arguments[:4]
        elif value.name.startswith("_rebuild_parameter"):
            yield from _find_tensors(value.arguments[0], prefix)
        elif value.name == "_rebuild_from_type_v2":  # A tensor with Python attributes.
            rebuild_stub, _tensor_class, rebuild_arguments, *_ = value.arguments
            yield from _find_tensors(rebuild_stub(*rebuild_arguments), prefix)
        elif value.name.removesuffix("Tensor") in _FLOAT_DTYPES:  # PyTorch 0.1 pickled the tensor classes themselves.
            yield name, value.state


def _build_float_arrays(saved_object: Any, read_storage: _StorageReader) -> StateDict:
    """Returns each floating-point tensor of `saved_object` as a float32 view of its storage."""
    storages: dict[str, np.ndarray] = {}
    arrays = {}
    for name, (storage, offset, shape, strides) in _find_tensors(saved_object, ""):
        if storage.type_name.removesuffix("Storage") not in _FLOAT_DTYPES:
            continue
        if storage.key not in storages:
            raw_values = np.frombuffer(read_storage(storage.key), _STORAGE_DTYPES[storage.type_name])
            storages[storage.key] = raw_values.astype(np.float32, copy=False)
        values = storages[storage.key]
        byte_offset = (storage.offset + offset) * values.itemsize
        byte_strides = [stride * values.itemsize for stride in strides]
        # This constructor rejects a view that reaches outside its buffer.
        array = np.ndarray(shape, np.float32, values, byte_offset, byte_strides)
        if array.size <= values.size:  # A broadcast view is not a weight, and could be arbitrarily large.
            arrays[name] = array
    return arrays


def read_state_dict(path: Path) -> StateDict:
    """Reads the weights in a `torch.save` file.

    Args:
        path: The file, in the zip format or the legacy format.

    Returns:
        Every floating-point tensor in the file's nested dicts, as float32, under its dotted name.

    Raises:
        UserError: If the file is corrupt, or contains no dict of tensors.
    """
    with path.open("rb") as file:
        try:
            read_format = _read_zip_format if file.peek(2).startswith(b"PK") else _read_legacy_format
            state_dict = _build_float_arrays(*read_format(file))
        except Exception as error:  # A corrupt pickle can raise nearly any exception.
            raise UserError(f"{path} is corrupt, truncated, or was not written by torch.save.") from error
    if not state_dict:
        raise UserError(
            f"{path} holds no dictionary of weights, and loading a whole model would run code. "
            "Save the model's state_dict() and import that."
        )
    return state_dict
