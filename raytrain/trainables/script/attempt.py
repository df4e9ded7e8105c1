"""One run of a script: its folders, its process, and what it reports."""

import time
from contextlib import ExitStack, closing

from raytrain.config.typed import plain
from raytrain.errors import Failure, InputError
from raytrain.formatting import duration
from raytrain.messages import StartRequest
from raytrain.storage.files import File
from raytrain.trainables.protocol import Worker
from raytrain.trainables.script.environment import environment_for
from raytrain.trainables.script.keeper import Keeper
from raytrain.trainables.script.process import Process
from raytrain.trainables.script.project import Project
from raytrain.trainables.script.readings import Readings
from raytrain.trainables.script.reports import Reports
from raytrain.trainables.script.script import Script
from raytrain.trainables.script.workspace import Workspace


class Attempt:
    def __init__(
        self, script: Script, project: Project, request: StartRequest, worker: Worker, is_warm: bool
    ) -> None:
        self._timeout_seconds = worker.timeout_seconds
        # This is why raytrain has stopped the script, whose exit status then says nothing.
        self.fault: Failure | None = None
        with ExitStack() as stack:
            project = project.on_node(worker.files)
            workspace = Workspace(project, request.trial_id, request.run_name, plain(request.config))
            self._workspace, place = stack.enter_context(closing(workspace)), workspace.place
            self._keeper = Keeper(workspace, worker.files, script.resume_with is not None)
            earlier = self._keeper.earlier
            # The runs of an average may train at once, and a script may name a shared path after this.
            name = "-".join(filter(None, [request.trial_id, request.run_name]))
            words = script.prepare(request.config, name, place.folder, place.scratch, earlier.may_continue)
            self._command = workspace.command(words)
            workspace.edited_script = script.constants.file if script.constants else None
            reports = Reports(script.objective, earlier.reports)
            self.readings = Readings(script, place.folder, place.scratch, reports)
            stack.callback(self.readings.close)
            self.readings.log.write(earlier.log)
            self._reports_before = reports.saved()
            environment = environment_for(worker, place, script.is_offline, request.proxy)
            self.process = Process(
                self._command, place, environment, script.grace_seconds, self._add_output, is_warm
            )
            stack.callback(self.process.close)
            self.close = stack.pop_all().close
        self.started = self._heard_at = time.monotonic()

    def _add_output(self, stream: int, chunk: bytes) -> None:
        self._heard_at = time.monotonic()
        self.readings.add_output(stream, chunk)

    def read(self, timeout_seconds: float) -> None:
        if self.process.exit:
            return
        self.process.read(timeout_seconds)
        try:
            if not self.fault:
                self._read_reports()
        except InputError as error:
            self._stop_for(Failure.of(error))
        if self.process.exit:
            self._workspace.finish()
        elif time.monotonic() - self._heard_at > self._timeout_seconds:
            reason = f"it was silent for over {duration(self._timeout_seconds)} (--trial-timeout)"
            self._stop_for(Failure(reason, signature="timeout"))
        else:
            self._keeper.store_if_settled(self.readings, self.process.pid())

    def _read_reports(self) -> None:
        if self.readings.read():
            self._heard_at = time.monotonic()
        if ended := self.process.exit:
            self.readings.finish(is_whole=not ended.code)
        self.readings.check_keys()

    def is_saving(self) -> bool:
        return not self.process.exit and self._keeper.is_saving(self.process.pid())

    def _stop_for(self, fault: Failure) -> None:
        """The script is stopped as for a pause, so it can save, and its files are kept."""
        if not self.fault:
            self.fault = fault
            self.process.ask_to_stop()

    def failure(self) -> Failure | None:
        """Of a run that has ended."""
        assert self.process.exit
        return self.fault or self.readings.failure(self.process.exit, self._command[0])

    def setback(self, failure: Failure | None) -> Failure | None:
        """Why a run that has ended says nothing of its trial, which must run again."""
        if paths := self._workspace.written_links():
            return Failure(f"{paths[0]} has changed while trials shared it. Each now gets its own")
        earlier, has_news = self._keeper.earlier, self.readings.reports.saved() != self._reports_before
        if failure and earlier.may_continue and not (has_news or self.fault):
            earlier.has_failed_to_continue = True
            return Failure(f"it could not go on from its files, so it begins anew: {failure.message}")
        return None

    def keep(self, may_continue: bool) -> File:
        """Store the files of a run that has ended. Gives its log, which stands for them in the state."""
        if self.readings.reports.has_objective and not self.fault:
            self._workspace.learn()
        return self._keeper.store_all(self.readings, may_continue and not self.fault)
