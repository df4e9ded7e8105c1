"""A trial's own copy of the snapshot. When the trial ends, its changes are undone for the next one."""

import os
import pickle
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR, S_ISLNK
from typing import NamedTuple

from filelock import FileLock

from raytrain.trainables.script.snapshot import Selection, inside

# These names lie in a node's work folder, and the last two in a trial's scratch folder.
_SNAPSHOT, _WATCHED, _FREE, MIRROR, _UNTOUCHED = "snapshot", "watched", "free", "mirror", "untouched"
_MOST_WATCHED = 1000


class Stamp(NamedTuple):
    """It differs once a file was written. A folder's and a link's have no times."""

    mode: int
    size: int = 0
    modified_ns: int = 0
    changed_ns: int = 0
    target: str = ""


def stamps_in(folder: Path) -> dict[str, Stamp]:
    """Of all that it holds, by relative path. Links are not followed, and compiled modules are left out."""
    stamps, prefixes = {}, [""]
    while prefixes:
        prefix = prefixes.pop()
        # A script that is running may remove files meanwhile.
        with suppress(OSError), os.scandir(f"{folder}/{prefix}") as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if entry.name != "__pycache__":
                        stamps[prefix + entry.name] = stamp = stamp_of(entry.path)
                        prefixes += [f"{prefix}{entry.name}/"] * S_ISDIR(stamp.mode)
    return stamps


def stamp_of(path: str | Path) -> Stamp:
    found = os.lstat(path)
    if S_ISDIR(found.st_mode) or S_ISLNK(found.st_mode):
        return Stamp(found.st_mode, target=os.readlink(path) if S_ISLNK(found.st_mode) else "")  # noqa: PTH115
    return Stamp(found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


class Mirrors:
    """The snapshot in a node's work folder, and the mirrors that no trial is using. Processes share them."""

    def __init__(self, base: Path) -> None:
        self._base, self.snapshot, self._free = base, base / _SNAPSHOT, base / _FREE

    def take_snapshot(self, selection: Selection) -> None:
        self._free.mkdir()
        self._watch(selection.write(self.snapshot))

    def _watch(self, paths: list[Path], more: dict[Path, int] | None = None) -> None:
        watched = (more or {}) | {path: _modified_ns(path) for path in paths[:_MOST_WATCHED]}
        (partial := self._base / f"{_WATCHED}.new").write_bytes(pickle.dumps(watched))
        partial.replace(self._base / _WATCHED)

    def _watched(self) -> dict[Path, int]:
        return pickle.loads((self._base / _WATCHED).read_bytes())

    def acquire(self, scratch: Path) -> "Mirror":
        """A rename takes a free mirror, so no two trials get the same, and a trial's path never changes."""
        watched = self._watched()
        for free in self._free.iterdir():
            with suppress(FileNotFoundError):
                free.rename(scratch)
                if (mirror := Mirror(self, scratch)).watched.keys() == watched.keys():
                    return mirror
                remove(scratch)
        shutil.copytree(self.snapshot, scratch / MIRROR, symlinks=True)
        (scratch / _UNTOUCHED).write_bytes(pickle.dumps((stamps_in(scratch / MIRROR), watched)))
        return Mirror(self, scratch)

    def release(self, scratch: Path) -> None:
        scratch.rename(self._free / uuid.uuid4().hex)

    def unshare(self, path: Path, since_ns: int) -> None:
        """A linked path that has changed is an output, so each later trial gets its own."""
        with FileLock(self._base / f"{_SNAPSHOT}.lock"):
            if path not in (watched := self._watched()):
                return
            del watched[path]
            own, older = inside(self.snapshot, path), []
            own.unlink()
            if path.is_dir():
                own.mkdir()
                older = [inner for inner in path.iterdir() if _modified_ns(inner) <= since_ns]
                for inner in older:
                    (own / inner.name).symlink_to(inner)
            elif path.exists():
                shutil.copy2(path, own)
            self._watch(older, watched)


class Mirror:
    def __init__(self, mirrors: Mirrors, scratch: Path) -> None:
        self._mirrors, self._scratch, self.root = mirrors, scratch, scratch / MIRROR
        self._untouched: dict[str, Stamp]
        self.watched: dict[Path, int]
        self._untouched, self.watched = pickle.loads((scratch / _UNTOUCHED).read_bytes())

    def changes(self) -> dict[str, Stamp | None]:
        """What is new or changed, by relative path. None stands for what was removed."""
        now = stamps_in(self.root)
        changed = {name: stamp for name, stamp in now.items() if self._untouched.get(name) != stamp}
        return dict.fromkeys(self._untouched.keys() - now.keys()) | changed

    def written_links(self) -> list[Path]:
        """The large paths of the user's own that have changed. No later mirror shares them."""
        paths = [path for path, modified_ns in self.watched.items() if _modified_ns(path) != modified_ns]
        for path in paths:
            self._mirrors.unshare(path, self.watched[path])
        return paths

    def release(self) -> None:
        """Undo the changes, empty the rest of the scratch folder, and offer the mirror to the next trial."""
        changes = self.changes()
        for name in sorted(name for name in changes if str(Path(name).parent) not in changes):
            remove(own := self.root / name)
            if name.endswith(".py"):
                # Python tells a module's versions apart only by their sizes and by whole seconds.
                remove(own.with_name("__pycache__"))
            if name not in self._untouched:
                continue
            if S_ISDIR(self._untouched[name].mode):
                shutil.copytree(self._mirrors.snapshot / name, own, symlinks=True)
                self._untouched |= {f"{name}/{inner}": stamp for inner, stamp in stamps_in(own).items()}
            else:
                shutil.copy2(self._mirrors.snapshot / name, own, follow_symlinks=False)
            self._untouched[name] = stamp_of(own)
        for other in self._scratch.iterdir():
            if other.name != MIRROR:
                remove(other)
        (self._scratch / _UNTOUCHED).write_bytes(pickle.dumps((self._untouched, self.watched)))
        self._mirrors.release(self._scratch)


def _modified_ns(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_mtime_ns
    return 0
