"""The command's folder, as the trials of one sweep get it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain.storage.folder import Folder
from raytrain.trainables.protocol import Workload
from raytrain.trainables.script.project import Project
from raytrain.trainables.script.runner import ScriptWorkload
from raytrain.trainables.script.script import Script


class Staging:
    def __init__(self, folder: Path, shared: list[str], words: list[str] | None) -> None:
        """`words` are those of the command, and None for a function."""
        self._project = Project.of(folder, shared, words)

    @contextmanager
    def taken(self, out: Folder | None) -> Iterator[None]:
        """Trials can run meanwhile. A dry run has no output folder."""
        with self._project.staged(out) as self._project:
            yield

    def workload(self, script: Script, is_warm: bool = True) -> Workload:
        return ScriptWorkload(script, self._project, is_warm)
