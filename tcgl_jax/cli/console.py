"""Terminal output of the entry points: logging, error messages and results."""

import contextlib
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping

from tcgl_jax.cli.compilation_cache import enable_compilation_cache, evict_corrupt_entries
from tcgl_jax.errors import UserError
from tcgl_jax.reports.scores import format_scores

# By shell convention, 128 plus the signal number.
_SIGINT_EXIT_CODE = 130
_SIGPIPE_EXIT_CODE = 141


def _filter_orbax_errors(unraisable: "sys.UnraisableHookArgs") -> None:
    """Drops the secondary errors that Orbax emits for every other array after one array of a checkpoint fails."""
    if not re.match("Event loop is closed|Encountered error while reading array", str(unraisable.exc_value)):
        sys.__unraisablehook__(unraisable)


def _configure_logging() -> None:
    logger = logging.getLogger("tcgl_jax")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    for name in ("absl", "asyncio"):  # Orbax logs a traceback for each array, and then raises the error anyway.
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sys.unraisablehook = _filter_orbax_errors
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # TensorFlow only decodes images here, and it logs a notice about oneDNN at every log level.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")


@contextlib.contextmanager
def console_context() -> Iterator[None]:
    """Sets up logging and the compilation cache for an entry point.

    Raises:
        SystemExit: With a message and no traceback, in place of a `UserError` or an `OSError`.
    """
    _configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal's encoding may not cover every file name.
    try:
        enable_compilation_cache()
        with evict_corrupt_entries():
            yield
    except BrokenPipeError:  # The reader has exited, as `head` does. Redirecting avoids a second error at shutdown.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(_SIGPIPE_EXIT_CODE)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(_SIGINT_EXIT_CODE)


def format_results(results: Mapping[str, float | str]) -> str:
    """Returns one aligned line per result, with its baseline. Fractions are formatted as percentages."""
    rows = format_scores(results)
    name_width = max((len(row.name) for row in rows), default=0)
    return "\n".join(f"{row.name:<{name_width}} {row.value:>8}   {row.baseline}".rstrip() for row in rows)
