"""The command's folder, as the trials of one sweep get it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain.storage.folder import Folder
from raytrain.trainables.protocol import Workload
from raytrain.trainables.script.runner import ScriptWorkload
from raytrain.trainables.script.script import Script


class Staging:
    def __init__(self, folder: Path, shared: list[str], words: list[str] | None) -> None:
        """`words` are those of the command, and None for a function."""
        self._folder, self._shared, self._words = folder, shared, words

    @contextmanager
    def taken(self, out: Folder | None) -> Iterator[None]:
        """Trials can run meanwhile. A dry run has no output folder."""
        yield

    def workload(self, script: Script) -> Workload:
        return ScriptWorkload(script)
