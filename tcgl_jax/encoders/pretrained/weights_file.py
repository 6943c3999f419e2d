"""Lazy reading of a model's safetensors file."""

import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from tcgl_jax.encoders.pretrained.opened_file import OpenedFile
from tcgl_jax.errors import UserError


class WeightsFile:
    """An open safetensors file. Its methods raise `UserError` if it is corrupt, or was modified while open.

    Args:
        path: The file.
        digest: Its SHA-256, if that is known.

    Attributes:
        file: The underlying file.
        tensor_names: The names of its tensors.
    """

    def __init__(self, path: Path, digest: str = "") -> None:
        self.file = OpenedFile(path, digest)
        with self._open_tensors(backend="pread") as tensors:
            self.tensor_names = list(tensors.keys())

    @contextlib.contextmanager
    def _open_tensors(self, backend: str) -> Iterator[Any]:
        with self.file.open_reader() as reader:
            # The library takes only a path. /dev/fd refers to the open file even after it is deleted or replaced,
            # which Windows does not allow.
            path = reader.name if sys.platform == "win32" else f"/dev/fd/{reader.fileno()}"
            try:
                with safetensors.safe_open(path, "numpy", backend=backend) as tensors:
                    yield tensors
            except safetensors.SafetensorError as error:
                raise UserError(f"{self.file.path} is corrupt: {error}") from error

    def read_tensors(self, names: Iterable[str]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields each of `names` with its tensor as float32. The file is locked until the iterator is exhausted."""
        # With the "mmap" backend, the mapped pages would add to the resident memory.
        with self._open_tensors(backend="pread") as tensors:
            for name in names:
                yield name, tensors.get_tensor(name).astype(np.float32, copy=False)

    def read_rows(self, name: str, row_indices: Sequence[int]) -> np.ndarray:
        """Reads some rows of a large tensor.

        Args:
            name: The tensor's name.
            row_indices: One or more indices along its first axis.

        Returns:
            A float32 array [len(row_indices), ...].

        Raises:
            UserError: If the tensor or a row does not exist.
        """
        if name not in self.tensor_names:
            raise UserError(f"{self.file.path} has no tensor {name}.")
        # The "pread" backend reads a whole tensor for every slice, and SigLIP 2's token embeddings take 786 MB.
        with self._open_tensors(backend="mmap") as tensors:
            table = tensors.get_slice(name)
            row_count = table.get_shape()[0]
            if max(row_indices) >= row_count:
                raise UserError(
                    f"{self.file.path} has only {row_count} rows of {name}, but row {max(row_indices)} is required."
                )
            return np.concatenate([table[index : index + 1] for index in row_indices]).astype(np.float32, copy=False)
