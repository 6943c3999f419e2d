"""Renders the API reference from the docstrings, as HTML in `build/api`."""

import warnings
from pathlib import Path

import pdoc
import pdoc.render

import tcgl_jax

_MODULE_NAMES = (
    "tcgl_jax",
    "tcgl_jax.losses",
    # The base classes that docs/extending.md subclasses.
    "tcgl_jax.encoders.network",
    "tcgl_jax.models.backbones.base",
)


def main() -> None:
    """Writes the reference. A public name that pdoc cannot resolve is an error."""
    # pdoc reads a module's `__dict__`, which does not contain the names that `tcgl_jax` imports lazily.
    vars(tcgl_jax).update({name: getattr(tcgl_jax, name) for name in tcgl_jax.__all__})
    warnings.filterwarnings("error", message="Found .* but it does not resolve")
    pdoc.render.configure(docformat="google", show_source=False)
    pdoc.pdoc(*_MODULE_NAMES, output_directory=Path("build/api"))


if __name__ == "__main__":
    main()
