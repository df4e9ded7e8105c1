"""`trials/ID/log.txt`: what each trial has printed, and how it went."""

import queue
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

    def lines(self) -> list[str]:
        gap = [f"[{self._left_out:,} lines are left out]"] if self._left_out else []
        return [*self._head, *gap, *self._tail, *filter(None, [self._bar])]


class TrialLogs:
    """One thread adds to the logs, and another flushes and reads them."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._news: queue.SimpleQueue[tuple[str, str, str]] = queue.SimpleQueue()
        self._open: dict[str, Log] = {}
        self._unwritten: dict[str, str] = {}
        self._ends: dict[str, str] = {}

    def add(self, trial_id: str, text: str, is_last: bool = False) -> None:
        self._news.put((trial_id, text, "last" if is_last else "more"))

    def replace(self, trial_id: str, text: str) -> None:
        self._news.put((trial_id, text, "whole"))

    def flush(self) -> None:
        """What cannot be written is tried again by the next call."""
        changed: dict[str, Log] = {}
        try:
            for _ in range(self._news.qsize()):
                trial_id, text, kind = self._news.get()
                if kind == "whole":
                    self._unwritten[trial_id] = text
                    continue
                log = changed[trial_id] = changed.get(trial_id) or self._opened(trial_id)
                _extend(log, text)
                if kind == "last":
                    self._open.pop(trial_id, None)
        finally:
            self._unwritten |= {name: "\n".join([*log.lines(), ""]) for name, log in changed.items()}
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
            _extend(log := Log(), self._unwritten.get(trial_id) or self._read(trial_id))
            self._open[trial_id] = log
        return self._open[trial_id]

    def _read(self, trial_id: str) -> str:
        with suppress(FileNotFoundError):
            return self._folder.read(_name(trial_id)).decode(errors="replace")
        return ""


def _extend(log: Log, text: str) -> None:
    for line in text.removesuffix("\n").split("\n") if text else []:
        log.add(line.rstrip("\r").rpartition("\r")[2], is_redrawn=False)


def _name(trial_id: str) -> str:
    return f"{TRIALS}/{trial_id}/{LOG_FILE}"
