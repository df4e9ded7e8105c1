"""The constants at the top level of a Python script, which take the values that its command does not pass."""

import ast
import io
import os
import shlex
import shutil
import tokenize
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from raytrain.errors import require
from raytrain.trainables.script.sources import main_file

_MAIN_GUARDS = ("__name__ == '__main__'", "'__main__' == __name__")


@dataclass(frozen=True)
class Constants:
    # The script's path is relative to the command's folder.
    file: Path
    names: list[str]
    # This is the script as the sweep has found it.
    source: bytes

    @staticmethod
    def of(words: list[str], folder: Path, keys: Sequence[str], shared: Sequence[str]) -> "Constants | None":
        """Those of `keys` that are constants of the script which the command runs."""
        if not (keys and (file := main_file(words, folder))):
            return None
        source = file.read_bytes()
        if not (names := [key for key in keys if key in _literals(source)]):
            return None
        real = file.parent.resolve() / file.name
        obstacle = None if real.is_relative_to(folder.resolve()) else f"lies outside {folder}"
        if any(real.is_relative_to((folder / path).resolve()) for path in shared):
            obstacle = "is shared by all trials"
        # Such a script may get the values through `wandb.config`, which its first trial will show.
        if obstacle and b"wandb" in source:
            return None
        require(
            not obstacle,
            f"{names[0]} is a constant of {file.name}, which each trial would change in its own copy, but "
            f"that file {obstacle}. Change that, or pass {{{names[0]}}} in the command",
        )
        return Constants(real.relative_to(folder.resolve()), names, source)

    def write(self, values: Mapping[str, Any], folder: Path, origin: Path) -> None:
        """Change the script in `folder`, which is a trial's own copy of `origin`."""
        file = folder / self.file
        is_own = folder.resolve() != origin.resolve() and file.parent.resolve().is_relative_to(
            folder.resolve()
        )
        require(is_own, f"cannot set {self.names[0]} in {self.file}, since the trial has no copy of its own")
        # The new file takes the old one's place, since that may be a link to the user's.
        new = file.with_name(f".{file.name}.new")
        new.write_bytes(replace(self, source=file.read_bytes()).with_values(values))
        shutil.copymode(file, new)
        new.replace(file)

    def with_values(self, values: Mapping[str, Any]) -> bytes:
        """The script with all else as it was, its line numbers too."""
        encoding, literals = _encoding(self.source), _literals(self.source)
        # The parser counts columns in bytes of UTF-8.
        text = self.source.decode(encoding).encode()
        starts = [0, 0, *accumulate(map(len, text.splitlines(keepends=True)))]
        for name in reversed(literals):
            if name in self.names and name in values:
                node, value = literals[name], values[name]
                start = starts[node.lineno] + node.col_offset
                end = starts[node.end_lineno or 0] + (node.end_col_offset or 0)
                is_tuple = isinstance(node, ast.Tuple) and isinstance(value, list)
                written = ascii(tuple(value) if is_tuple else value).encode()
                breaks = bytes(byte for byte in text[start:end] if byte in b"\r\n")
                text = text[:start] + (b"(" + written + breaks + b")" if breaks else written) + text[end:]
        return text.decode().encode(encoding)

    def rerun(self, words: list[str], folder: Path) -> tuple[list[str], list[str]]:
        """Lines for a shell, and the command that then runs the changed script in `$best`.

        It runs beside the original, since a script finds its modules and often its data by `__file__`.
        A name between two NULs is a variable of the shell.
        """
        stem = f"{self.file.stem}_rerun_\0$\0"
        copy = shlex.quote(str(self.file.with_name(f"{self.file.stem}_rerun_"))) + "$$.py"
        lines = [
            f"copy=$PWD/{copy}",
            """trap 'rm -f "$copy"' EXIT""",
            "trap 'exit 130' HUP INT TERM",
            f'cp "$best"/{shlex.quote(self.file.name)} "$copy"',
        ]
        if os.access(folder / self.file, os.X_OK):
            lines.append('chmod +x "$copy"')
        index = next(n for n in range(len(words)) if main_file(words[: n + 1], folder))
        is_module = index and words[index - 1] == "-m"
        parts = [*self.file.parent.parts, stem]
        word = ".".join(parts) if is_module else f"./{'/'.join(parts)}.py"
        return lines, [*words[:index], word, *words[index + 1 :]]


def _encoding(source: bytes) -> str:
    return tokenize.detect_encoding(io.BytesIO(source).readline)[0]


def _literals(source: bytes) -> dict[str, ast.expr]:
    """By name and in order, the literals that are assigned once and that nothing replaces unread."""
    values: dict[str, list[ast.expr | None]] = {}
    # Running the script will name its mistake.
    with suppress(SyntaxError, ValueError):
        for name, value in _assignments(ast.parse(source.decode(_encoding(source))).body):
            if name not in values or not (value and name in _names_in(value)):
                values.setdefault(name, []).append(value)
    return {name: own[0] for name, own in values.items() if own[0] and not (own[1:] or _names_in(own[0]))}


def _names_in(value: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(value) if isinstance(node, ast.Name)}


def _assignments(body: list[ast.stmt]) -> Iterator[tuple[str, ast.expr | None]]:
    for statement in body:
        if isinstance(statement, ast.If) and ast.unparse(statement.test) in _MAIN_GUARDS:
            yield from _assignments(statement.body)
        elif isinstance(statement, ast.AnnAssign) and statement.value:
            yield from _pairs(statement.target, statement.value)
        elif isinstance(statement, ast.Assign):
            # In `a = b = 1`, the literal belongs to neither name alone.
            for target in statement.targets:
                yield from _pairs(target, None if statement.targets[1:] else statement.value)


def _pairs(target: ast.expr, value: ast.expr | None) -> Iterator[tuple[str, ast.expr | None]]:
    if isinstance(target, ast.Name):
        yield target.id, value
    elif isinstance(target, ast.Tuple | ast.List):
        parts = value.elts if isinstance(value, ast.Tuple | ast.List) else []
        for index, inner in enumerate(target.elts):
            yield from _pairs(inner, parts[index] if len(parts) == len(target.elts) else None)
