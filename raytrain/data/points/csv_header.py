"""Telling a CSV file's header and titles from its points."""

import re
from collections import Counter
from pathlib import Path

from raytrain.data.points.csv_numbers import is_number
from raytrain.data.points.csv_rows import SAMPLE_LINES, Row
from raytrain.errors import InputError, require

_MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|null|none|-+|\?|#[A-Z].*", re.IGNORECASE)


def header_and_body(
    path: Path, rows: list[Row], wanted: list[str] | None
) -> tuple[list[str] | None, list[Row]]:
    """Both come out equally wide. Titles, a row of units and repeats of the header are dropped."""
    sample = [row for row in rows[:SAMPLE_LINES] if any(map(is_number, row.cells))]
    require(sample, f"{path}: expected rows of numbers, found only text such as {rows[-1].shown()}")
    width = Counter(len(row.cells) for row in reversed(sample)).most_common(1)[0][0]
    sample = [row for row in sample if len(row.cells) == width]
    numeric = [index for index in range(width) if mostly_numbers(sample, index)]

    def is_text(row: Row) -> bool:
        """Whether the row cannot be a damaged point."""
        cells = [cell for index in numeric if (cell := row.cell(index))]
        return not any(map(is_number, cells)) and not (cells and all(map(_MISSING.fullmatch, cells)))

    def is_header(row: Row) -> bool:
        # A title fills one cell, and a header may leave its first one empty.
        return is_text(row) and 1 + sum(map(bool, row.cells[1:])) >= min(2, len(numeric))

    first = next(
        (at for at, row in enumerate(rows) if all(is_number(row.cell(i)) for i in numeric)), len(rows)
    )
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
            f"found {header.shown()}",
        )
    return [header.cell(index) for index in range(width)], body


def mostly_numbers(rows: list[Row], index: int) -> bool:
    """Missing values count neither way, so that they are reported where they stand."""
    cells = [
        cell for row in rows[:SAMPLE_LINES] if (cell := row.cell(index)) and not _MISSING.fullmatch(cell)
    ]
    return 2 * sum(map(is_number, cells)) > len(cells)


def _is_numbered_header(path: Path, rows: list[Row]) -> bool:
    """pandas calls the columns of a bare array 0, 1, 2 and so on. People count from 1, or in years."""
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
        f"{path}, line {first.line}: found {first.shown()}, which may be column names or a point: "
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
                f"{path}, line {row.line}: expected {width} cells, found {len(row.cells)}: {row.shown()}"
            )
    return [row if len(row.cells) == width else Row(row.line, [*map(row.cell, range(width))]) for row in rows]
