"""A folder on any pyarrow filesystem, whose files are written whole or not at all."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from pyarrow import ArrowException, fs

from raytrain.errors import InputError

PARTIAL_SUFFIX = ".partial"


class Folder:
    def __init__(self, location: str | Path) -> None:
        text = str(location).removeprefix("file://")
        self.local: Path | None = None
        if "://" in text:
            try:
                self._files, self._root = fs.FileSystem.from_uri(text)
            except (ArrowException, OSError, ValueError, ImportError) as error:
                raise InputError(
                    f"cannot open {_public(text)}: {error}".replace(text, _public(text))
                ) from None
            self._root, self._uri = self._root.rstrip("/"), text
        else:
            self.local = Path(text).expanduser().resolve()
            self._files, self._root, self._uri = fs.LocalFileSystem(), str(self.local), str(self.local)

    def __str__(self) -> str:
        """Safe to print and to store: a URI's credentials are left out."""
        return self._uri if self.local else _public(self._uri)

    def __truediv__(self, name: str) -> "Folder":
        path, mark, query = (self._uri, "", "") if self.local else self._uri.partition("?")
        return Folder(f"{path.rstrip('/')}/{name}{mark}{query}")

    def has(self, name: str) -> bool:
        return self._files.get_file_info(f"{self._root}/{name}").type != fs.FileType.NotFound

    def is_file(self) -> bool:
        return self._files.get_file_info(self._root).type == fs.FileType.File

    def names(self, inside: str = "", recursive: bool = False) -> list[str]:
        """What a subfolder holds, relative to this folder. A recursive listing has files only."""
        selector = fs.FileSelector(f"{self._root}/{inside}".rstrip("/"), True, recursive)
        found = [info for info in self._files.get_file_info(selector) if info.is_file or not recursive]
        return sorted(info.path.removeprefix(f"{self._root}/") for info in found)

    def read(self, name: str) -> bytes:
        with self._files.open_input_file(f"{self._root}/{name}") as file:
            return file.read()

    def write(self, name: str, content: bytes) -> None:
        if self.local:
            _replace_file(self.local / name, content)
            return
        # An object store shows an object only once its upload is complete. Other filesystems rename.
        is_object_store = self._files.type_name in ("s3", "gcs", "abfs")
        path = f"{self._root}/{name}"
        if not is_object_store:
            self._files.create_dir(path.rpartition("/")[0])
        with self._files.open_output_stream(path + PARTIAL_SUFFIX * (not is_object_store), None) as file:
            file.write(content)
        if not is_object_store:
            self._files.move(path + PARTIAL_SUFFIX, path)

    def write_folder(self, name: str, files: Mapping[str, bytes]) -> None:
        """Replace a subfolder. Where it cannot be swapped, it lacks its last file until it is whole."""
        if self.local:
            staged, old = (self.local / f"{name}{kind}{PARTIAL_SUFFIX}" for kind in (".new", ".old"))
            try:
                for inner, content in files.items():
                    _replace_file(staged / inner, content)
                if (self.local / name).exists():
                    (self.local / name).rename(old)
                staged.rename(self.local / name)
            finally:
                shutil.rmtree(staged, ignore_errors=True)
                shutil.rmtree(old, ignore_errors=True)
            return
        self.delete(f"{name}/{list(files)[-1]}")
        for inner, content in files.items():
            self.write(f"{name}/{inner}", content)

    def delete(self, name: str) -> None:
        """Remove a file or a subfolder, if it is there."""
        path = f"{self._root}/{name}"
        kind = self._files.get_file_info(path).type
        if kind == fs.FileType.Directory:
            self._files.delete_dir(path)
        elif kind != fs.FileType.NotFound:
            self._files.delete_file(path)


def _public(uri: str) -> str:
    scheme, _, rest = uri.partition("://")
    path, mark, query = rest.partition("?")
    has_credentials = ":" in path.partition("/")[0] and "@" in path
    return f"{scheme}://{path.partition('@')[2] if has_credentials else path}{mark}{query}"


def _replace_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Named after the process, since `report` may write while a sweep does.
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
