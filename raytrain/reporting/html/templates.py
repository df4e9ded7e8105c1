"""Fills the templates of `page_parts/`."""

from functools import cache
from importlib.resources import files
from typing import Any

import jinja2


def rendered(template: str, **values: Any) -> bytes:
    return _environment().get_template(template).render(values).encode(errors="backslashreplace")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "page_parts"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals["plotly"] = (files("plotly") / "package_data/plotly.min.js").read_text("utf-8")
    return environment
