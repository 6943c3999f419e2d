"""Reading of class embeddings from a matrix in a MATLAB file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcgl_jax.data_pipelines.datasets.class_names import get_class_key
from tcgl_jax.data_pipelines.datasets.matlab import read_matlab_structs
from tcgl_jax.errors import UserError

# Values of `np.dtype.kind`.
_NUMERIC_KINDS = "biuf"
_STRING_KINDS = "OU"


class _EmbeddingMatrix(NamedTuple):
    """A matrix that may hold the class embeddings.

    Attributes:
        name: Its dotted name in the file.
        class_keys: The `get_class_key` of each row.
        embeddings: The values, [len(class_keys), E].
    """

    name: str
    class_keys: list[str]
    embeddings: np.ndarray

    @property
    def embedding_size(self) -> int:
        return self.embeddings.shape[1]

    def count_matches(self, class_keys: set[str]) -> int:
        return len(class_keys.intersection(self.class_keys))


def _get_arrays(prefix: str, struct: dict[str, Any]) -> dict[str, np.ndarray]:
    """Returns the array and cell array fields of `struct`, by dotted name."""
    arrays = {}
    for name, value in struct.items():
        if isinstance(value, np.ndarray | list):
            arrays[prefix + name] = np.array(value, object if isinstance(value, list) else None)
    return arrays


def _find_matrices(arrays: dict[str, np.ndarray], class_keys: list[str]) -> list[_EmbeddingMatrix]:
    """Returns the numeric matrices that have one row or one column per class, transposed to one row per class."""
    class_count = len(class_keys)
    matrices = {
        name: array
        for name, array in arrays.items()
        if array.ndim == 2 and array.dtype.kind in _NUMERIC_KINDS and class_count in array.shape
    }
    # A square matrix is assumed to have the same orientation as the non-square ones.
    non_square_matrices = [matrix for matrix in matrices.values() if matrix.shape != (class_count, class_count)]
    is_transposed = bool(non_square_matrices) and all(len(matrix) != class_count for matrix in non_square_matrices)
    return [
        _EmbeddingMatrix(name, class_keys, matrix.T if is_transposed or len(matrix) != class_count else matrix)
        for name, matrix in matrices.items()
    ]


def _find_candidates(path: Path, class_keys: set[str]) -> list[_EmbeddingMatrix]:
    """Returns the matrices that could hold the embeddings, best first.

    A matrix in the same struct as a list of class names ranks by the number of matching names. This selects the
    dataset in a file of several, such as Xu et al.'s. If no list matches, the classes are assumed to be in
    alphabetical order, as the public datasets number them.
    """
    named_matrices = []
    unnamed_matrices = []
    for prefix, struct in read_matlab_structs(path):
        arrays = _get_arrays(prefix, struct)
        unnamed_matrices += _find_matrices(arrays, sorted(class_keys))
        for array in arrays.values():
            if array.ndim == 1 and array.dtype.kind in _STRING_KINDS:
                file_keys = [get_class_key(str(name)) for name in array]
                if class_keys.intersection(file_keys):
                    named_matrices += _find_matrices(arrays, file_keys)
    return sorted(named_matrices, key=lambda matrix: -matrix.count_matches(class_keys)) or unnamed_matrices


def read_matlab_embeddings(
    path: Path, classes: Sequence[str], matrix_name: str = "", embedding_size: int = 0
) -> dict[str, np.ndarray]:
    """Reads the matrix that has one row or one column per class.

    Args:
        path: The MATLAB file.
        classes: The names of the classes to read.
        matrix_name: If not empty, selects the matrix whose dotted name ends with these components.
        embedding_size: If several matrices remain, selects the first one with this E.

    Returns:
        The embedding [E] of each class in the matrix, by `get_class_key`.

    Raises:
        UserError: Unless exactly one matrix is selected.
    """
    class_keys = set(map(get_class_key, classes))
    candidates = _find_candidates(path, class_keys)
    if not candidates:
        raise UserError(
            f"{path} names none of the classes, and has no matrix with a row for each of the {len(class_keys)}."
        )
    matches = [matrix for matrix in candidates if not matrix_name or f".{matrix.name}".endswith(f".{matrix_name}")]
    best_by_name: dict[str, _EmbeddingMatrix] = {}
    for matrix in matches:
        if matrix.count_matches(class_keys) == matches[0].count_matches(class_keys):
            best_by_name.setdefault(matrix.name, matrix)
    best_matrices = list(best_by_name.values())
    for matrix in best_matrices:
        if len(best_matrices) == 1 or matrix.embedding_size == embedding_size:
            return dict(zip(matrix.class_keys, matrix.embeddings, strict=True))

    problem = "several matrices" if best_matrices else f"no matrix {matrix_name!r}"
    sizes = {matrix.name: matrix.embedding_size for matrix in best_matrices or candidates}
    options = ", ".join(f"{name} ({size} values per class)" for name, size in sizes.items())
    example = f"classes.vectors={path}:{list(sizes)[-1]}"
    raise UserError(f"{path} has {problem} for these classes. Choose among {options}, as in {example}")
