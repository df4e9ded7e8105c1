"""One run of a script: its process, what it reports and prints, how it has gone wrong, and its files."""

import os
import re
import shutil
import signal
import sys
import tempfile
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path

from raytrain.config.trees import Tree
from raytrain.errors import Failure, as_utf8, suggest
from raytrain.storage.files import ARCHIVE, File
from raytrain.storage.layout import FILES, LOG_FILE
from raytrain.storage.trial_logs import Log
from raytrain.trainables.protocol import Worker
from raytrain.trainables.script.printed import Lines, Pattern
from raytrain.trainables.script.process import Process
from raytrain.trainables.script.reports import Reports, ReportsFile
from raytrain.trainables.script.script import REPORTS_FILE, TRIAL_DIR, Script, environment_for

_LAST_LINES = 20
_ERROR_LINE = re.compile(r"error|exception", re.I)


class Attempt:
    def __init__(self, script: Script, config: Tree, worker: Worker) -> None:
        self._script = script
        self.reports, self.log = Reports(script.objective), Log()
        self._pattern = (
            Pattern(script.pattern, script.objective.metric, self.reports) if script.pattern else None
        )
        self._streams = Lines(self._add_line), Lines(self._add_line)
        folder = worker.files.project_folder(script.folder)
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix="raytrain-trial-"))
        with ExitStack() as undo:
            # From the start of the process on, its supervisor deletes the folder.
            undo.callback(shutil.rmtree, scratch)
            self.command = script.prepare(config, folder, scratch)
            self._file = ReportsFile(
                scratch / REPORTS_FILE, None if self._pattern else self.reports, script.objective
            )
            self.process = Process(
                self.command,
                folder,
                environment_for(worker, scratch),
                scratch,
                script.grace_seconds,
                self._add_output,
            )
            undo.pop_all()
        self.started = self.heard_at = time.monotonic()

    def _add_output(self, stream: int, chunk: bytes) -> None:
        self.heard_at = time.monotonic()
        self._streams[stream].add(chunk)

    def _add_line(self, line: str, is_redrawn: bool) -> None:
        self.log.add(line, is_redrawn)
        # This process's output is the trial's log.
        sys.stdout.buffer.write(f"\r{line}{'' if is_redrawn else os.linesep}".encode())
        if self._pattern:
            self._pattern.add(line, is_redrawn)

    def read(self, timeout_seconds: float) -> None:
        if self.process.exit:
            return
        self.process.read(timeout_seconds)
        if self._file.read():
            self.heard_at = time.monotonic()
        if self.process.exit:
            if self._pattern:
                self._pattern.finish()
            self._file.finish()
            self.reports.finish()

    def unread_keys(self) -> Failure | None:
        """For when it has reported a score. Every trial would then be the same."""
        if not self._script.unpassed or self._file.has_read_config:
            return None
        key = self._script.unpassed[0]
        return _mistake(
            f"{key} is swept, but never reaches the script: put {{{key}}} or {{args}} into the command"
        )

    def failure(self) -> Failure | None:
        """Of a process that has ended."""
        ended = self.process.exit
        assert ended
        if ended.error:
            return _mistake(f"cannot run {self.command[0]}: {ended.error}")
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

    def archive(self) -> File:
        """The trial's folder and its log."""
        root, file = self._scratch / TRIAL_DIR, self._scratch / f"archive{ARCHIVE}"
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            for path in sorted(path for path in root.rglob("*") if path.is_file()):
                archive.write(path, as_utf8(f"{FILES}/{path.relative_to(root)}"))
            archive.writestr(LOG_FILE, self.log.text())
        return File(suffix=ARCHIVE, path=file)

    def close(self) -> None:
        self.process.close()
        self._file.close()


def _quoted(lines: list[str]) -> str:
    return "\n  ".join(["The end of its output:", *lines]) if lines else ""


def _mistake(message: str, details: str = "") -> Failure:
    return Failure(message, details, message, is_input_error=True)
