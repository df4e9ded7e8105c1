"""One copy of a script's project, which no later edit reaches. It copies what is cheap, and links the rest.

A snapshot repeats the project's whole path, with links to all that lies beside it, so `../data` is found.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from raytrain.config.paths import is_environment_or_sweep

# Each trial looks at every entry once, and each slot holds a copy of the bytes.
MOST_ENTRIES, MOST_BYTES = 4000, 2**30
# A folder that does not fit is mostly data, so it gets only this part of the room that is left.
_SHARE_OF_LARGE = 10
_SOURCES, _SOURCE_BYTES = (".py", ".sh", ".yaml", ".yml", ".toml", ".json"), 2**17
_ABOVE = re.compile(r"(?:\.\./)+[\w.-]*\w")
_CLIMBS = re.compile(r"""parent\.parent|parents\[|dirname\([\w.]*dirname\(|pardir|["']\.\./?["']""")
_QUOTED_NAME = re.compile(r"""["']/?([\w.-]*\w)["'/]""")
# Hugging Face's scripts go on from the first kind by themselves.
# With `resume_with`, a script may go on from any of the second.
TRAINERS_CHECKPOINT = re.compile(r"checkpoint-\d+")
ANY_CHECKPOINT = re.compile(
    r"checkpoint-\d+|.*\.ckpt|.*(checkpoint|ckpt|last|latest).*\.(pt|pth|tar|pkl|npz|keras)"
)


def inside(root: Path, path: Path) -> Path:
    """Where an absolute path lies in a snapshot or a mirror."""
    return root / path.relative_to(path.anchor)


@dataclass
class Selection:
    """What a snapshot holds, by the paths of the originals."""

    project: Path
    shared: Collection[Path]
    # A sweep's own folders are left out, since a script may write to a path of the same name.
    left_out: Collection[Path]
    # These files are copied wherever they lie, since Python follows a link to its script.
    programs: Collection[Path]
    # The user's earlier checkpoints are left out unless the command names them, so no trial goes on from one.
    checkpoint_name: re.Pattern
    words: list[str]
    checkpoints: list[Path] = field(default_factory=list)
    folders: set[Path] = field(default_factory=set)
    sizes: dict[Path, int] = field(default_factory=dict)
    links: set[Path] = field(default_factory=set)
    # A link within the project, such as `latest`, maps to its target, and stays within each mirror.
    inner_links: dict[Path, str] = field(default_factory=dict)
    # These are linked only for their size, so a trial might write to them.
    too_large: list[Path] = field(default_factory=list)

    def add_project(self) -> None:
        """The folder, those of its programs, and what its code names above it."""
        self._add_folder(self.project, MOST_ENTRIES)
        for program in self.programs:
            self._add_entries([program.parent], self._room())
        self._add_entries(sorted(set(self._named_above(self.project))), self._room())
        for path in {above for each in [*self.folders, *self.sizes] for above in each.parents} - self.folders:
            self.folders.add(path)
            self.links.update(_entries(path, 10 * MOST_ENTRIES))

    def _room(self) -> int:
        return MOST_ENTRIES - len(self.folders) - len(self.sizes)

    def _add_folder(self, folder: Path, room: int) -> int:
        self.folders.add(folder)
        return self._add_entries(_entries(folder), room)

    def _add_entries(self, paths: list[Path], room: int) -> int:
        """Gives the number of entries that it took. The smallest folders come first."""
        used, subfolders = 0, []
        for path in sorted(paths, key=lambda path: path.suffix not in _SOURCES):
            if path in self.folders or path in self.left_out or path.name == "__pycache__":
                continue
            if self._is_earlier_checkpoint(path):
                self.checkpoints.append(path)
                continue
            used += 1
            if target := self._inner_target(path):
                self.inner_links[path] = os.path.relpath(target, path.parent)
            elif self._stays_linked(path):
                self.links.add(path)
            elif path.is_dir():
                subfolders.append(path)
            elif used <= room or path in self.programs:
                self.sizes[path] = path.stat().st_size
            else:
                self.too_large.append(path)
        # Counting stops early, so that a thousand large folders cost no more than twenty.
        limit = min(room, 20 * room // max(len(subfolders), 1))
        for count, path in sorted((self._count(path, limit), path) for path in subfolders):
            left = room - used if count <= min(limit, room - used) else (room - used) // _SHARE_OF_LARGE
            if len(_entries(path, max(left, 0) + 1)) <= left or self._is_on_the_way(path):
                used += self._add_folder(path, left)
            else:
                self.too_large.append(path)
        return used

    def _is_earlier_checkpoint(self, path: Path) -> bool:
        if not self.checkpoint_name.fullmatch(path.name) or path in self.shared or self._is_on_the_way(path):
            return False
        return not any(path.name in word for word in self.words)

    def _inner_target(self, path: Path) -> Path | None:
        if not path.is_symlink() or path in [*self.programs, *self.shared] or self._is_on_the_way(path):
            return None
        target, project = Path(os.path.realpath(path)), self.project.resolve()
        return self.project / target.relative_to(project) if target.is_relative_to(project) else None

    def _is_on_the_way(self, folder: Path) -> bool:
        return any(folder in path.parents for path in [*self.programs, *self.shared, *self.left_out])

    def _stays_linked(self, path: Path) -> bool:
        if path in self.shared or not os.access(path, os.R_OK) or not (path.is_dir() or path.is_file()):
            return True
        # A home's hidden entries are keys and caches, and no part of a project.
        is_private = path.name == ".git" or (path.name.startswith(".") and path.parent == Path.home())
        is_loop = path.is_symlink() and path.resolve() in {above.resolve() for above in path.parents}
        return is_private or is_loop or is_environment_or_sweep(path)

    def _count(self, folder: Path, limit: int) -> int:
        """Of the entries in it at any depth, or a number over the limit."""
        count, folders = 0, [folder]
        while folders and count <= limit:
            with suppress(OSError), os.scandir(folders.pop()) as found:
                entries = list(islice(found, max(limit, 0) + 1))
                inner = (Path(entry.path) for entry in entries if entry.is_dir())
                count += len(entries)
                folders += [path for path in inner if count <= limit and not self._stays_linked(path)]
        return count

    def _named_above(self, folder: Path) -> Iterator[Path]:
        sources = (p for p, size in self.sizes.items() if p.suffix in _SOURCES and size < _SOURCE_BYTES)
        for text in [" ".join(self.words), *(path.read_text(errors="replace") for path in sources)]:
            names = _ABOVE.findall(text)
            names += [f"../{name}" for name in _QUOTED_NAME.findall(text)] if _CLIMBS.search(text) else []
            for path in (Path(os.path.normpath(folder / name)) for name in set(names)):
                # What lies at the top of the machine belongs to no project.
                if len(path.parts) > 2 and path not in folder.parents and os.path.lexists(path):
                    yield path

    def write(self, root: Path) -> list[Path]:
        """Gives the paths that are linked only for their size."""
        for folder in self.folders:
            inside(root, folder).mkdir(parents=True, exist_ok=True)
        bytes_left = min(MOST_BYTES, shutil.disk_usage(root).free // 20)
        for path in sorted(self.sizes, key=self.sizes.__getitem__):
            bytes_left -= self.sizes[path]
            if bytes_left < 0 and path not in self.programs:
                self.too_large.append(path)
                continue
            # An editor or another job may have just removed it.
            with suppress(FileNotFoundError):
                shutil.copy2(path, inside(root, path))
        for path in {*self.links, *self.inner_links, *self.too_large} - set(self.left_out):
            with suppress(FileExistsError):
                inside(root, path).symlink_to(self.inner_links.get(path, path))
        return [path for path in self.too_large if inside(root, path).is_symlink()]


def _entries(folder: Path, limit: int | None = None) -> list[Path]:
    with suppress(OSError), os.scandir(folder) as entries:
        return [folder / entry.name for entry in islice(entries, limit)]
    return []
