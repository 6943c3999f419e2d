"""Runs the `tcgl` command as `python -m tcgl_jax.cli`."""

from tcgl_jax.cli import command

command()
