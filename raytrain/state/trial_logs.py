"""`trials/ID/log.txt`: what each trial has printed, and how it went."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from raytrain.state.storage import Folder
from raytrain.state.summary import LOG_FILE, TRIALS

_HEAD_CHARACTERS, _TAIL_CHARACTERS = 2**16, 2**18
# The most that a report shows of one log.
_SHOWN_CHARACTERS = 8000
_REMOTE_READERS = 16


class Log:
    """The start and the end of the output. Of a progress bar, it keeps the last state."""

    def __init__(self) -> None:
        self._head: list[str] = []
        self._tail: deque[str] = deque()
        self._head_size = self._tail_size = self._left_out = 0
        self._bar: str | None = None
        self.is_new = True

    def add(self, line: str, is_redrawn: bool) -> None:
        self._bar, self.is_new = line if is_redrawn else None, True
        if is_redrawn:
            return
        if self._head_size < _HEAD_CHARACTERS:
            self._head.append(line)
            self._head_size += len(line) + 1
            return
        self._tail.append(line)
        self._tail_size += len(line) + 1
        while self._tail_size > _TAIL_CHARACTERS:
            self._tail_size -= len(self._tail.popleft()) + 1
            self._left_out += 1

    def write(self, text: str) -> None:
        """As to a terminal. A line that has no end yet is kept as a bar is."""
        *lines, rest = ((self._bar or "") + text).split("\n")
        for line in lines:
            self.add(_last_state(line), is_redrawn=False)
        self.add(_last_state(rest) + ("\r" if rest.endswith("\r") else ""), is_redrawn=True)

    def end_line(self) -> None:
        self.write("\n" if self._bar else "")

    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines())

    def lines(self) -> list[str]:
        gap = [f"[{self._left_out:,} lines are left out]"] if self._left_out else []
        return [*self._head, *gap, *self._tail, *filter(None, [self._bar])]


class TrialLogs:
    """One thread adds to the logs, and another flushes and reads them."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._news: deque[tuple[str, str, str]] = deque()
        self._open: dict[str, Log] = {}
        self._unwritten: dict[str, str] = {}
        self._ends: dict[str, str] = {}

    def add(self, trial_id: str, text: str, is_last: bool = False) -> None:
        self._news.append((trial_id, text, "last" if is_last else "more"))

    def replace(self, trial_id: str, text: str) -> None:
        self._news.append((trial_id, text, "whole"))

    def flush(self) -> None:
        """What cannot be written is tried again by the next call."""
        changed: dict[str, Log] = {}
        try:
            for _ in range(len(self._news)):
                trial_id, text, kind = self._news[0]
                if kind == "whole":
                    self._unwritten[trial_id] = text
                else:
                    log = changed[trial_id] = changed.get(trial_id) or self._opened(trial_id)
                    log.write(text)
                    log.end_line()
                if kind == "last":
                    self._open.pop(trial_id, None)
                self._news.popleft()
        finally:
            self._unwritten |= {trial_id: log.text() for trial_id, log in changed.items()}
        for trial_id, text in list(self._unwritten.items()):
            self._folder.write(_name(trial_id), text.encode(errors="backslashreplace"))
            self._ends[trial_id] = self._unwritten.pop(trial_id)[-_SHOWN_CHARACTERS:]

    def ends(self, trial_ids: Iterable[str]) -> dict[str, str]:
        """The end of each log. It is empty where there is none."""
        unread = [trial_id for trial_id in trial_ids if trial_id not in self._ends]
        with ThreadPoolExecutor(1 if self._folder.local else _REMOTE_READERS) as readers:
            ends = readers.map(lambda trial_id: self._read(trial_id)[-_SHOWN_CHARACTERS:], unread)
            self._ends.update(zip(unread, ends, strict=True))
        return self._ends

    def _opened(self, trial_id: str) -> Log:
        if trial_id not in self._open:
            (log := Log()).write(self._unwritten.get(trial_id) or self._read(trial_id))
            self._open[trial_id] = log
        return self._open[trial_id]

    def _read(self, trial_id: str) -> str:
        with suppress(FileNotFoundError):
            return self._folder.read_once(_name(trial_id)).decode(errors="replace")
        return ""


def _last_state(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2][-_HEAD_CHARACTERS:]


def _name(trial_id: str) -> str:
    return f"{TRIALS}/{trial_id}/{LOG_FILE}"
