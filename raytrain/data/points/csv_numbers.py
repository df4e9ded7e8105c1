"""Numbers as people spell them: a decimal point or comma, grouped thousands, a typographic minus."""

import re
from collections.abc import Callable

import numpy as np

from raytrain.errors import InputError

_DIGIT_SEPARATORS = " '\u00a0\u2009\u202f\u2019"
# Each convention has a decimal mark and a thousands separator.
_MARKS = {"point": (".", ","), "comma": (",", ".")}


def _pattern(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}{_DIGIT_SEPARATORS}]\d{{3}})+"
    return re.compile(
        rf"[-+\u2212]?(?:(?:{whole})(?:[{decimal}]\d+|\.)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?", re.ASCII
    )


_PATTERNS = {name: _pattern(*marks) for name, marks in _MARKS.items()}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in _PATTERNS.values())


def parse_numbers(
    cells: list[str], decimal: str | None, point_is_usual: bool, place_of: Callable[[int], str]
) -> np.ndarray:
    """Parses all cells with one decimal mark, which is detected unless `decimal` names it.

    If every cell could be read both ways, as 1.234 can, a point is decimal only with `point_is_usual`.
    """
    first_mismatch = {}
    for name in [decimal] if decimal else _PATTERNS:
        fits = _PATTERNS[name].fullmatch
        first_mismatch[name] = next((index for index, cell in enumerate(cells) if not fits(cell)), len(cells))
    best = max(first_mismatch, key=first_mismatch.__getitem__)
    if (index := first_mismatch[best]) < len(cells):
        expected = f"a number with a decimal {best}" if is_number(cells[index]) else "a finite number"
        found = repr(cells[index][:40]) if cells[index] else "nothing"
        raise InputError(f"{place_of(index)}: expected {expected}, found {found}")
    if first_mismatch.get("point") == first_mismatch.get("comma"):
        for index, cell in enumerate(cells):
            if "," in cell or ("." in cell and not point_is_usual):
                raise InputError(
                    f"{place_of(index)}: found '{cell}', whose mark may set off decimals or thousands: "
                    "set data.decimal=point or data.decimal=comma"
                )
    mark, thousands = _MARKS[best]
    plain = str.maketrans(f"{mark}\u2212", ".-", thousands + _DIGIT_SEPARATORS)
    return np.array("\n".join(cells).translate(plain).split("\n"), dtype=np.float64)
