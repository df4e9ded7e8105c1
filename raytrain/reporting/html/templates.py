"""Fills the templates of `page_parts/`."""

import re
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

# Autoescaping keeps a user's text from ever containing this tag.
_PLOTLY_TAG = b'<script id="plotly">'


def rendered(template: str, **values: Any) -> bytes:
    page = _environment().get_template(template).render(values).encode(errors="backslashreplace")
    # Plotly's megabytes bypass Jinja, which would copy and encode them for every page.
    before, tag, after = page.partition(_PLOTLY_TAG)
    return b"".join([before, tag, _plotly(), after])


@cache
def _plotly() -> bytes:
    return (files("plotly") / "package_data/plotly.min.js").read_bytes()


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
    environment.filters["whole"] = _whole_numbers
    return environment


def _whole_numbers(text: str) -> Markup:
    """A browser would break a number at the sign of its exponent, and a flag at its dashes."""
    parts = re.split(r"(\d[\d.]*e-\d+|--[a-z][a-z-]{2,15})", str(text))
    whole = Markup('<span class="whole">{}</span>')
    return Markup().join(whole.format(part) if n % 2 else part for n, part in enumerate(parts))
