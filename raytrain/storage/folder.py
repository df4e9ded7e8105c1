"""A folder on any pyarrow filesystem, whose files are written whole or not at all."""

import copy
import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyarrow import ArrowException, fs

from raytrain.config.uris import refuse_credentials
from raytrain.errors import InputError, as_utf8, one_line, require
from raytrain.storage.retry import StorageError, retried

# A large file comes in pieces, so that it need not fit into memory.
# A local folder links a path's file where it can, so that must not be written to again.
Content = bytes | Iterable[bytes] | Path
PIECE_BYTES = 16 * 2**20
PARTIAL_SUFFIX = ".partial"
# An upload to an object store keeps its pieces in memory until it is flushed.
_UNFLUSHED_BYTES = 64 * 2**20
# Google's client would retry each request for 15 minutes, deaf to Ctrl-C.
_GCS_LIMIT = "retry_limit_seconds"


@dataclass(frozen=True)
class Pieces:
    """The content of a file, which is read anew on each pass."""

    read_piece: Callable[[str, int], bytes]
    name: str

    def __iter__(self) -> Iterator[bytes]:
        start = 0
        while len(piece := self.read_piece(self.name, start)) == PIECE_BYTES:
            yield piece
            start += PIECE_BYTES
        yield piece


def _with_retry_limit(uri: str) -> str:
    if not uri.startswith(("gs://", "gcs://")) or _GCS_LIMIT in uri:
        return uri
    return f"{uri}{'&' if '?' in uri else '?'}{_GCS_LIMIT}=10"


class Folder:
    """A local folder or a URI. Names are relative to it, with slashes. Remote reads are retried."""

    def __init__(self, location: str | Path, waits_for_storage: bool = False) -> None:
        text = str(location)
        self.local: Path | None = None
        # Once a refusal is set, it is raised in place of any change.
        self.refusal: Exception | None = None
        if text.startswith("file://") or "://" not in text:
            path = unquote(text.removeprefix("file://")) if "://" in text else text
            self.local = Path(path).expanduser().resolve()
            shown = as_utf8(str(self.local))
            require(shown == str(self.local), f"cannot open {shown}: pyarrow needs a path that is UTF-8")
            self._files, self._root, self._uri = fs.LocalFileSystem(), str(self.local), str(self.local)
            return
        refuse_credentials(text)
        try:
            if waits_for_storage:
                retried(lambda: self._connect(text), f"cannot open {text}")
            else:
                self._connect(text)
        except StorageError:
            raise
        except (ArrowException, OSError, ValueError, ImportError) as error:
            raise InputError(f"cannot open {text}: {one_line(error)}") from None

    def _connect(self, uri: str) -> None:
        self._files, root = fs.FileSystem.from_uri(_with_retry_limit(uri))
        self._root, self._uri = root.rstrip("/"), uri
        self.is_file()

    @property
    def name(self) -> str:
        return self._root.rpartition("/")[2]

    @property
    def key(self) -> str:
        """A name for what a machine keeps on this folder's behalf."""
        return hashlib.sha256(os.fsencode(self._uri)).hexdigest()[:16]

    def __str__(self) -> str:
        return self._uri

    def __truediv__(self, name: str) -> "Folder":
        if self.local:
            return Folder(self.local / name)
        inner, (path, mark, query) = copy.copy(self), self._uri.partition("?")
        inner._root, inner._uri = f"{self._root}/{name}", f"{path.rstrip('/')}/{name}{mark}{query}"
        return inner

    def has(self, name: str) -> bool:
        return self._retried(self.has_once, name)

    def has_once(self, name: str) -> bool:
        return self._files.get_file_info(f"{self._root}/{name}").type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self._files.get_file_info(self._root).type == fs.FileType.File

    def names(self, inside: str = "", recursive: bool = False) -> list[str]:
        """What a subfolder holds, relative to this folder. A recursive listing has files only."""
        selector = fs.FileSelector(f"{self._root}/{inside}".rstrip("/"), True, recursive)
        listing = self._retried(self._files.get_file_info, selector)
        found = [info for info in listing if info.is_file or not recursive]
        return sorted(info.path.removeprefix(f"{self._root}/") for info in found)

    def listing(self) -> dict[str, tuple[int, int]]:
        """Each file's size and time of change in nanoseconds. If this is itself a file, its name is ""."""
        found = [self._retried(self._files.get_file_info, self._root)]
        if found[0].type == fs.FileType.Directory:
            found = self._retried(self._files.get_file_info, fs.FileSelector(self._root, recursive=True))
        files = {info.path.removeprefix(self._root).lstrip("/"): info for info in found if info.is_file}
        return {name: (info.size, info.mtime_ns or 0) for name, info in files.items()}

    def read(self, name: str) -> bytes:
        return self._retried(self.read_once, name)

    def read_once(self, name: str) -> bytes:
        with self._files.open_input_file(f"{self._root}/{name}") as file:
            return file.read()

    def open(self, name: str) -> Any:
        """A file in which a reader can seek."""
        return self._retried(self._files.open_input_file, f"{self._root}/{name}")

    def read_piece(self, name: str, start: int) -> bytes:
        return self._retried(lambda name: self.read_piece_once(name, start), name)

    def read_piece_once(self, name: str, start: int) -> bytes:
        with self._files.open_input_file(f"{self._root}/{name}".rstrip("/")) as file:
            return file.read_at(count, start) if (count := min(PIECE_BYTES, file.size() - start)) else b""

    def pieces(self, name: str) -> Pieces:
        return Pieces(self.read_piece, name)

    def content(self, name: str) -> Content:
        """For writing it elsewhere in this folder."""
        return self.local / name if self.local else self.pieces(name)

    def _retried(self, read: Callable[[Any], Any], what: Any) -> Any:
        return read(what) if self.local else retried(lambda: read(what), f"cannot read from {self}")

    def write(self, name: str, content: Content) -> None:
        if self.refusal:
            raise self.refusal
        if self.local:
            _replace_file(self.local / name, content)
            return
        # An object store shows an object only once its upload is complete. Other filesystems rename.
        is_object_store = self._files.type_name in ("s3", "gcs", "abfs")
        path = target = f"{self._root}/{name}"
        if not is_object_store:
            self._files.create_dir(path.rpartition("/")[0])
            path += f".{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
        unread: list[BaseException] = []
        is_whole = False
        try:
            with self._files.open_output_stream(path, None) as file:
                flushed = 0
                for piece in _noting_errors(in_pieces(content), unread):
                    if file.tell() - flushed >= _UNFLUSHED_BYTES:
                        file.flush()
                        flushed = file.tell()
                    file.write(piece)
                is_whole = True
        except BaseException as error:
            # pyarrow cannot call an upload off: unless the storage itself failed, it stores what it has got.
            if unread or not (isinstance(error, OSError) or is_whole):
                with suppress(OSError):
                    self._files.delete_file(path)
            raise
        if not is_object_store:
            self._files.move(path, target)

    def write_folder(self, name: str, files: Mapping[str, Content]) -> None:
        """Replace these entries of a subfolder together. Where it cannot be swapped, the last comes last."""
        replaced = {f"{name}/{inner.partition('/')[0]}" for inner in files}
        if self.local:
            staged, old = (self.local / f"{name}{kind}{PARTIAL_SUFFIX}" for kind in (".new", ".old"))
            try:
                for inner, content in files.items():
                    _replace_file(staged / inner, content)
                for other in set(self.names(name)) - replaced:
                    _link(self.local / other, staged / Path(other).name)
                if (self.local / name).exists():
                    (self.local / name).rename(old)
                staged.rename(self.local / name)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
                shutil.rmtree(old, ignore_errors=True)
            return
        self.delete(f"{name}/{list(files)[-1]}")
        for stale in set(self.names(name, recursive=True)) - {f"{name}/{inner}" for inner in files}:
            if "/".join(stale.split("/")[:2]) in replaced:
                self.delete(stale)
        for inner, content in files.items():
            self.write(f"{name}/{inner}", content)

    def delete(self, name: str) -> None:
        """Remove a file or a subfolder, if it is there."""
        if self.refusal:
            raise self.refusal
        path = f"{self._root}/{name}"
        kind = self._files.get_file_info(path).type
        if kind == fs.FileType.Directory:
            self._files.delete_dir(path)
        elif kind != fs.FileType.NotFound:
            # A worker may have just renamed it.
            with suppress(FileNotFoundError):
                self._files.delete_file(path)

    def remove(self, name: str) -> None:
        """Delete a file, and the subfolders that this leaves empty."""
        self.delete(name)
        with suppress(OSError):
            for inner in Path(name).parents[:-1] if self.local else ():
                Path(self._root, inner).rmdir()


def _link(source: Path, target: Path) -> None:
    """A second name for a file or for a folder's files, or a copy where the filesystem has no links."""
    if source.is_dir() and not source.is_symlink():
        target.mkdir()
        for child in source.iterdir():
            _link(child, target / child.name)
        return
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def in_pieces(content: Content) -> Iterable[bytes | memoryview]:
    if isinstance(content, bytes):
        return (memoryview(content)[at : at + PIECE_BYTES] for at in range(0, len(content), PIECE_BYTES))
    return _pieces_of(content) if isinstance(content, Path) else content


def _pieces_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(PIECE_BYTES), b"")


def _noting_errors(pieces: Iterable[Any], errors: list[BaseException]) -> Iterator[Any]:
    try:
        yield from pieces
    except Exception as error:
        errors.append(error)
        raise


def _replace_file(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Two processes may write one file at once: `report` and a sweep, or two workers.
    partial = path.with_name(f".{uuid.uuid4().hex[:12]}{PARTIAL_SUFFIX}")
    try:
        if isinstance(content, Path):
            _link(content, partial)
        else:
            with partial.open("wb") as file:
                file.writelines(in_pieces(content))
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
