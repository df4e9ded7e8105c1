"""Reading columns of numbers from a CSV file. What could be read in two ways is refused."""

import re
from pathlib import Path

import numpy as np

from raytrain.data.points.columns import choose_columns
from raytrain.data.points.csv_header import header_and_body, mostly_numbers
from raytrain.data.points.csv_numbers import CellError, is_number, parse_numbers
from raytrain.data.points.csv_rows import Row, read_rows
from raytrain.errors import InputError

_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


def read_csv(path: Path, columns: list[str] | None, decimal: str | None) -> dict[str, np.ndarray]:
    """The chosen columns by name. Those without a name are called column_1, column_2 and so on."""
    separator, rows, commented_names = read_rows(path, decimal)
    header, rows = header_and_body(path, rows, columns)
    width = len(rows[0].cells)
    if header is None and len(commented_names) == len(set(commented_names)) == width:
        header = commented_names
    names = [(header and header[index]) or f"column_{index + 1}" for index in range(width)]
    objections = {
        index: _objection(rows, index) for index in range(width) if not _is_filler(header, rows, index)
    }
    chosen = choose_columns(path, names, objections, columns)
    if label := next(filter(_SUMMARY.fullmatch, rows[-1].cells), None):
        raise InputError(f"{path}, line {rows[-1].line}: expected a point, found a '{label}' row: remove it")
    try:
        cells = [row.cells[index] for row in rows for index in chosen]
        values = parse_numbers(cells, decimal, point_is_usual=separator != ";").reshape(len(rows), -1)
    except CellError as error:
        row, column = divmod(error.index, len(chosen))
        raise InputError(
            f"{path}, line {rows[row].line}, column '{names[chosen[column]]}': {error}"
        ) from error
    return {names[index]: column for index, column in zip(chosen, values.T, strict=True)}


def _objection(rows: list[Row], index: int) -> str | None:
    if mostly_numbers(rows, index):
        return None
    text = next((cell for row in rows if (cell := row.cells[index]) and not is_number(cell)), None)
    return repr(text[:20]) if text else "empty cells"


def _is_filler(header: list[str] | None, rows: list[Row], index: int) -> bool:
    """An unnamed empty column, or the row labels that pandas and R write first."""
    if header and header[index] not in ("", "Unnamed: 0"):
        return False
    cells = [row.cells[index] for row in rows]
    is_labels = index == 0 and header is not None and not any("." in cell or "," in cell for cell in cells)
    return is_labels or not any(cells)
