"""Bringing the user's code and files to a node that shares no disk with the driver, once per node."""

import hashlib
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import ray

from raytrain.cluster.mailbox import manifest_with
from raytrain.config.paths import Manifest, input_paths
from raytrain.config.reading import config_from
from raytrain.config.trees import Tree, flatten, nest
from raytrain.families.own_code import OwnCode, rehomed

_PIECE_BYTES = 32 * 2**20
# By family, the files that it reads beside the one that `data.path` names.
_READ_BESIDE = {"policy": ["normalization.npz"]}


class Depot:
    """A worker's view of the driver's files. What lies unchanged at the same path here is used in place."""

    def __init__(self, mailbox: Any, code: OwnCode) -> None:
        self._mailbox, self._code = mailbox, code
        self._home = Path(tempfile.gettempdir()) / f"raytrain-{os.getuid()}"
        self._code_root: Path | None = None
        self._local: dict[Path, Path] = {}

    def localised(self, config: Tree) -> Tree:
        """The config with paths that hold on this node."""
        values = flatten(config)
        if self._code.root:
            self._code_root = self._code_root or self._place_code(self._code.root)
            values["family"] = rehomed(values["family"], self._code_root)
        for key, path in input_paths(config_from(nest(values))).items():
            if path not in self._local:
                beside = _READ_BESIDE.get(values["family"], []) if key == "data.path" else []
                self._local[path] = self._place(path, beside)
            values[key] = str(self._local[path])
        return nest(values)

    def _place_code(self, root: Path) -> Path:
        with suppress(PermissionError):
            if self._code.lies_in(root):
                return root
        copy = self._shelf(self._code)
        with filelock.FileLock(f"{copy}.lock"):
            return copy if self._code.lies_in(copy) else self._code.written_to(copy)

    def _place(self, path: Path, beside: list[str]) -> Path:
        manifest: Manifest = ray.get(self._mailbox.manifest.remote(str(path), beside))
        with suppress(PermissionError):
            if not manifest or manifest == manifest_with(path, beside):
                return path
        copy = self._shelf((path, manifest))
        with filelock.FileLock(f"{copy}.lock"):
            if not copy.exists():
                print(f"raytrain: copying {path} to this node")
                partial = copy.with_suffix(".partial")
                shutil.rmtree(partial, ignore_errors=True)
                for name, (size, changed) in manifest.items():
                    self._fetch(path.parent / name, size, partial / name)
                    os.utime(partial / name, (changed, changed))
                partial.rename(copy)
        return copy / path.name

    def _shelf(self, contents: object) -> Path:
        self._home.mkdir(mode=0o700, exist_ok=True)
        if self._home.lstat().st_uid != os.getuid():
            raise OSError(f"{self._home} belongs to another user, whose code must not be run")
        return self._home / hashlib.sha256(repr(contents).encode(errors="replace")).hexdigest()[:16]

    def _fetch(self, source: Path, size: int, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("wb") as file:
            for offset in range(0, size, _PIECE_BYTES):
                file.write(ray.get(self._mailbox.read.remote(str(source), offset, _PIECE_BYTES)))
        if target.stat().st_size != size:
            raise OSError(f"{source} changed while it was being copied to a worker's node")
