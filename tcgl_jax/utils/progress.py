"""Progress reporting: a bar in a terminal or a notebook, and one line per minute in a log file."""

import functools
import sys
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm.auto import tqdm

_LOG_INTERVAL_SECONDS = 60
_ANSI_CURSOR_UP = "\x1b[A"


class _LogLineWriter:
    """A stream that prints each tqdm update on its own line, without the control characters that redraw a bar."""

    def write(self, text: str) -> None:
        if line := text.replace(_ANSI_CURSOR_UP, "").strip():
            print(line, file=sys.stderr, flush=True)


@functools.cache
def _get_bar_class() -> "type[tqdm[Any]]":
    from tqdm.auto import tqdm  # Imported lazily, so that commands without a progress bar start faster.

    bar_class: type[tqdm[Any]] = type("Bar", (tqdm,), {})
    # tqdm's default is a multiprocessing lock, which causes a leak warning when a command is terminated.
    bar_class.set_lock(threading.RLock())
    return bar_class


def create_progress_bar(
    description: str, unit: str, iterable: Iterable[Any] | None = None, total: int | None = None, **tqdm_options: Any
) -> "tqdm[Any]":
    """Creates a progress bar that, by default, appears after two seconds and is erased when it closes.

    Args:
        description: The text before the bar, such as "Embedding".
        unit: The name of one item, such as "video".
        iterable: The items to iterate over. Without it, call the bar's `update` method.
        total: The number of items, if `iterable` has no length.
        **tqdm_options: Further arguments for `tqdm`.

    Returns:
        The bar. If stderr is neither a terminal nor a notebook, it prints one line per minute instead.
    """
    options = {"delay": 2, "leave": False, "mininterval": 1, "miniters": 0} | tqdm_options
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not is_interactive:
        options |= {
            "file": _LogLineWriter(),
            "delay": _LOG_INTERVAL_SECONDS,
            "mininterval": _LOG_INTERVAL_SECONDS,
            "maxinterval": _LOG_INTERVAL_SECONDS,
            "bar_format": "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
        }
    return _get_bar_class()(iterable, description, total, unit=unit, **options)
