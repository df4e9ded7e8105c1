"""Runs a script's processes as a sweep's trials would, but without a sweep."""

import os
import shutil
import sys
import textwrap
from contextlib import closing, contextmanager
from dataclasses import dataclass, field

from raytrain.output import logger, messages_into
from raytrain.trainables.protocol import Worker
from raytrain.trainables.script.environment import TRIAL_DIR, WANDB_CONFIG_FILE, Place, environment_for
from raytrain.trainables.script.process import Process

# Other interpreters to try, separated as on PATH.
PYTHONS = ["PYTHON", *filter(None, os.environ.get("RAYTRAIN_TEST_PYTHONS", "").split(os.pathsep))]


@dataclass
class Run:
    place: Place
    process: Process | None = None
    streams: list[bytes] = field(default_factory=lambda: [b"", b""])

    def add(self, stream, chunk):
        self.streams[stream] += chunk

    def _text(self, stream):
        """With the same words for the folders of every run."""
        text = self.streams[stream].decode().replace(str(self.place.folder), "FOLDER")
        return text.replace(str(self.place.scratch), "SCRATCH")

    out = property(lambda self: self._text(0))
    err = property(lambda self: self._text(1))
    code = property(lambda self: self.process.exit.code)

    def until(self, condition=lambda run: False):
        while not (self.process.exit or condition(self)):
            self.process.read(0.05)
        return self


class Node:
    """Has a project, and packages that count as installed. Each of those notes who imports it."""

    def __init__(self, folder, monkeypatch):
        self.project, self.base, self.packages = (folder / n for n in ("project", "base", "site-packages"))
        self._importers, self._count, self.notes = folder / "importers", 0, []
        for each in (self.project, self.base, self.packages):
            each.mkdir()
        monkeypatch.setenv("PYTHONPATH", str(self.packages))

    def write(self, name, source):
        (self.project / name).parent.mkdir(parents=True, exist_ok=True)
        (self.project / name).write_text(textwrap.dedent(source))

    def install(self, name, source=""):
        noting = f"with open({str(self._importers)!r}, 'a') as _file: _file.write('{name} ')\n"
        (self.packages / f"{name}.py").write_text(noting + textwrap.dedent(source))

    def imports_of(self, name):
        return self._importers.read_text().split().count(name)

    @contextmanager
    def started(self, *command, is_warm=True, gpus=None, grace_seconds=20):
        self._count += 1
        scratch, folder = self.base / f"t{self._count}", self.base / f"mirror{self._count}"
        (scratch / TRIAL_DIR).mkdir(parents=True)
        (scratch / WANDB_CONFIG_FILE).write_text("lr: {value: 0.5}")
        shutil.copytree(self.project, folder, symlinks=True)
        run = Run(place := Place(scratch.name, self.project, folder, self.base, scratch, "the-sweep"))
        words = [sys.executable if word == "PYTHON" else str(word) for word in command]
        level = logger.level
        logger.setLevel("INFO")
        with messages_into(self.notes, self.notes):
            environment = environment_for(Worker(gpu_ids=gpus), place)
            run.process = Process(words, place, environment, grace_seconds, run.add, is_warm)
            with closing(run.process):
                yield run
        logger.setLevel(level)

    def run(self, *command, **options):
        with self.started(*command, **options) as run:
            return run.until()

    def close(self):
        shutil.rmtree(self.base, ignore_errors=True)
