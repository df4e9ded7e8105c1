"""All that one run of a script prints and reports, and what that says of how it has gone wrong."""

import os
import re
import signal
import sys
from pathlib import Path

from raytrain.errors import Failure, suggest
from raytrain.storage.trial_logs import Log
from raytrain.trainables.script.environment import REPORTS_FILE
from raytrain.trainables.script.printed import Lines, Pattern
from raytrain.trainables.script.process import Exit
from raytrain.trainables.script.reports import Reports, ReportsFile
from raytrain.trainables.script.script import Script

_LAST_LINES = 20
_ERROR_LINE = re.compile(r"error|exception", re.I)


class Readings:
    def __init__(self, script: Script, folder: Path, scratch: Path, reports: Reports) -> None:
        """The script is about to start in `folder`. `reports` may hold those of the run that it continues."""
        self._script, self._folder, self._scratch = script, folder, scratch
        self.reports, self.log, self._continues = reports, Log(), reports.has_objective
        self._pattern = Pattern(script.pattern, script.objective.metric, reports) if script.pattern else None
        self._streams = Lines(self._add_line), Lines(self._add_line)
        self._file = ReportsFile(scratch / REPORTS_FILE, None if self._pattern else reports, script.objective)

    def add_output(self, stream: int, chunk: bytes) -> None:
        self._streams[stream].add(chunk)

    def _add_line(self, line: str, is_redrawn: bool) -> None:
        self.log.add(line, is_redrawn)
        # This process's output is the trial's log.
        sys.stdout.buffer.write(f"\r{line}{'' if is_redrawn else os.linesep}".encode())
        if self._pattern:
            self._pattern.add(line, is_redrawn)

    def read(self) -> bool:
        """Take what the script has written to files. False if there was nothing new."""
        return self._file.read()

    def finish(self) -> None:
        """The script has ended."""
        if self._pattern:
            self._pattern.finish()
        self._file.finish()
        self.reports.finish()

    def unread_keys(self) -> Failure | None:
        """For when it has reported a score. Every trial would then be the same."""
        if not self._script.unpassed or self._file.has_read_config or self._continues:
            return None
        key = self._script.unpassed[0]
        return _mistake(
            f"{key} is swept, but never reaches the script: put {{{key}}} or {{args}} into the command"
        )

    def failure(self, ended: Exit, program: str) -> Failure | None:
        if ended.error:
            return _mistake(f"cannot run {program}: {ended.error}")
        if not ended.code:
            return _mistake(*self.why_incomplete()) if self.missing_metric() else None
        lines = [line[:300] for line in self.log.lines()[-_LAST_LINES:]]
        cause = next(
            (line for line in reversed(lines) if _ERROR_LINE.search(line)), "".join(lines[-1:])
        ).strip()
        how = f"exit status {ended.code}" if ended.code > 0 else f"the signal {signal.strsignal(-ended.code)}"
        message = f"it ended with {how}" + (f": {cause}" if cause else "")
        if re.search(r"unrecognized arguments:.* --(trials|no-ray|confirm|concurrency|dry-run)\b", cause):
            message += ". The flags of raytrain go before --"
        # Numbers and the trial's folder differ between trials that fail alike.
        signature = re.sub(r"[-+.e]*\d+", "0", message.replace(self._scratch.name, ""))
        return Failure(message, _quoted(lines), signature)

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
        if metric in names:
            return f"{what} is not a single number. Log or return a number, or a dict of numbers", ""
        if names:
            return (
                f"{what} was never logged: {suggest(metric, names)}",
                f"Logged were: {', '.join(sorted(names))}",
            )
        return (
            f"{what} was never logged, nor anything else. Call raytrain.log (in place of tune.report) or "
            "wandb.log, return it from a function, or give a pattern that finds it in the output",
            _quoted(self.log.lines()[-5:]),
        )

    def close(self) -> None:
        self._file.close()


def _quoted(lines: list[str]) -> str:
    return "\n  ".join(["The end of its output:", *lines]) if lines else ""


def _mistake(message: str, details: str = "") -> Failure:
    return Failure(message, details, message, is_input_error=True)
