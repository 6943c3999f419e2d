"""Selection of a reader for the file in `classes.vectors`, and validation of its embeddings."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tcgl_jax.data_pipelines.datasets.class_embeddings.csv_reader import read_csv_embeddings
from tcgl_jax.data_pipelines.datasets.class_embeddings.matlab_reader import read_matlab_embeddings
from tcgl_jax.data_pipelines.datasets.class_embeddings.word_vectors import read_word_embeddings
from tcgl_jax.data_pipelines.datasets.class_names import get_class_key
from tcgl_jax.errors import UserError

_READERS_BY_SUFFIX = {
    **dict.fromkeys((".csv", ".tsv"), read_csv_embeddings),
    **dict.fromkeys((".bin", ".txt", ".vec", ".gz"), read_word_embeddings),
}
_MATLAB_PATH_PATTERN = re.compile(r"(?P<file>.*\.mat)(:(?P<matrix>[\w.]+))?", re.IGNORECASE | re.DOTALL)
_MAX_REPORTED_CLASSES = 8


def read_class_embeddings(path: Path, classes: Sequence[str], embedding_size: int = 0) -> np.ndarray:
    """Reads one embedding per class, matching class names in any spelling.

    Args:
        path: A CSV, word vector or MATLAB file. `FILE.mat:NAME` selects one of several matrices.
        classes: The class names.
        embedding_size: If a MATLAB file has several matrices, selects the first one with this E. 0 selects none.

    Returns:
        A float32 array [len(classes), E].

    Raises:
        UserError: If the file cannot be read or lacks a class, or if an embedding is zero, not finite, or of a
            different size than the others.
    """
    matlab_match = _MATLAB_PATH_PATTERN.fullmatch(str(path))
    if matlab_match:
        path = Path(matlab_match["file"])
    if not path.is_file() or not (matlab_match or path.suffix.lower() in _READERS_BY_SUFFIX):
        suffixes = ", ".join([".mat", *_READERS_BY_SUFFIX])
        raise UserError(f"classes.vectors must be xclip or an existing {suffixes} file, got {path}.")
    if matlab_match:
        embeddings_by_key = read_matlab_embeddings(path, classes, matlab_match["matrix"] or "", embedding_size)
    else:
        embeddings_by_key = _READERS_BY_SUFFIX[path.suffix.lower()](path, classes)

    if missing_classes := [name for name in classes if get_class_key(name) not in embeddings_by_key]:
        examples = ", ".join(map(repr, missing_classes[:_MAX_REPORTED_CLASSES]))
        raise UserError(f"{path} has no vector for {len(missing_classes)} of the {len(classes)} classes: {examples}.")
    embeddings = [embeddings_by_key[get_class_key(name)] for name in classes]
    for name, embedding in zip(classes, embeddings, strict=True):
        if len(embedding) != len(embeddings[0]):
            raise UserError(
                f"{path} has {len(embedding)} values for {name!r}, but {len(embeddings[0])} for {classes[0]!r}."
            )
        if not np.isfinite(embedding).all() or not embedding.any():
            raise UserError(f"In {path}, the vector of {name!r} is all zeros or not finite.")
    return np.array(embeddings, np.float32)
