"""The text of `next_space.py`: the sweep's space with the advice applied, and runnable from anywhere."""

import math
import textwrap
import zlib
from pathlib import Path
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.config.trees import flatten
from raytrain.results.record import Record, Setup
from raytrain.results.reporting.advice import Advice
from raytrain.results.reporting.comparing import all_axes
from raytrain.results.reporting.revising import choice_code, is_familys
from raytrain.results.storage import Folder
from raytrain.results.tables import swept_values

_LINE_LENGTH = 100


def next_space(record: Record, advice: list[Advice]) -> str | None:
    """None if the advice changes nothing."""
    setup = record.setup
    changes = {piece.key: piece for piece in advice if piece.code}
    pinned = {key for key, piece in changes.items() if piece.kind == "no difference"}
    if all(key in pinned or not axis.code for key, axis in setup.space.items()):
        # Something has to be left to sweep.
        changes = {key: piece for key, piece in changes.items() if key not in pinned}
    if not changes:
        return None
    entries, notes = _entries(record)
    for key, piece in changes.items():
        entries[key] = _pinned(record, key) if key in pinned else str(piece.code)
        is_guess = piece.kind == "edge" and is_familys(key)
        notes[key] = piece.text + " Check that your family accepts these values." * is_guess
    lines = [*_imports(setup), "", "sweep = Sweep(", f"    config={setup.config_file!r},", "    space={"]
    for key, code in entries.items():
        lines += [*_comment(notes.get(key, ""), 8), f"        {key!r}: {code},"]
    lines += ["    },", *_arguments(record, entries), ")", ""]
    return _signed("\n".join(lines))


def is_users(record: Record, folder: Folder, name: str) -> bool:
    """Whether the user has edited this file, or started the sweep from it."""
    if not folder.has(name):
        return False
    is_in_use = folder.local is not None and record.setup.space_file == str(folder.local / name)
    text = folder.read(name).decode(errors="replace")
    return is_in_use or _signed(text.partition("\n")[2]) != text


def _signed(body: str) -> str:
    checksum = zlib.crc32(body.encode())
    return (
        f"# Written by raytrain, which replaces this file until you edit it. Checksum {checksum:08x}\n{body}"
    )


def _pinned(record: Record, key: str) -> str:
    """The winner's value. A key with a condition has to stay a swept one."""
    winner = record.winner()
    assert winner
    value = swept_values(record, winner)[key]
    is_conditional = record.setup.space[key].only_if
    if value is None and is_conditional:
        value = flatten(record.setup.config).get(key)
    value = _anchored(record, key, value)
    return choice_code([value]) if is_conditional else repr(value)


def _entries(record: Record) -> tuple[dict[str, str], dict[str, str]]:
    """The present space as code by key, and comments by key."""
    resolved = flatten(record.setup.config)
    # The resolved value has absolute paths, but an interpolation has to go on following the swept keys.
    entries = {
        key: repr(value if "${" in repr(value) else resolved.get(key, value))
        for key, value in record.setup.overrides.items()
    }
    notes = {}
    for key, axis in all_axes(record).items():
        options = [_anchored(record, key, option) for option in axis.options]
        if axis.code:
            entries[key] = axis.code if options == axis.options else choice_code(options)
        else:
            entries[key] = _pinned(record, key)
            notes[key] = f"This was {axis.text}, which cannot be written here: copy it from your own space."
    return entries, notes


def _anchored(record: Record, key: str, value: Any) -> Any:
    """A swept path is relative to the file of its space, and this file lies elsewhere."""
    if not isinstance(value, str) or "${" in value:
        return value
    own = flatten(record.setup.config).get(key)
    firsts = [trial.phases[0] for trial in record.trials]
    became = {p.params[key]: p.values.get(key, own) for p in firsts if isinstance(p.params.get(key), str)}
    paths = {typed: path for typed, path in became.items() if path != typed and str(path).startswith("/")}
    folder = Path(record.setup.space_file or record.setup.config_file).parent
    return paths.get(value, str(folder / Path(value).expanduser())) if paths else value


def _imports(setup: Setup) -> list[str]:
    lines = ["from ray import tune", "", "from raytrain import Sweep"]
    module = setup.config["family"].rpartition(":")[0]
    if not module or module.endswith(".py"):
        return lines
    folders = sorted({str(Path(file).parent) for file in (setup.space_file, setup.config_file) if file})
    return ["import sys", "", *lines, "", "# The family's module may lie here.", f"sys.path += {folders!r}"]


def _arguments(record: Record, entries: dict[str, str]) -> list[str]:
    setup, lines = record.setup, []
    grid_size = math.prod(len(axis.options) or math.inf for axis in setup.space.values())
    if setup.search != "grid" or setup.trials < grid_size:
        lines.append(f"    trials={setup.trials},")
    for argument, name in (("scheduler", setup.scheduler), ("search", setup.search)):
        # An object is recorded by its class.
        if name.isalnum() and name.islower():
            lines.append(f"    {argument}={name!r},")
        else:
            lines += _comment(
                f"The {argument} was {name}. Copy it from your own space, or the default is used.", 4
            )
    conditions = {
        key: {other: [_anchored(record, other, v) for v in values] for other, values in axis.only_if.items()}
        for key, axis in setup.space.items()
        if axis.only_if and key in entries
    }
    if conditions:
        lines.append(f"    only_if={conditions!r},")
    if DECAY in setup.space:
        lines.append("    track_decays=False,")
    return lines


def _comment(text: str, indent: int) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return [f"{' ' * indent}# {line}" for line in textwrap.wrap(printable, _LINE_LENGTH - indent - 2)]
