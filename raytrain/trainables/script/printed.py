"""What a script prints: its lines, and the metrics that a pattern finds there."""

import difflib
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from raytrain.errors import InputError, require
from raytrain.state.trial import Numbers
from raytrain.trainables.script.numerals import Numerals, spans_in
from raytrain.trainables.script.reports import Reports

# Colours and moves of the cursor, titles and links, and the backspaces of Keras.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00\x08]")
_TEST, _OTHER_SPLIT = (
    re.compile(rf"(?<![a-z])(?:{names})", re.I) for names in ("test", "val(?!ue)|dev(?![a-z])|train")
)
_SETTLED_REDRAWS = _SETTLED_TESTS = 3
_MATCHING_SECONDS = 3.0
_LINE_BYTES = 2**16
_KINDS_OF_LINE, _SHOWN_LINES, _SHOWN_CHARACTERS = 300, 3, 200


class Lines:
    """Splits one stream. `on_line` is also told whether the line is drawn over by the next."""

    def __init__(self, on_line: Callable[[str, bool], None]) -> None:
        self._on_line, self._rest, self._is_too_long = on_line, b"", False

    def add(self, chunk: bytes) -> None:
        """An empty chunk ends the stream."""
        data = self._rest + (chunk or b"\n")
        # A last "\r" may be half of "\r\n".
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        text, self._rest = data[:end].decode(errors="replace"), data[end:]
        # Nested progress bars move the cursor up, and come down again.
        text = _TERMINAL_CODES.sub("", text.replace("\r\n", "\n").replace("\x1b[A\n", "\r"))
        for line, ending in re.findall(r"([^\r\n]*)([\r\n])", text):
            if line and not self._is_too_long:
                self._on_line(line, ending == "\r")
            self._is_too_long = False
        if len(self._rest) > _LINE_BYTES:
            self._rest, self._is_too_long = b"", True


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


@contextmanager
def patience() -> Iterator[None]:
    """A pattern that backtracks could match for hours, and only a signal interrupts it."""

    def give_up(number: int, frame: object) -> None:
        raise InputError(
            f"the pattern has taken over {_MATCHING_SECONDS:g} s for a few lines of output. Let it begin "
            "with plain text, and put no repeat inside another, as (\\w+\\s*)+ does"
        )

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, _MATCHING_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


class Pattern:
    """Passes the numbers of each matching line on to `reports`.

    A progress bar may show a running mean, so a number in it counts once it has stayed for some redraws, or
    was the last to be shown. A score on the test split counts only if the pattern finds no other kind.
    """

    def __init__(self, pattern: str, metric: str, reports: Reports) -> None:
        self._regex, self._metric, self._reports = compiled(pattern, metric), metric, reports
        unnamed = set(range(1, self._regex.groups + 1)) - set(self._regex.groupindex.values())
        self._groups = dict(self._regex.groupindex)
        self._groups[metric] = self._groups.get(metric) or unnamed.pop()
        self._latest: tuple[float | None, float | None] = None, None
        # These hold what a progress bar shows at present, and for how many redraws it has.
        self._shown: tuple[Numbers, float | None] | None = None
        self._redraws = 0
        self._numerals, self._wants_tests = Numerals(reports), bool(_TEST.search(f"{pattern} {metric}"))
        # Scores on the test split wait here until it is known whether there are others.
        self._tests: list[tuple[Numbers, float | None]] = []
        self._counted_line = ""
        # Until the objective is found, a line of each kind and a match without a number are kept for the
        # message.
        self._kinds: dict[str, str] = {}
        self._no_number: str | None = None

    def add(self, line: str, is_redrawn: bool) -> None:
        if not (match := self._regex.search(line)):
            if is_redrawn:
                self._end_bar()
            if not self._reports.has_objective:
                self._remember(line[: 5 * _SHOWN_CHARACTERS])
            return
        if is_test := self._is_test(match):
            other = next((each for each in self._regex.finditer(line) if not self._is_test(each)), None)
            match, is_test = other or match, not other
        try:
            found = {name: self._number(name, match) for name in self._groups if match[self._groups[name]]}
        except InputError as error:
            # A narrow terminal cuts off the end of a progress bar.
            require(is_redrawn, f"{error}. The pattern finds it in {line.strip()!r:.200}")
            return
        step, value = found.pop("step", None), found.get(self._metric)
        if value is None and self._metric in found:
            self._no_number = match[self._groups[self._metric]]
        if value is None:
            return None if is_redrawn else self._reports.add(found, step)
        if is_test:
            return None if is_redrawn else self._add_test(found, step)
        self._reports.memory["split"], self._counted_line = "other", line
        self._report_tests()
        if self._shown and self._shown[1] != step:
            self._end_bar()
        is_repeat = self._shown and self._shown[0][self._metric] == value
        self._redraws = self._redraws + 1 if is_repeat else 1
        self._shown = found, step
        if self._redraws == _SETTLED_REDRAWS or not is_redrawn:
            self._report(is_in_bar=is_redrawn or bool(is_repeat))
        if not is_redrawn:
            self._shown = None

    def _number(self, name: str, match: re.Match) -> float | None:
        """A group such as [\\d.]+ takes only a part of -1,200.5 or 1.2e-05."""
        line, group = match.string, self._groups[name]
        first, last = start, end = match.span(group)
        for left, right in spans_in(line, start, end):
            # What the pattern itself asks for beside its group is no part of the number.
            if left < start and self._finds(line[:left] + line[start:], group, left, left + end - start):
                first = left
            if right > end and self._finds(line[:end] + line[right:], group, start, end):
                last = right
        return self._numerals.read(name, line[first:last].strip())

    def _finds(self, line: str, group: int, start: int, end: int) -> bool:
        return any(each.span(group) == (start, end) for each in self._regex.finditer(line))

    def _is_test(self, match: re.Match) -> bool:
        """The nearest words that name a split decide. Numbers set off one stretch of words from the next."""
        if self._wants_tests or not _TEST.search(line := match.string):
            return False
        start, end = match.span(self._groups[self._metric])
        after = "" if re.search(r"\d", line[end:]) else line[end:]
        for words in [*reversed(re.split(r"\d*\.\d+", line[:start])), after]:
            if _TEST.search(words) or _OTHER_SPLIT.search(words):
                return bool(_TEST.search(words))
        return False

    def _add_test(self, found: Numbers, step: float | None) -> None:
        self._tests.append((found, step))
        if "split" in self._reports.memory or len(self._tests) == _SETTLED_TESTS:
            self._report_tests()

    def _report_tests(self) -> None:
        reports, metric = self._reports, self._metric
        for found, step in self._tests:
            if reports.memory.setdefault("split", "test") == "test":
                reports.add(found, step)
            else:
                reports.add({f"test_{metric}": found[metric]}, step)
        self._tests.clear()

    def finish(self) -> None:
        """The script has ended."""
        self._end_bar()
        self._report_tests()
        splits = {name.lower() for name in _OTHER_SPLIT.findall(self._counted_line)}
        if splits == {"train"} and f"test_{self._metric}" in self._reports.names:
            self._reports.warnings.append(
                f"the pattern finds {self._metric} on the training and the test split, and only the first "
                "counts. To choose by the second, put the word test into the pattern"
            )

    def _end_bar(self) -> None:
        self._report(is_in_bar=True)
        self._shown = None

    def _report(self, is_in_bar: bool) -> None:
        if not self._shown:
            return
        (found, step), value = self._shown, self._shown[0][self._metric]
        # The next epoch's bar shows the last score again.
        if not (value == self._latest[1] and (is_in_bar or (step is not None and step == self._latest[0]))):
            self._reports.add(found, step)
        self._latest = step, value

    def _remember(self, line: str) -> None:
        kind = " ".join(re.findall("[A-Za-z_]{2,}", line))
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
