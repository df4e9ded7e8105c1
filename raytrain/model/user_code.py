"""The source files of a user's family: the one that defines it, and those beside it that it imports."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.errors import is_users_file
from raytrain.storage.folder import Folder


@dataclass(frozen=True)
class UserCode:
    """The source files of a user's family. A family that is built in or installed has none."""

    root: Path | None = None
    # Each file's content is keyed by its path relative to `root`.
    files: dict[str, bytes] = field(default_factory=dict)

    def digest(self) -> str:
        """A digest that changes with what the code does, but not with comments, layout or a search space.

        It can also change with the version of Python, as `ast.unparse` quotes f-strings in other ways.
        """
        digest = hashlib.sha256()
        for name, content in sorted(self.files.items()):
            tree = ast.parse(content)
            tree.body = [node for node in tree.body if not ast.unparse(node).startswith("sweep = ")]
            for node in ast.walk(tree):
                if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                    node.value.value = ""
            digest.update(f"{name}\0{ast.unparse(tree)}\0".encode())
        return digest.hexdigest()[:16]

    def lies_in(self, root: Path) -> bool:
        files = {root / name: content for name, content in self.files.items()}
        return all(file.is_file() and file.read_bytes() == content for file, content in files.items())

    def written_to(self, root: Path) -> Path:
        for name, content in self.files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        return root


def stored_code(folder: Folder, inside: str) -> UserCode:
    """The copy that a subfolder holds."""
    names = [name for name in folder.names(inside, recursive=True) if name.endswith(".py")]
    return UserCode(files={name.removeprefix(f"{inside}/"): folder.read(name) for name in names})


def user_code(family: str, modules: Iterable[str] = ()) -> UserCode:
    """The code of a family that has been imported, with those of `modules` that lie beside it."""
    where = family.rpartition(":")[0]
    if not where:
        return UserCode()
    if where.endswith(".py"):
        root, pending = Path(where).parent, [Path(where)]
    else:
        file = Path(sys.modules[where].__file__ or "").resolve()
        if not is_users_file(str(file)):
            return UserCode()
        root = file.parents[where.count(".") + (file.name == "__init__.py")]
        pending = list(_module_files(root, where))
    return code_from(root, pending + [file for module in modules for file in _module_files(root, module)])


def code_from(root: Path, pending: list[Path]) -> UserCode:
    """These files, and those under `root` that they import."""
    files: dict[str, bytes] = {}
    while pending:
        file = pending.pop()
        name = file.relative_to(root).as_posix()
        if name not in files:
            files[name] = file.read_bytes()
            pending += _imported_files(root, file, files[name])
    return UserCode(root, files)


def relocate(family: str, root: Path) -> str:
    """The name of the same family when its code lies in `root`."""
    where, _, name = family.rpartition(":")
    if where.endswith(".py"):
        return f"{root / Path(where).name}:{name}"
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    return family


def _imported_files(root: Path, file: Path, content: bytes) -> Iterator[Path]:
    for node in ast.walk(ast.parse(content)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(root, alias.name)
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if node.level else root
            for alias in node.names if base.is_relative_to(root) else []:
                yield from _module_files(base, f"{node.module}.{alias.name}" if node.module else alias.name)


def _module_files(base: Path, module: str) -> Iterator[Path]:
    """The files under `base` that importing a dotted name runs."""
    for part in module.split("."):
        base = base / part
        for file in (base / "__init__.py", base.with_suffix(".py")):
            if file.is_file() and is_users_file(str(file)):
                yield file
