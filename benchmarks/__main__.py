"""Dispatches `python -m benchmarks` to a subcommand, or by default to the speed benchmarks."""

import importlib
import sys

# Each module has a `main(argv)`. They are imported on demand, since their dependencies differ.
_SUBCOMMAND_MODULES = {
    "compile": "benchmarks.gpu.compile_command",
    "gpu": "benchmarks.gpu.check_command",
    "pretrain": "benchmarks.speed.pretraining_run",
    "accuracy": "benchmarks.accuracy.command",
}
_DEFAULT_MODULE = "benchmarks.speed.command"


def main(argv: list[str]) -> None:
    """Runs the subcommand that `argv[0]` names, or the speed benchmarks if it names none."""
    if argv and argv[0] in _SUBCOMMAND_MODULES:
        importlib.import_module(_SUBCOMMAND_MODULES[argv[0]]).main(argv[1:])
    else:
        importlib.import_module(_DEFAULT_MODULE).main(argv)


if __name__ == "__main__":
    main(sys.argv[1:])
