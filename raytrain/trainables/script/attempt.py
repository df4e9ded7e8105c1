"""One run of a script: its process, what it reports and prints, how it has gone wrong, and its files."""

import shutil
import tempfile
import time
import zipfile
from contextlib import ExitStack
from pathlib import Path

from raytrain.config.trees import Tree
from raytrain.errors import as_utf8
from raytrain.storage.files import ARCHIVE, File
from raytrain.storage.layout import FILES, LOG_FILE
from raytrain.trainables.protocol import Worker
from raytrain.trainables.script.environment import TRIAL_DIR, Place, environment_for
from raytrain.trainables.script.process import Process
from raytrain.trainables.script.readings import Readings
from raytrain.trainables.script.reports import Reports
from raytrain.trainables.script.script import Script


class Attempt:
    def __init__(
        self, script: Script, config: Tree, trial_id: str, worker: Worker, is_warm: bool = True
    ) -> None:
        folder = worker.files.project_folder(script.folder)
        self._scratch = scratch = Path(tempfile.mkdtemp(prefix="raytrain-trial-"))
        with ExitStack() as undo:
            undo.callback(shutil.rmtree, scratch)
            self.command = script.prepare(config, trial_id, folder, scratch, resumes=False)
            self.readings = Readings(script, folder, scratch, Reports(script.objective))
            place = Place(trial_id, origin=folder, folder=folder, base=scratch, scratch=scratch)
            self.process = Process(
                self.command,
                place,
                environment_for(worker, place),
                script.grace_seconds,
                self._add_output,
                is_warm,
            )
            undo.pop_all()
        self.started = self.heard_at = time.monotonic()

    def _add_output(self, stream: int, chunk: bytes) -> None:
        self.heard_at = time.monotonic()
        self.readings.add_output(stream, chunk)

    def read(self, timeout_seconds: float) -> None:
        if self.process.exit:
            return
        self.process.read(timeout_seconds)
        if self.readings.read():
            self.heard_at = time.monotonic()
        if self.process.exit:
            self.readings.finish()

    def archive(self) -> File:
        """The trial's folder and its log."""
        root, file = self._scratch / TRIAL_DIR, self._scratch / f"archive{ARCHIVE}"
        with zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
            for path in sorted(path for path in root.rglob("*") if path.is_file()):
                archive.write(path, as_utf8(f"{FILES}/{path.relative_to(root)}"))
            archive.writestr(LOG_FILE, self.readings.log.text())
        return File(suffix=ARCHIVE, path=file)

    def close(self) -> None:
        self.process.close()
        self.readings.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
