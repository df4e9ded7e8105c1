"""Numbers as programs write them. Each is read whole, or not at all."""

import re
from collections.abc import Iterator
from contextlib import suppress

from raytrain.errors import InputError, require
from raytrain.trainables.script.reports import Reports

_FACTORS = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9}
_SPACERS = "_'\u2019\u00a0\u2009\u202f"
_MINUSES = "\u2212\u2013"
_PLAIN = str.maketrans({**dict.fromkeys(_SPACERS), **dict.fromkeys(_MINUSES, "-"), "d": "e", "D": "e"})
# This is all that may belong to one number, whether or not it can be read.
_NUMERAL = rf"""
    (?: (?<![\w)\]-]) [-+{_MINUSES}] )?
    (?P<digits> [1-9]\d{{0,2}} (?:\.\d{{3}})+ ,\d+ (?![\d.])
        | \d+ (?: [{_SPACERS}]\d{{3}}(?!\d) | ,\d{{3}}(?!\d) | ,\d+(?![\d.]) )* (?:\.\d*)?
        | \.\d+ )
    (?P<exponent> [eEdD] [-+{_MINUSES}]? \d+ )?
    (?P<factor> [kKMGBT](?![A-Za-z]) | \ ?[x*\u00d7]\ ?10[\^\u207b] )?
"""
_ANYWHERE = re.compile(_NUMERAL, re.VERBOSE)
_OPENING = r"""(?:[A-Za-z.]+\d*\()? [\s"'(\[{$€£*=:]*"""
_ALONE = re.compile(
    rf"""{_OPENING} (?P<all> {_NUMERAL} | [-+{_MINUSES}]? (?P<name> (?i:nan|infinity|inf) | \u221e ) )
    (?: [\s"')\]}}%,;:.|*!]* | ,\ \w+=.* )""",
    re.VERBOSE,
)
# A traceback may quote the format, such as {:.4f} or %.4f, which is no garbled number.
_BEGINS_AS_ONE = re.compile(rf"(?![{{%]) {_OPENING} [^\w%]* \d", re.VERBOSE)
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DECIMAL_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+")


def spans_in(line: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Where the numbers lie of which this span of the line has a part."""
    for found in _ANYWHERE.finditer(line, max(start - 40, 0), end + 40):
        if found.start() < end and found.end() > start:
            yield found.span()


class Numerals:
    """Reads the numbers of one script. In 2,310 the comma sets off thousands, unless 0,5 has come before."""

    def __init__(self, reports: Reports) -> None:
        self._needed, self._memory = reports.objective.metrics, reports.memory
        self._warnings = reports.warnings

    def read(self, name: str, text: str, has_decimal_comma: bool = False) -> float | None:
        """None for a word. Raises `InputError` if the sweep needs a number that cannot be read."""
        with suppress(ValueError):
            return float(text)
        found = _ALONE.fullmatch(text)
        if found and found["name"]:
            return float(found["all"].replace("\u221e", "inf").translate(_PLAIN))
        if found and found["factor"] in (None, *_FACTORS):
            digits = found["digits"].translate(_PLAIN)
            if plain := self._without_commas(name, digits, has_decimal_comma) if "," in digits else digits:
                sign = text[found.start("all") : found.start("digits")]
                value = float(f"{sign}{plain}{found['exponent'] or ''}".translate(_PLAIN))
                return float(f"{value * _FACTORS[found['factor']]:.15g}") if found["factor"] else value
        if name in self._needed and _BEGINS_AS_ONE.match(text):
            raise InputError(f"{name} is given as {text!r:.60}, which cannot be read as one number")
        return None

    def _without_commas(self, name: str, digits: str, has_decimal_comma: bool) -> str | None:
        is_grouped, is_decimal = _GROUPED.fullmatch(digits), _DECIMAL_COMMA.fullmatch(digits)
        is_needed, memory = name in self._needed, self._memory
        if is_grouped and not (is_decimal and (has_decimal_comma or "decimal comma" in memory)):
            if is_decimal and is_needed and "thousands" not in memory:
                memory["thousands"] = digits
                self._warnings.append(
                    f"a comma before three digits of {name} is read as setting off thousands"
                )
            return digits.replace(",", "")
        if is_decimal and is_needed:
            require(
                "thousands" not in memory,
                f"{name} is given as '{digits}', with a decimal comma, after '{memory.get('thousands')}' was "
                "read as thousands. Have the script write points, as with `env LC_ALL=C` before the command",
            )
            memory["decimal comma"] = digits
        return digits.replace(".", "").replace(",", ".") if is_decimal else None
