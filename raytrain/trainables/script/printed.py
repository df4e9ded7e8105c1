"""What a script prints: its lines, and the metrics that a pattern finds there."""

import difflib
import re
from collections.abc import Callable

from raytrain.errors import InputError, require
from raytrain.state.trial import Numbers
from raytrain.trainables.script.reports import Reports

# Colours and moves of the cursor, titles and links, and the backspaces of Keras.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[\x00\x08]")
_NUMBER = re.compile(
    r"""(?:tensor|np\.float\d+)?[\s"'(\[]*([-+]?(?:[\d.]*\d(?:e[-+]?\d+)?|nan|inf))[\s"')\]}%,;:.|]*""", re.I
)
_EXPONENT = re.compile(r"e[-+]?\d+", re.I)
_SETTLED_REDRAWS = 3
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


class Pattern:
    """Passes the numbers of each matching line on to `reports`.

    A progress bar may show a running mean, so a number in it counts once it has stayed for some redraws, or
    was the last to be shown.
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
        # The words before a match, by whether they speak of a test.
        self._wordings: dict[bool, str] = {}
        # Until the objective is found, a line of each kind and a match without a number are kept for the
        # message.
        self._kinds: dict[str, str] = {}
        self._no_number: str | None = None

    def add(self, line: str, is_redrawn: bool) -> None:
        if not (match := self._regex.search(line)):
            if is_redrawn:
                self.finish()
            if not self._reports.has_objective:
                self._remember(line[: 5 * _SHOWN_CHARACTERS])
            return
        found = {
            name: _number(match, group) for name, group in self._groups.items() if match[group] is not None
        }
        step, value = found.pop("step", None), found.get(self._metric)
        if value is None and self._metric in found:
            self._no_number = match[self._groups[self._metric]]
        if value is None:
            return None if is_redrawn else self._reports.add(found, step)
        if self._shown and self._shown[1] != step:
            self.finish()
        is_repeat = self._shown and self._shown[0][self._metric] == value
        self._redraws = self._redraws + 1 if is_repeat else 1
        self._shown = found, step
        if self._redraws == _SETTLED_REDRAWS or not is_redrawn:
            self._report(is_in_bar=is_redrawn or bool(is_repeat))
        if not is_redrawn:
            self._shown = None
            self._note_wording(line[: match.start(self._groups[self._metric])])

    def finish(self) -> None:
        """The progress bar has gone."""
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

    def _note_wording(self, before: str) -> None:
        """A loose pattern also finds a closing line with the score on the test split."""
        wording = " ".join(re.findall("[a-z_]{3,}", before.lower()))
        self._wordings[bool(re.search(r"\btest", wording))] = wording
        if len(self._wordings) == 2:
            usual, other = self._wordings[False], self._wordings.pop(True)
            self._reports.warnings.append(
                f"the pattern matches after '{usual}', and also after '{other}'. "
                f"Both count as {self._metric}, so narrow it if one is a score on the test split"
            )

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


def _number(match: re.Match, group: int) -> float | None:
    # A group such as [\d.]+ would take 1.2e-05 for 1.2.
    exponent = _EXPONENT.match(match.string, match.end(group))
    found = _NUMBER.fullmatch(match[group] + (exponent[0] if exponent else ""))
    return float(found[1]) if found and found[1].count(".") < 2 else None
