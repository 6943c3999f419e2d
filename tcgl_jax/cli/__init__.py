"""The `tcgl` command-line interface. Each subcommand is one call into the public API."""

import gc
import sys
from collections.abc import Sequence

from tcgl_jax.cli.arguments import parse_arguments
from tcgl_jax.runtime.allocator import restart_with_huge_pages

# With Python's default threshold, garbage collection during imports takes a tenth of a short command.
_GC_THRESHOLD = 100_000
# A search allocates fewer objects than this, so it never collects.
_SEARCH_GC_THRESHOLD = 500_000


def main(argv: Sequence[str] | None = None) -> None:
    """Runs one subcommand in the calling process.

    Args:
        argv: The arguments after `tcgl`. Defaults to `sys.argv[1:]`.

    Raises:
        SystemExit: If the arguments or the input are invalid.
    """
    args = parse_arguments(argv)
    # Imported after parsing, so that `--help` returns at once.
    from tcgl_jax.cli.commands import COMMANDS
    from tcgl_jax.cli.console import console_context

    with console_context():
        COMMANDS[args.command](args)


def command() -> None:
    """Runs the `tcgl` console script. It changes process-wide state, so other programs should call `main`."""
    restart_with_huge_pages()
    gc.set_threshold(_SEARCH_GC_THRESHOLD if sys.argv[1:2] == ["search"] else _GC_THRESHOLD)
    main()
    gc.freeze()  # Skips the collection at interpreter shutdown, which only delays the exit.
