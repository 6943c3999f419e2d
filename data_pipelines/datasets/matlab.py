"""Reading of MATLAB files as nested dictionaries."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tcgl_jax.errors import UserError


def read_matlab_structs(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Reads a `.mat` file, and traverses its structs breadth-first.

    Args:
        path: A MATLAB file of version 7 or older.

    Yields:
        Each struct's name prefix, such as `outer.inner.`, and its fields. The first item has an empty prefix and the
        file's top-level variables.

    Raises:
        UserError: If the file cannot be parsed.
    """
    import scipy.io

    with path.open("rb") as file:
        try:
            variables = scipy.io.loadmat(file, simplify_cells=True)
        except Exception as error:  # SciPy raises many exception types for a corrupt file.
            raise UserError(f"{path} is corrupt, or not a MATLAB file of version 7 or older (save -v7).") from error
    queue = collections.deque([("", variables)])
    while queue:
        prefix, struct = queue.popleft()
        queue.extend((f"{prefix}{name}.", value) for name, value in struct.items() if isinstance(value, dict))
        yield prefix, struct
