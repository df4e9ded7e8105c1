"""The text of `next_space.py`: the sweep's space with the advice applied, and runnable from anywhere."""

import math
import textwrap
import zlib
from pathlib import Path
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.config.trees import flatten
from raytrain.reporting.advice.revisions import choice_code, is_family_key
from raytrain.reporting.advice.rules import Advice
from raytrain.reporting.equal_training import all_axes
from raytrain.reporting.tables import swept_values
from raytrain.state.spec import SweepSpec
from raytrain.state.sweep_state import SweepState
from raytrain.storage.folder import Folder

_LINE_LENGTH = 100


def next_space(state: SweepState, advice: list[Advice]) -> str | None:
    """The result is None if the advice changes nothing, and for a script, which runs beside its space."""
    if (spec := state.spec).script:
        return None
    changes = {piece.key: piece for piece in advice if piece.code}
    if not changes:
        return None
    entries, notes = _entries(state)
    for key, piece in changes.items():
        entries[key] = str(piece.code)
        is_guess = piece.kind == "edge" and is_family_key(key)
        notes[key] = f"{piece.text} Check that your family accepts these values." if is_guess else piece.text
    lines = [*_imports(spec), "", "sweep = Sweep(", f"    config={spec.config_file!r},", "    space={"]
    for key, code in entries.items():
        lines += [*_comment(notes.get(key, ""), 8), f"        {key!r}: {code},"]
    lines += ["    },", *_arguments(state), ")", ""]
    return _with_checksum("\n".join(lines))


def is_user_owned(state: SweepState, folder: Folder, name: str) -> bool:
    """Whether the user has edited this file, or started the sweep from it."""
    if not folder.has(name):
        return False
    is_in_use = folder.local is not None and state.spec.space_file == str(folder.local / name)
    text = folder.read(name).decode(errors="replace")
    return is_in_use or _with_checksum(text.partition("\n")[2]) != text


def _with_checksum(body: str) -> str:
    header = "# Written by raytrain, which replaces this file until you edit it."
    return f"{header} Checksum {zlib.crc32(body.encode()):08x}\n{body}"


def _pinned(state: SweepState, key: str) -> str:
    """The code that fixes a key at the winner's value. A conditional key stays a choice of one."""
    winner = state.winner()
    assert winner
    value = swept_values(state, winner)[key]
    is_conditional = state.spec.space[key].only_if
    if value is None and is_conditional:
        value = flatten(state.spec.config).get(key)
    value = _with_absolute_path(state, key, value)
    return choice_code([value]) if is_conditional else repr(value)


def _entries(state: SweepState) -> tuple[dict[str, str], dict[str, str]]:
    """The present space as code by key, and comments by key."""
    resolved = flatten(state.spec.config)
    # Resolved values have absolute paths. An interpolation is kept, since it must follow the swept keys.
    entries = {
        key: repr(value if "${" in repr(value) else resolved.get(key, value))
        for key, value in state.spec.overrides.items()
    }
    notes = {}
    for key, axis in all_axes(state).items():
        options = [_with_absolute_path(state, key, option) for option in axis.options]
        if axis.code:
            entries[key] = axis.code if options == axis.options else choice_code(options)
        else:
            entries[key] = _pinned(state, key)
            notes[key] = f"This was {axis.text}, which cannot be written here: copy it from your own space."
    return entries, notes


def _with_absolute_path(state: SweepState, key: str, value: Any) -> Any:
    """A swept path is made absolute, since it is relative to a space file in another folder."""
    if not isinstance(value, str) or "${" in value:
        return value
    own = flatten(state.spec.config).get(key)
    firsts = [trial.segments[0] for trial in state.trials]
    resolved = {s.params[key]: s.values.get(key, own) for s in firsts if isinstance(s.params.get(key), str)}
    paths = {typed: path for typed, path in resolved.items() if path != typed and str(path).startswith("/")}
    folder = Path(state.spec.space_file or state.spec.config_file).parent
    return paths.get(value, str(folder / Path(value).expanduser())) if paths else value


def _imports(spec: SweepSpec) -> list[str]:
    lines = ["from ray import tune", "", "from raytrain import Sweep"]
    module = spec.config.get("family", "").rpartition(":")[0]
    if not module or module.endswith(".py"):
        return lines
    folders = sorted({str(Path(file).parent) for file in (spec.space_file, spec.config_file) if file})
    return ["import sys", "", *lines, "", "# The family's module may lie here.", f"sys.path += {folders!r}"]


def _arguments(state: SweepState) -> list[str]:
    spec, lines = state.spec, []
    grid_size = math.prod(len(axis.options) or math.inf for axis in spec.space.values())
    if spec.search != "grid" or spec.trials < grid_size:
        lines.append(f"    trials={spec.trials},")
    for argument, name in (("scheduler", spec.scheduler), ("search", spec.search)):
        # A scheduler or searcher object is stored only by its class's name, so it cannot be rebuilt.
        if name.isalnum() and name.islower():
            lines.append(f"    {argument}={name!r},")
        else:
            note = f"The {argument} was {name}. Copy it from your own space, or the default is used."
            lines += _comment(note, 4)
    conditions = {
        key: {
            other: [_with_absolute_path(state, other, v) for v in values]
            for other, values in axis.only_if.items()
        }
        for key, axis in spec.space.items()
        if axis.only_if
    }
    if conditions:
        lines.append(f"    only_if={conditions!r},")
    if spec.objective.score != "best":
        lines.append(f"    score={spec.objective.score!r},")
    if spec.average_over:
        lines.append(f"    average_over={spec.average_over!r},")
    if spec.proxies:
        lines.append(f"    proxies={spec.proxies!r},")
    if spec.target is not None:
        lines.append(f"    target={spec.target!r},")
    if not spec.train_baseline:
        lines.append("    train_baseline=False,")
    if DECAY in spec.space:
        lines.append("    track_decays=False,")
    return lines


def _comment(text: str, indent: int) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return [f"{' ' * indent}# {line}" for line in textwrap.wrap(printable, _LINE_LENGTH - indent - 2)]
