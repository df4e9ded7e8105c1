"""One run of a script: its folders, its process, what it reports, and the keeping of its files."""

import io
import time
import zipfile
from contextlib import ExitStack, closing
from functools import partial

from raytrain.config.trees import flatten
from raytrain.config.typed import plain
from raytrain.errors import Failure
from raytrain.messages import StartRequest
from raytrain.storage.files import ARCHIVE, File
from raytrain.storage.layout import LOG_FILE
from raytrain.storage.retry import OUTAGE_SECONDS, StorageError
from raytrain.trainables.protocol import Worker
from raytrain.trainables.script.environment import environment_for
from raytrain.trainables.script.kept_files import KeptFiles, Listing, is_log
from raytrain.trainables.script.mirror import Changes
from raytrain.trainables.script.process import Process
from raytrain.trainables.script.project import Project
from raytrain.trainables.script.readings import Readings
from raytrain.trainables.script.reports import Reports
from raytrain.trainables.script.script import Script
from raytrain.trainables.script.workspace import Workspace

# A running script's files are stored once two looks in a row have found them the same.
_LOOK_SECONDS, _LOOKS_PER_BUSY_SECOND, _STORE_SECONDS = 0.05, 50, 1.0


class Attempt:
    def __init__(
        self, script: Script, project: Project, request: StartRequest, worker: Worker, is_warm: bool
    ) -> None:
        self._script, self._files, self._config = script, worker.files, plain(request.config)
        self._kept, self._swept = KeptFiles(request.trial_id, request.run_name), list(request.params)
        with ExitStack() as stack:
            self._earlier = self._enter_workspace(project.on_node(worker.files), request.trial_id, stack)
            self.is_continued, place = self._earlier.may_continue, self._workspace.place
            words = script.prepare(
                request.config, request.trial_id, place.folder, place.scratch, self.is_continued
            )
            self.command = self._workspace.command(words)
            self._workspace.edited_script = script.constants.file if script.constants else None
            reports = Reports(script.objective, self._earlier.reports)
            self.readings = stack.enter_context(
                closing(Readings(script, place.folder, place.scratch, reports))
            )
            self._reports_before, environment = (
                reports.saved(),
                environment_for(worker, place, script.is_offline),
            )
            self.readings.log.write(self._earlier.log)
            self.process = Process(
                self.command, place, environment, script.grace_seconds, self._add_output, is_warm
            )
            stack.callback(self.process.close)
            self.close = stack.pop_all().close
        self.started = self.heard_at = self._next_look = time.monotonic()
        self._seen = self._stored = self._checkpoints(self._workspace.changes()) if self.is_continued else {}

    def _enter_workspace(self, project: Project, trial_id: str, stack: ExitStack) -> Listing:
        """Gives what the trial continues from, which is an empty listing if it begins anew."""
        can_resume = self._script.resume_with is not None
        earlier = (can_resume and self._files.with_store(self._kept.listing)) or Listing()
        self._workspace = stack.enter_context(closing(Workspace(project, trial_id)))
        if earlier.may_continue and earlier.config == self._config:
            paths = {entry: self._workspace.path_of(entry) for entry in earlier.entries}
            if self._files.with_store(
                partial(self._kept.restore, earlier, paths, self._workspace.place.scratch)
            ):
                self._workspace.continue_from(earlier)
                return earlier
            stack.close()
            self._workspace = stack.enter_context(closing(Workspace(project, trial_id)))
        return Listing(has_failed_to_continue=earlier.has_failed_to_continue)

    def _add_output(self, stream: int, chunk: bytes) -> None:
        self.heard_at = time.monotonic()
        self.readings.add_output(stream, chunk)

    def read(self, timeout_seconds: float) -> None:
        if self.process.exit:
            return
        self.process.read(timeout_seconds)
        if self.readings.read():
            self.heard_at = time.monotonic()
        if ended := self.process.exit:
            self.readings.finish(is_whole=not ended.code)
            self._workspace.finish()
        elif self._script.resume_with is not None and time.monotonic() > self._next_look:
            self._store_settled_files()

    @staticmethod
    def _checkpoints(changes: Changes) -> Changes:
        return {entry: stamp for entry, stamp in changes.items() if not is_log(entry)}

    def _store_settled_files(self) -> None:
        """The host stores them in the background, so that a lost node or a killed driver costs little."""
        started, changes = time.monotonic(), self._workspace.changes()
        seen, self._seen = self._seen, self._checkpoints(changes)
        pause_seconds = max(_LOOK_SECONDS, _LOOKS_PER_BUSY_SECOND * (time.monotonic() - started))
        if seen == self._seen != self._stored:
            save = partial(self._kept.save, self._listing(changes, True), self._workspace.place.scratch, True)
            if self._files.with_store(save, waits=False):
                self._stored, pause_seconds = seen, max(pause_seconds, _STORE_SECONDS)
        self._next_look = time.monotonic() + pause_seconds

    def _listing(self, changes: Changes, may_continue: bool) -> Listing:
        entries, files = self._workspace.kept(changes)
        listing = Listing(self._config, entries, files, started_ns=self._workspace.started_ns)
        listing.has_failed_to_continue = self._earlier.has_failed_to_continue
        is_wanted = may_continue and self._script.resume_with is not None
        # A script that runs in the user's own folder may have saved where no listing looks.
        has_saved = not (all(map(is_log, files)) and self._workspace.is_mirrored)
        if is_wanted and has_saved and not listing.has_failed_to_continue:
            listing.may_continue = True
            listing.reports, listing.log = self.readings.reports.saved(), self.readings.log.text()
        return listing

    def setback(self, failure: Failure | None) -> Failure | None:
        """Why a run that has ended says nothing of its trial, which must run again."""
        if paths := self._workspace.written_links():
            return Failure(f"{paths[0]} has changed while trials shared it. Each now gets its own")
        if failure and self.is_continued and self.readings.reports.saved() == self._reports_before:
            self._earlier.has_failed_to_continue = True
            return Failure(f"it could not go on from its files, so it begins anew: {failure.message}")
        return None

    def keep(self, may_continue: bool) -> File:
        """Store the files of a run that has ended. Gives its log, which stands for them in the state."""
        listing = self._listing(self._workspace.changes(), may_continue)
        if self.readings.reports.has_objective:
            self._workspace.share_downloads(flatten(self._config), self._swept)
        deadline = time.monotonic() + OUTAGE_SECONDS
        while True:
            try:
                self._files.with_store(
                    partial(self._kept.save, listing, self._workspace.place.scratch, False)
                )
                break
            except StorageError:
                if time.monotonic() > deadline:
                    raise
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            archive.writestr(LOG_FILE, self.readings.log.text())
        return File(content.getvalue(), suffix=ARCHIVE)
