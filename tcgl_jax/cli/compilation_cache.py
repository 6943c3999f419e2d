"""Configures JAX's persistent compilation cache, so that a repeated command does not compile again."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tcgl_jax.utils.files import get_cache_directory
from tcgl_jax.utils.locking import LockHeldError, advisory_lock

_MAX_CACHE_BYTES = 2 << 30
_CACHE_READ_WARNING = "Error reading persistent compilation cache entry"


def _supports_locks(directory: Path) -> bool:
    try:
        with advisory_lock(directory / ".lock-probe", blocking=False) as is_locked:
            return is_locked
    except LockHeldError:
        return True


def enable_compilation_cache() -> None:
    """Sets the environment variables that enable the cache. JAX reads them on import, so call this first."""
    with contextlib.suppress(OSError):  # Without a writable cache directory, commands are only slower.
        directory = get_cache_directory() / "compiled"
        directory.mkdir(0o700, parents=True, exist_ok=True)  # It holds machine code, so only its owner may write.
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(directory))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
        # With a size limit, JAX locks the directory. On a file system without locks, that fails or blocks.
        if _supports_locks(directory):
            os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_CACHE_BYTES))


@contextlib.contextmanager
def evict_corrupt_entries() -> Iterator[None]:
    """Deletes each cache entry that JAX fails to load, so that JAX stores the recompiled program.

    JAX only warns about a corrupt entry and never overwrites it. It warns while handling the exception, so the
    entry's key is read from the frame at the top of that traceback.
    """

    def handle_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
        traceback = sys.exc_info()[2]
        if traceback and str(message).startswith(_CACHE_READ_WARNING):
            with contextlib.suppress(KeyError, OSError):
                cache_key = traceback.tb_frame.f_locals["cache_key"]
                Path(sys.modules["jax"].config.jax_compilation_cache_dir, f"{cache_key}-cache").unlink()
                return
        default_handler(message, *args, **kwargs)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _CACHE_READ_WARNING)
        default_handler = warnings.showwarning
        warnings.showwarning = handle_warning
        yield
