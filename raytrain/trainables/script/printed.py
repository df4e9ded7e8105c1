"""What a script prints: its lines, a log of bounded size, and the metrics that a pattern finds there."""

import difflib
import re
from collections import deque
from collections.abc import Callable

from raytrain.errors import InputError, require
from raytrain.trainables.script.reports import Reports

# Colours and moves of the cursor, titles and links, and the backspaces of Keras.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00\x08]")
_NUMBER = re.compile(
    r"""(?:tensor|np\.float\d+)?[\s"'(\[]*([-+]?(?:[\d.]*\d(?:e[-+]?\d+)?|nan|inf))[\s"')\]}%,;:.|]*""", re.I
)
_EXPONENT = re.compile(r"e[-+]?\d+", re.I)
_LINE_BYTES, _HEAD_CHARACTERS, _TAIL_CHARACTERS = 2**16, 2**16, 2**18
_KINDS_OF_LINE, _SHOWN_LINES, _SHOWN_CHARACTERS = 300, 3, 200


class Lines:
    """Splits one stream. `on_line` is also told whether the line is one of several drawn in one place."""

    def __init__(self, on_line: Callable[[str, bool], None]) -> None:
        self._on_line, self._rest, self._is_redrawn, self._is_too_long = on_line, b"", False, False

    def add(self, chunk: bytes) -> None:
        """An empty chunk ends the stream."""
        data = self._rest + (chunk or b"\n")
        # A last "\r" may be half of "\r\n".
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        text, self._rest = data[:end].decode(errors="replace"), data[end:]
        for line in _TERMINAL_CODES.sub("", text).replace("\r\n", "\n").split("\n") if end else ():
            for number, part in enumerate(parts := line.split("\r"), 1):
                self._is_redrawn |= number < len(parts)
                if part and not self._is_too_long:
                    self._on_line(part, self._is_redrawn)
                self._is_too_long = False
                # What follows the last "\r" of a chunk is still to come.
                self._is_redrawn &= number < len(parts) or not part
        if len(self._rest) > _LINE_BYTES:
            self._rest, self._is_too_long = b"", True


class Log:
    """The start and the end of the output. Of a progress bar, it keeps the latest state."""

    def __init__(self) -> None:
        self._head: list[str] = []
        self._tail: deque[str] = deque()
        self._head_size = self._tail_size = self._left_out = 0
        self._bar: str | None = None
        self.is_new = True

    def add(self, line: str, is_redrawn: bool) -> None:
        bar, self._bar, self.is_new = self._bar, line if is_redrawn else None, True
        for kept in [] if is_redrawn else filter(None, [bar, line]):
            if self._head_size < _HEAD_CHARACTERS:
                self._head.append(kept)
                self._head_size += len(kept) + 1
                continue
            self._tail.append(kept)
            self._tail_size += len(kept) + 1
            while self._tail_size > _TAIL_CHARACTERS:
                self._tail_size -= len(self._tail.popleft()) + 1
                self._left_out += 1

    def lines(self) -> list[str]:
        gap = [f"[{self._left_out:,} lines are left out]"] if self._left_out else []
        return [*self._head, *gap, *self._tail, *filter(None, [self._bar])]


def compiled(pattern: str, metric: str) -> re.Pattern:
    try:
        regex = re.compile(pattern)
    except (re.error, TypeError) as error:
        raise InputError(f"the pattern is no regular expression: {error}") from None
    require(
        metric in regex.groupindex or regex.groups - len(regex.groupindex) == 1,
        f"the pattern needs a group for the objective: one with the name {metric}, "
        "or else exactly one without a name, such as (\\S+)",
    )
    return regex


class Pattern:
    """Passes the numbers of each matching line on to `reports`."""

    def __init__(self, pattern: str, metric: str, reports: Reports) -> None:
        self._regex, self._metric, self._reports = compiled(pattern, metric), metric, reports
        unnamed = set(range(1, self._regex.groups + 1)) - set(self._regex.groupindex.values())
        self._groups = dict(self._regex.groupindex)
        self._groups[metric] = self._groups.get(metric) or unnamed.pop()
        self._latest: tuple[float | None, float | None] = None, None
        # Until the objective is found: a line of each kind, and a match that held no number.
        self._kinds: dict[str, str] = {}
        self._no_number: str | None = None

    def add(self, line: str, is_redrawn: bool) -> None:
        if not (match := self._regex.search(line)):
            if not self._reports.has_objective:
                self._remember(line[: 5 * _SHOWN_CHARACTERS])
            return
        found = {
            name: _number(match, group) for name, group in self._groups.items() if match[group] is not None
        }
        step, value = found.pop("step", None), found.get(self._metric)
        if value is None and self._metric in found:
            self._no_number = match[self._groups[self._metric]]
        # A progress bar shows the last score again and again.
        is_repeat = value == self._latest[1] and (
            is_redrawn or (step is not None and step == self._latest[0])
        )
        if value is None or not is_repeat:
            self._reports.add(found, step)
        if value is not None:
            self._latest = step, value

    def _remember(self, line: str) -> None:
        kind = re.sub(r"[\d.\s]+", "0", line)
        self._kinds.pop(kind, None)
        self._kinds[kind] = line
        if len(self._kinds) > _KINDS_OF_LINE:
            del self._kinds[next(iter(self._kinds))]

    def why_nothing(self) -> tuple[str, str]:
        """A sentence, and the lines that came closest."""
        if self._no_number is not None:
            return f"the pattern finds {self._no_number!r:.60} for {self._metric}, which is no number", ""
        if not self._kinds:
            return f"the pattern finds no {self._metric}, as the script has printed nothing else", ""
        literal = re.sub(r"\(\?P<\w+>|\\[a-zA-Z]|\[.*?\]|[\\()+*?^$|.]", "", self._regex.pattern).lower()

        def closeness(line: str) -> tuple[int, bool]:
            blocks = difflib.SequenceMatcher(None, literal, line.lower(), False).get_matching_blocks()
            return sum(block.size**2 for block in blocks), any(map(str.isdigit, line))

        closest = sorted(self._kinds.values(), key=closeness, reverse=True)[:_SHOWN_LINES]
        shown = "".join(f"\n  {line[:_SHOWN_CHARACTERS]}" for line in closest)
        return "the pattern matches no line of the output", f"These lines came closest:{shown}"


def _number(match: re.Match, group: int) -> float | None:
    # A group such as [\d.]+ would take 1.2e-05 for 1.2.
    exponent = _EXPONENT.match(match.string, match.end(group))
    found = _NUMBER.fullmatch(match[group] + (exponent[0] if exponent else ""))
    return float(found[1]) if found and found[1].count(".") < 2 else None
