"""Renders Jinja templates. Reports are single HTML files that run no scripts and load no external resources."""

import base64
from pathlib import Path
from typing import Any

import jinja2

from tcgl_jax.utils.files import write_text


def to_data_url(media_type: str, content: bytes) -> str:
    """Returns a base64 `data:` URL that embeds `content` of the given MIME type."""
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def render_template(package: str, template: str, **values: Any) -> str:
    """Renders a template with HTML escaping.

    Args:
        package: The package that contains the template file.
        template: The file name of the template.
        **values: The template's variables. Using an undefined one is an error.

    Returns:
        The HTML text.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template).render(values)


def write_page(output_path: Path, template: str, **values: Any) -> None:
    """Renders a `template` of this package with `values`, and writes it to `output_path`."""
    write_text(output_path, render_template("tcgl_jax.reports", template, **values))
