"""All that one run of a script prints and reports, and what that says of how it has gone wrong."""

import os
import sys
from collections import deque
from pathlib import Path

from raytrain.errors import Failure, InputError, suggest
from raytrain.storage.trial_logs import Log
from raytrain.trainables.script.causes import failure_from, quoted
from raytrain.trainables.script.environment import REPORTS_FILE, TRIAL_DIR
from raytrain.trainables.script.logged import ReportsFile
from raytrain.trainables.script.metric_files import MetricFiles
from raytrain.trainables.script.printed import Lines, Pattern, patience
from raytrain.trainables.script.process import Exit
from raytrain.trainables.script.reports import Reports
from raytrain.trainables.script.script import Script

# A launcher's own report may follow the script's exception, once for each of its processes.
_RECENT_LINES = 1000


class Readings:
    def __init__(self, script: Script, folder: Path, scratch: Path, reports: Reports) -> None:
        """The script is about to start in `folder`. `reports` may hold those of the run that it continues."""
        self._script, self._scratch = script, scratch
        self.reports, self.log, self._continues = reports, Log(), reports.has_objective
        self._pattern = Pattern(script.pattern, script.objective.metric, reports) if script.pattern else None
        self._streams = Lines(self._add_line), Lines(self._add_line)
        self._recent: deque[str] = deque(maxlen=_RECENT_LINES)
        self._unmatched: list[tuple[str, bool]] = []
        self._files = (
            MetricFiles(script.metrics, folder, scratch / TRIAL_DIR, reports) if script.metrics else None
        )
        counts_logs = not (self._pattern or self._files)
        self._file = ReportsFile(scratch / REPORTS_FILE, reports, counts_logs, script.follows_summary)

    def add_output(self, stream: int, chunk: bytes) -> None:
        self._streams[stream].add(chunk)

    def _add_line(self, line: str, is_redrawn: bool) -> None:
        self.log.add(line, is_redrawn)
        # This process's output is the trial's log.
        sys.stdout.buffer.write(f"\r{line}{'' if is_redrawn else os.linesep}".encode())
        if not is_redrawn:
            self._recent.append(line[:1000])
        if self._pattern:
            self._unmatched.append((line, is_redrawn))

    def read(self) -> bool:
        """False if its files have nothing new. Like `finish`, it raises `InputError` for a garbled score."""
        self._match()
        has_news = self._file.read()
        return bool(self._files and self._files.read()) or has_news

    def _match(self) -> None:
        lines, self._unmatched = self._unmatched, []
        if self._pattern and lines:
            with patience():
                for line in lines:
                    self._pattern.add(*line)

    def finish(self, is_whole: bool = True) -> None:
        """The script has ended. Its files are whole unless it was stopped, or has failed."""
        self._match()
        if self._pattern:
            self._pattern.finish()
        if self._files:
            self._files.finish(is_whole)
        self._file.finish()
        self.reports.finish()

    def check_keys(self) -> None:
        """Raises `InputError` once it has a score without a swept value. Every trial would be the same."""
        is_unread = self.reports.has_objective and not (self._file.has_read_config or self._continues)
        for key in self._script.unpassed if is_unread else []:
            role = "set by a proxy" if key in self._script.proxy_keys else "swept"
            raise InputError(
                f"{key} is {role}, but never reaches the script: put {{{key}}} or {{args}} into the command. "
                f"Or else let the script's top level assign {key} only a literal. The letter case counts"
            )

    def failure(self, ended: Exit, program: str) -> Failure | None:
        if ended.error:
            return _mistake(f"cannot run {program}: {ended.error}")
        if not ended.code:
            return _mistake(*self.why_incomplete()) if self.missing_metric() else None
        return failure_from(self._recent, ended.code, self._scratch.name)

    def missing_metric(self) -> str | None:
        objective, reports = self._script.objective, self.reports
        if not reports.has_objective:
            return objective.metric
        return next((name for name in objective.metrics[1:] if not reports.names.get(name)), None)

    def why_incomplete(self) -> tuple[str, str]:
        """A sentence on the missing metric, and details."""
        metric, names = self.missing_metric() or "", self.reports.names
        what = f"the {self._script.objective.role_of(metric)} '{metric}'"
        if self._pattern and not self.reports.has_objective:
            return self._pattern.why_nothing()
        if self._files and (why := self._files.why_nothing()):
            return why, quoted(self.log.lines()[-5:])
        if metric in names:
            return f"{what} is not a single number. Log or return a number, or a dict of numbers", ""
        if names:
            where = f" in {self._script.metrics}" if self._files else ""
            return (
                f"{what} was never logged{where}: {suggest(metric, names)}",
                f"Logged were: {', '.join(sorted(names))}",
            )
        return (
            f"{what} was never logged, nor anything else. Call raytrain.log (in place of tune.report) or "
            "wandb.log, return it from a function, or give a pattern that finds it in the output",
            quoted(self.log.lines()[-5:]),
        )

    def close(self) -> None:
        self._file.close()


def _mistake(message: str, details: str = "") -> Failure:
    return Failure(message, details, message, is_input_error=True)
