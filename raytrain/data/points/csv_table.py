"""Reading columns of numbers from a CSV file. A file that could be read in two ways is refused."""

import re
from collections import Counter
from pathlib import Path

import numpy as np

from raytrain.data.points.columns import choose_columns
from raytrain.data.points.csv_numbers import is_number, parse_numbers
from raytrain.data.points.csv_rows import SAMPLE_LINES, Row, read_rows
from raytrain.errors import InputError, require

_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|null|none|-+|\?|#[A-Z].*", re.IGNORECASE)
DROP_MISSING_HINT = "to leave such rows out, set data.drop_missing=true"
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


def read_csv(
    path: Path, columns: list[str] | None, decimal: str | None, allow_missing: bool = False
) -> dict[str, np.ndarray]:
    """The chosen columns by name. Those without a name are called column_1, column_2 and so on.

    With `allow_missing`, a missing value is NaN.
    """
    delimiter, rows, commented_names = read_rows(path, decimal)
    header, rows = _header_and_body(path, rows, columns)
    width = len(rows[0].cells)
    if header is None and len(commented_names) == len(set(commented_names)) == width:
        header = commented_names
    names = [(header and header[index]) or f"column_{index + 1}" for index in range(width)]
    candidates = [index for index in range(width) if not _is_index_or_empty(header, rows, index)]
    non_numeric = {index: _non_numeric_example(rows, index) for index in candidates}
    chosen = choose_columns(path, names, non_numeric, columns)
    if label := next(filter(_SUMMARY.fullmatch, rows[-1].cells), None):
        raise InputError(f"{path}, line {rows[-1].line}: expected a point, found a '{label}' row: remove it")

    def place_of(cell: int) -> str:
        row, column = divmod(cell, len(chosen))
        return f"{path}, line {rows[row].line}, column '{names[chosen[column]]}'"

    cells = [row.cells[index] for row in rows for index in chosen]
    is_missing = np.array([not cell or bool(_MISSING.fullmatch(cell)) for cell in cells])
    if is_missing.any() and not allow_missing:
        first = int(is_missing.argmax())
        found = repr(cells[first]) if cells[first] else "an empty cell"
        raise InputError(f"{place_of(first)}: expected a number, found {found}: {DROP_MISSING_HINT}")
    cells = ["0" if missing else cell for cell, missing in zip(cells, is_missing, strict=True)]
    numbers = parse_numbers(cells, decimal, delimiter != ";", place_of)
    values = np.where(is_missing, np.nan, numbers).reshape(len(rows), -1)
    return {names[index]: column for index, column in zip(chosen, values.T, strict=True)}


def _non_numeric_example(rows: list[Row], index: int) -> str | None:
    if _mostly_numbers(rows, index):
        return None
    text = next((cell for row in rows if (cell := row.cells[index]) and not is_number(cell)), None)
    return repr(text[:20]) if text else "empty cells"


def _is_index_or_empty(header: list[str] | None, rows: list[Row], index: int) -> bool:
    """Whether a column is unnamed and empty, or holds the row labels that pandas and R write first."""
    if header and header[index] not in ("", "Unnamed: 0"):
        return False
    cells = [row.cells[index] for row in rows]
    is_labels = index == 0 and header is not None and not any("." in cell or "," in cell for cell in cells)
    return is_labels or not any(cells)


def _header_and_body(
    path: Path, rows: list[Row], wanted: list[str] | None
) -> tuple[list[str] | None, list[Row]]:
    """The header and the data rows, all of one width. Titles, units and repeated headers are dropped."""
    sample = [row for row in rows[:SAMPLE_LINES] if any(map(is_number, row.cells))]
    require(sample, f"{path}: expected rows of numbers, found only text such as {rows[-1].excerpt()}")
    width = Counter(len(row.cells) for row in reversed(sample)).most_common(1)[0][0]
    sample = [row for row in sample if len(row.cells) == width]
    numeric = [index for index in range(width) if _mostly_numbers(sample, index)]

    def is_text(row: Row) -> bool:
        """Whether the row is plain text, rather than a point with some bad or missing values."""
        cells = [cell for index in numeric if (cell := row.cell(index))]
        return not any(map(is_number, cells)) and not (cells and all(map(_MISSING.fullmatch, cells)))

    def is_header(row: Row) -> bool:
        # A title fills one cell, and a header may leave its first one empty.
        return is_text(row) and 1 + sum(map(bool, row.cells[1:])) >= min(2, len(numeric))

    points = (at for at, row in enumerate(rows) if all(is_number(row.cell(index)) for index in numeric))
    first = next(points, len(rows))
    headers = [row for row in rows[:first] if is_header(row)]
    # Below a header, a row such as ~1.5 | ~2.5 is a damaged point and not a row of units.
    if len(headers) > 1 and all(re.search(r"\d[.,]\d", headers[-1].cell(index)) for index in numeric):
        headers.pop()
    if not headers:
        rows = [row for row in rows[:first] if not is_text(row)] + rows[first:]
        if not _is_numbered_header(path, rows):
            return None, _equally_wide(path, rows, width, sample)
        headers = rows[:1]
    header = next((row for row in headers if wanted and set(wanted) <= set(row.cells)), headers[-1])
    repeats = [row.cells for row in headers]
    body = [row for row in rows if row.line > headers[-1].line and row.cells not in repeats]
    require(body, f"{path}: expected rows of numbers below the header, found none")
    body = _equally_wide(path, body, width, sample)
    # R's write.table leaves the row names without a heading.
    if len(header.cells) == width - 1 and all(row.cells[0] == str(n) for n, row in enumerate(body, 1)):
        return ["", *header.cells], body
    if len(header.cells) > 1 or width > 1:
        require(
            _filled_width(sample) <= len(header.cells) and not any(header.cells[width:]),
            f"{path}, line {header.line}: expected a header of {width} names, like the rows below it, "
            f"found {header.excerpt()}",
        )
    return [header.cell(index) for index in range(width)], body


def _mostly_numbers(rows: list[Row], index: int) -> bool:
    """Whether most cells of a column are numbers. Missing values do not count, since they are found later."""
    cells = [row.cell(index) for row in rows[:SAMPLE_LINES]]
    cells = [cell for cell in cells if cell and not _MISSING.fullmatch(cell)]
    return 2 * sum(map(is_number, cells)) > len(cells)


def _is_numbered_header(path: Path, rows: list[Row]) -> bool:
    """Whether a first row of consecutive integers is a header. A row that may be either is refused.

    pandas names the columns of an array 0, 1, 2 and so on, and people count from 1 or in years.
    """
    first = rows[0]
    names = first.cells if first.cells[0] else first.cells[1:]
    start = int(names[0]) if names[0].isdecimal() and len(names) > 1 else 0
    if names != [str(start + index) for index in range(len(names))]:
        return False
    stands_out = not any(cell.isdecimal() for row in rows[1:SAMPLE_LINES] for cell in row.cells)
    if start == 0 and (stands_out or not first.cells[0]):
        return True
    if start and not stands_out:
        return False
    raise InputError(
        f"{path}, line {first.line}: found {first.excerpt()}, which may be column names or a point: "
        "start the file with a header of words"
    )


def _filled_width(sample: list[Row]) -> int:
    """The width without the last columns that are mostly empty."""
    width = len(sample[0].cells)
    while width and 2 * sum(bool(row.cells[width - 1]) for row in sample) < len(sample):
        width -= 1
    return width


def _equally_wide(path: Path, rows: list[Row], width: int, sample: list[Row]) -> list[Row]:
    least = _filled_width(sample)
    for row in rows:
        if len(row.cells) < least or any(row.cells[width:]):
            raise InputError(
                f"{path}, line {row.line}: expected {width} cells, found {len(row.cells)}: {row.excerpt()}"
            )
    return [row if len(row.cells) == width else Row(row.line, [*map(row.cell, range(width))]) for row in rows]
