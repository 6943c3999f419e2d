"""Runs an experiment. Repeating the command resumes it.

    python -m tcgl_jax.main --config=pretrain --workdir=runs/a --config.data.path=my_videos
    python -m tcgl_jax.main --config=retrieval --workdir=runs/b --config.encoder=runs/a --config.data.path=my_videos

Override any config key with --config.KEY=VALUE.
"""

import argparse
from collections.abc import Sequence

import tcgl_jax
from tcgl_jax.cli.console import console_context, format_results
from tcgl_jax.config.loading import PACKAGED_CONFIG_NAMES, load_config, parse_overrides
from tcgl_jax.runtime.allocator import restart_with_huge_pages


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the config that the command line `argv` names, and prints its results."""
    parser = argparse.ArgumentParser(
        "python -m tcgl_jax.main",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--config", required=True, help=f"a Python file, or one of: {', '.join(PACKAGED_CONFIG_NAMES)}")
    parser.add_argument("--workdir", required=True, help="the directory for checkpoints, metrics and results")
    args, override_arguments = parser.parse_known_args(argv)
    with console_context():
        config = load_config(args.config, parse_overrides(override_arguments))
        print(format_results(tcgl_jax.run(config, args.workdir)))


if __name__ == "__main__":
    restart_with_huge_pages()
    main()
