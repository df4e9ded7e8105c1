"""The errors that commands turn into one line and an exit status."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Bad input, or a request that can never be met. Exit status 2."""


class RunError(RuntimeError):
    """The work was tried and did not succeed. Exit status 1."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise InputError(message)


def suggest(typed: str, known: Iterable[str], prefix: str = "") -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(typed, names, n=1):
        return f"did you mean '{prefix}{close[0]}'?"
    return f"expected one of: {', '.join(names)}" if names else "there are none"


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"this needs the package '{module}', which is not installed: run `pip install {module}`, "
            f"or `pip install '.[{extra}]'` in the raytrain checkout"
        ) from error
