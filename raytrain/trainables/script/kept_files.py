"""`trials/ID/files/`: what a script has written, and the listing by which a later run gets it back.

The functions that take a store run in the host, which has the way to the sweep's folder.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from stat import S_IMODE
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple

from raytrain.storage.files import FileStore
from raytrain.storage.layout import FILES, LISTINGS, TRIALS
from raytrain.trainables.script.mirror import Stamp, remove, stamp_of

_TRANSFERS = 8
_LOG_NAME = re.compile(r"\.(log|out|csv|tsv|jsonl|wandb)$|logs?\.txt$|tfevents|(^|/)wandb/")


def is_log(name: str) -> bool:
    """A log grows all the time, so it is whole at any moment, and is nothing to continue from."""
    return bool(_LOG_NAME.search(name))


class Entry(NamedTuple):
    kind: Literal["file", "folder", "link", "removed"]
    # A file's name among the kept ones, or a link's target.
    target: str = ""


class KeptFile(NamedTuple):
    # The path is on the node that has written it.
    path: str
    mode: int
    size: int
    modified_ns: int

    @staticmethod
    def of(path: Path, stamp: Stamp) -> "KeptFile":
        return KeptFile(str(path), S_IMODE(stamp.mode), stamp.size, stamp.modified_ns)

    def has_changed(self) -> bool:
        return self != KeptFile.of(Path(self.path), stamp_of(self.path))


@dataclass
class Listing:
    config: Any = None
    entries: dict[str, Entry] = field(default_factory=dict)
    files: dict[str, KeptFile] = field(default_factory=dict)
    # The script has reported and printed this much since the trial began, at this Unix time.
    reports: Any = None
    log: str = ""
    started_ns: int = 0
    may_continue: bool = False
    # Once a trial could not go on from its files, it always begins anew.
    has_failed_to_continue: bool = False


@dataclass(frozen=True)
class KeptFiles:
    """Of one trial, or of one of the runs that it averages."""

    trial_id: str
    run_name: str = ""

    def _name(self, file: str) -> str:
        return "/".join(filter(None, [TRIALS, self.trial_id, FILES, self.run_name, file]))

    @property
    def _listing(self) -> str:
        return f"{TRIALS}/{self.trial_id}/{LISTINGS}/{self.run_name or 'files'}.json"

    def listing(self, store: FileStore) -> Listing:
        with suppress(FileNotFoundError):
            found = Listing(**json.loads(b"".join(store.pieces(self._listing))))
            found.entries = {path: Entry(*entry) for path, entry in found.entries.items()}
            found.files = {name: KeptFile(*file) for name, file in found.files.items()}
            return found
        return Listing()

    def restore(self, listing: Listing, paths: dict[str, Path], scratch: Path, store: FileStore) -> bool:
        """`paths` says where each entry goes. False if a file is missing, or its place is now the user's."""

        def fetch(entry: str) -> None:
            name, path = listing.entries[entry].target, paths[entry]
            with path.open("wb") as file:
                file.writelines(store.pieces(self._name(name)))
            path.chmod(listing.files[name].mode)
            os.utime(path, ns=(listing.files[name].modified_ns,) * 2)

        for entry, (kind, target) in sorted(listing.entries.items()):
            if not _lies_in(scratch, paths[entry]):
                if kind == "removed":
                    continue
                return False
            if kind != "folder" or paths[entry].is_symlink() or not paths[entry].is_dir():
                remove(paths[entry])
            if kind != "removed":
                (paths[entry] if kind == "folder" else paths[entry].parent).mkdir(parents=True, exist_ok=True)
            if kind == "link":
                paths[entry].symlink_to(target)
        with suppress(FileNotFoundError), ThreadPoolExecutor(_TRANSFERS) as threads:
            list(
                threads.map(fetch, [entry for entry, (kind, _) in listing.entries.items() if kind == "file"])
            )
            return True
        return False

    def save(self, listing: Listing, scratch: Path, is_running: bool, store: FileStore) -> None:
        """The files come first, then the listing, and only then do the files go that it no longer names."""
        before = self.listing(store).files
        due = {n: file for n, file in listing.files.items() if n not in before or file[1:] != before[n][1:]}
        paths = {name: Path(file.path) for name, file in due.items()}
        with TemporaryDirectory(dir=scratch) as copies, ThreadPoolExecutor(_TRANSFERS) as threads:
            # The store may keep a hard link, so it gets a copy of whatever can still be written to.
            for number, (name, path) in enumerate(paths.items()):
                if is_running or scratch not in path.parents:
                    paths[name] = Path(shutil.copy2(path, Path(copies, str(number))))
            if is_running and any(file.has_changed() for name, file in due.items() if not is_log(name)):
                return
            stale, folders = before.keys() - listing.files.keys(), _folders_of(due)
            # A file may have taken the name of a folder, or a folder that of a file.
            in_the_way = {name for name in stale if name in folders or _folders_of([name]) & due.keys()}
            list(threads.map(store.remove, map(self._name, in_the_way)))
            list(threads.map(store.place, map(self._name, paths), paths.values()))
            (written := Path(copies, "listing")).write_text(json.dumps(vars(listing)))
            store.place(self._listing, written)
            list(threads.map(store.remove, map(self._name, stale - in_the_way)))


def _lies_in(scratch: Path, path: Path) -> bool:
    """A way through a link does not count, since it may lead to the user's own files."""
    return scratch in path.parents and not any(
        (scratch / folder).is_symlink() for folder in path.relative_to(scratch).parents
    )


def _folders_of(names: Iterable[str]) -> set[str]:
    return {str(folder) for name in names for folder in PurePosixPath(name).parents}
