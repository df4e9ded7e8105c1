"""Writes a trial's model folder, such as `best/`. The weights are streamed, since they may be large."""

import hashlib
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from raytrain.config.trees import Tree
from raytrain.errors import RunError
from raytrain.reporting.joining import joined
from raytrain.reporting.summary import summary_of
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial
from raytrain.storage.files import ARCHIVE, Damaged, checked
from raytrain.storage.folder import PIECE_BYTES, Content, Folder
from raytrain.storage.layout import (
    CODE,
    CONFIG_FILE,
    FILES,
    LOG_FILE,
    PARETO,
    SUMMARY_FILE,
    TRIALS,
    WEIGHTS_FILE,
    ModelFiles,
    as_json,
)

# An `Export` makes a model folder's files from a trial's config and its summary.
Export = Callable[[Tree, dict[str, Any]], ModelFiles]


class Exporter:
    def __init__(self, folder: Folder, export: Export, name: str) -> None:
        self._folder, self._export, self._name = folder, export, name
        # The last export's weights and summary are kept, so that an unchanged winner is not written again.
        self._exported: Any = "unknown"
        self._weights: str | None = None
        self._digest = ""

    def update(self, state: SweepState, winner: Trial | None) -> None:
        summary = summary_of(state, winner) if winner else {}
        wanted = winner and (winner.weights, summary)
        if wanted == self._exported:
            return
        if winner and winner.weights:
            model = self._export(state.config_of(winner.best_segment), summary)
            if winner.weights.endswith(ARCHIVE):
                self._unpack(winner.id, winner.weights, model)
            elif not (self._exported == "unknown" and self._is_exported(model)):
                self._write(state, winner.weights, model)
        # A script's folder is kept while its trial runs again, since the earlier files are better than none.
        elif not self._folder.has(f"{self._name}/{LOG_FILE}"):
            own_files = {f"{self._name}/{name}" for name in (SUMMARY_FILE, CONFIG_FILE, WEIGHTS_FILE, CODE)}
            for name in own_files if set(self._folder.names(self._name)) - own_files else [self._name]:
                self._folder.delete(name)
        self._exported, self._weights = wanted, winner.weights if winner else None

    def _write(self, state: SweepState, weights: str, model: ModelFiles) -> None:
        files: dict[str, Content] = dict(model.files)
        if weights != self._weights:
            self._weights = None
            sources = [checked(f.name, self._folder.pieces(f.name)) for f in state.file(weights).with_needs()]
            files[WEIGHTS_FILE] = self._hashed(joined(sources) if len(sources) > 1 else sources[0])
        # The summary is written last, so that a folder that has one is complete.
        files[SUMMARY_FILE] = self._summary(model)
        self._exported = "partly"
        try:
            self._folder.write_folder(self._name, files)
        except Damaged as error:
            raise RunError(f"the winner's weights are missing or damaged: {error}") from None

    def _unpack(self, trial_id: str, archive_name: str, model: ModelFiles) -> None:
        """Write a script's log and its files, unless the folder has them already."""
        summary, stored = model.summary | {"internal": {"archive": archive_name}}, None
        with suppress(FileNotFoundError, ValueError, KeyError):
            stored = json.loads(self._folder.read(f"{self._name}/{SUMMARY_FILE}"))["internal"]["archive"]
        described = model.files | {SUMMARY_FILE: as_json(summary)}
        if stored == archive_name:
            return self._folder.write_folder(self._name, described)
        try:
            with self._folder.open(archive_name) as file, zipfile.ZipFile(file) as archive:
                files: dict[str, Content] = {name: _member(archive, name) for name in archive.namelist()}
                trial = f"{TRIALS}/{trial_id}/"
                for name in self._folder.names(trial + FILES, recursive=True):
                    files[name.removeprefix(trial)] = self._folder.content(name)
                if not any(name.startswith(f"{FILES}/") for name in files):
                    self._folder.delete(f"{self._name}/{FILES}")
                return self._folder.write_folder(self._name, files | described)
        except zipfile.BadZipFile as error:
            raise RunError(f"the winner's files are damaged: {archive_name}: {error}") from None

    def _hashed(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        digest = hashlib.sha256()
        for piece in pieces:
            digest.update(piece)
            yield piece
        self._digest = digest.hexdigest()

    def _summary(self, model: ModelFiles) -> Iterator[bytes]:
        """This is a generator, since the digest is known only once the weights are written."""
        summary = model.summary | {"internal": model.summary["internal"] | {"weights_sha256": self._digest}}
        yield as_json(summary)

    def _is_exported(self, model: ModelFiles) -> bool:
        """A model that an earlier command exported is kept, since the user may have edited its config."""
        with suppress(FileNotFoundError):
            for _ in self._hashed(self._folder.pieces(f"{self._name}/{WEIGHTS_FILE}")):
                continue
            is_same = self._folder.read(f"{self._name}/{SUMMARY_FILE}") == next(self._summary(model))
            return is_same and all(self._folder.has(f"{self._name}/{name}") for name in model.files)
        return False


def export_front(folder: Folder, export: Export, state: SweepState) -> None:
    names = {f"{PARETO}/{trial.id}": trial for trial in state.pareto_front()}
    for name in set(folder.names(PARETO)) - names.keys():
        if re.fullmatch(rf"{PARETO}/t\d+", name):
            folder.delete(name)
    for name, trial in names.items():
        Exporter(folder, export, name).update(state, trial)


def _member(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    with archive.open(name) as file:
        yield from iter(lambda: file.read(PIECE_BYTES), b"")
