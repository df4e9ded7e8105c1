"""Splitting a text file into rows of cells, with its delimiter detected."""

import csv
import io
import re
from pathlib import Path
from typing import NamedTuple

from raytrain.data.points.csv_numbers import is_number
from raytrain.errors import InputError, require

SAMPLE_LINES = 200
# A comment starts with a Markdown fence or with a #, except in a spreadsheet error such as #N/A or #DIV/0!.
_COMMENT = re.compile(r"```|\s*#(?!N/A|NV\b|[A-Z/0]+[!?]|#+\s*[,;\t])")


class Row(NamedTuple):
    """The cells of one record, and the number of the line on which it starts."""

    line: int
    cells: list[str]

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""

    def excerpt(self) -> str:
        return repr(" | ".join(self.cells)[:60])


def read_rows(path: Path, decimal: str | None) -> tuple[str, list[Row], list[str]]:
    """The delimiter, the rows that are neither blank nor comments, and the words of the comment above them.

    The words are returned since `numpy.savetxt` writes the column names into that comment.
    """
    lines = list(io.StringIO(_decode(path).rstrip("\x1a"), newline=None))
    if lines and re.fullmatch(r'"?sep=."?\s*', lines[0]):
        lines[0] = ""
    comments = {index: line for index, line in enumerate(lines) if _COMMENT.match(line)}
    for index in comments:
        lines[index] = ""
    sample = [line for line in lines if line.strip()][:SAMPLE_LINES]
    delimiter = _detect_delimiter(sample)
    if delimiter == "," and _commas_are_decimal(path, sample, decimal):
        delimiter = ";"
    rows = _split(path, lines, delimiter)
    require(rows, f"{path}: expected rows of numbers, found none")
    for index, line in comments.items():
        if index >= rows[0].line:
            _refuse_ambiguous_comment(path, index + 1, line, delimiter)
    above = [line.lstrip("# \t") for index, line in comments.items() if index < rows[0].line]
    names = above[-1].split(delimiter.strip() or None) if above else []
    return delimiter, rows, [name.strip() for name in names]


def _refuse_ambiguous_comment(path: Path, number: int, comment: str, delimiter: str) -> None:
    """Refuses a line such as `#12 Main St,1.5,2.5`, since its # may belong to a point's label."""
    label, *rest = [cell.strip() for cell in comment.split(delimiter.strip(" ") or None)]
    if re.match(r"#\w", label) and any(map(is_number, rest)):
        raise InputError(
            f"{path}, line {number}: found '{label[:40]}', which may start a comment or a point: "
            "put a space after the # of a comment, or quotes around a label"
        )


def _decode(path: Path) -> str:
    from bs4 import UnicodeDammit

    try:
        raw = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read it: {error.strerror}") from error
    # A byte order mark decides the encoding. Without one, the first of these that fits is used.
    text = UnicodeDammit(raw or b"\n", user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""
    require("\0" not in text, f"{path}: expected text, found binary data: save it as CSV in UTF-8")
    return text.replace("\ufeff", "")


def _detect_delimiter(lines: list[str]) -> str:
    """The first candidate that occurs in most lines. The comma is tried late, since it may be decimal."""
    unquoted = [re.sub(r'"[^"]*"', "0", line).strip(" \n") for line in lines]
    unquoted = [line for line in unquoted if re.search(r"\d", line)] or unquoted
    spaced = sum(len(words := line.split()) > 1 and all(map(is_number, words)) for line in unquoted)
    counts = {mark: sum(mark in line for line in unquoted) for mark in ";|, "}
    # A tab after a comma or a semicolon does not count, since it is only padding.
    tabbed = sum(bool(re.search(r"(?<![,;\t])\t", line)) for line in unquoted)
    candidates = [
        (";", counts[";"]),
        ("|", counts["|"]),
        ("\t", tabbed),
        (" ", spaced),
        (",", counts[","]),
        (" ", counts[" "]),
    ]
    return next((mark for mark, count in candidates if 2 * count > len(unquoted)), ",")


def _commas_are_decimal(path: Path, lines: list[str], decimal: str | None) -> bool:
    """Whether lines such as 3,25 hold one number and not two. A file that leaves this open is refused."""
    lines = [line.strip() for line in lines]
    comma_lines = [line for line in lines if re.fullmatch(r"-?\d+(,-?\d+)*", line)]
    fractions = [part for line in comma_lines for part in line.split(",")[1::2]]
    if 2 * len(comma_lines) <= len(lines) or not fractions or any(part.startswith("-") for part in fractions):
        return False
    if decimal == "point" or any("," in line for line in lines if line not in comma_lines):
        return False
    padded = decimal == "comma" or any(re.match(r"0\d", part) for part in fractions)
    if all(line.count(",") <= 1 for line in comma_lines):
        if padded:
            return True
        # These commas are delimiters, since decimals have either one length or no trailing zeros.
        if len(set(map(len, fractions))) > 1 and any(part.endswith("0") for part in fractions):
            return False
    elif not padded:
        return False
    raise InputError(
        f"{path}: found lines such as '{comma_lines[0][:40]}', whose commas may set off columns or decimals: "
        "add a header, or set data.decimal=point for columns, or data.decimal=comma for decimals "
        "(with semicolons between columns)"
    )


def _split(path: Path, lines: list[str], delimiter: str) -> list[Row]:
    if delimiter == " ":
        lines = [" ".join(line.split()) for line in lines]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = [], 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                rows.append(Row(start, cells))
            start = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {start}: expected CSV, found an unclosed quote or worse: {error}"
        ) from error
    return rows
