"""Deciding which columns of a table are coordinates."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from raytrain.errors import InputError, require, suggest


def choose_columns(
    path: Path, names: list[str], non_numeric: dict[int, str | None], wanted: list[str] | None
) -> list[int]:
    """The positions of the `wanted` names, or else of all the columns in `non_numeric`.

    `non_numeric` maps each candidate's position to an example of its text, or to None if it holds numbers.
    """
    if wanted is None:
        wanted = [names[position] for position, found in non_numeric.items() if not found]
        others = ", ".join(
            f"{found} in '{names[position]}'" for position, found in non_numeric.items() if found
        )
        require(wanted, f"{path}: expected columns of numbers, found {others or 'none'}")
        require(not others, f"{path}: expected numbers, found {others}: correct that, or {_advice(wanted)}")
    return [_position(path, names, name) for name in wanted]


def _position(path: Path, names: list[str], name: str) -> int:
    exact = [position for position, other in enumerate(names) if other == name]
    matches = exact or [position for position, other in enumerate(names) if other.lower() == name.lower()]
    if not matches:
        raise InputError(f"{path}: found no column '{name}' of data.columns: {suggest(name, names)}")
    require(len(matches) == 1, f"{path}: expected one column '{name}', found {len(matches)}")
    return matches[0]


def refuse_row_numbers(path: Path, columns: dict[str, np.ndarray]) -> None:
    """Refuses a column of row numbers, since it would be learned as one more coordinate."""
    for name, values in columns.items():
        if len(values) > 2 and (np.diff(values, axis=0) == 1).all():
            others = [other for other in columns if other != name]
            raise InputError(
                f"{path}: expected coordinates, found row numbers in '{name}': {_advice(others)}"
            )


def _advice(names: Iterable[str]) -> str:
    return f"choose the coordinates, as in 'data.columns=[{','.join(names)}]'"
