"""Takes a script's reports from the files of its W&B runs, where its calls could not be followed.

That happens behind a wrapper that overwrites PYTHONPATH, with `python -I`, and with an unknown wandb.
"""

import json
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from raytrain.recording import line_of
from raytrain.trainables.script.environment import REPORTS_FILE, TRIAL_DIR, Place

# A .wandb file is a LevelDB log: blocks of chunks, each headed by a checksum, a length and a kind.
_FILE_HEADER_BYTES, _BLOCK_BYTES, _LAST_CHUNKS = 7, 32768, (1, 4)
_CHUNK_HEADER = struct.Struct("<4xHB")
# These are the numbers of fields in W&B's protobuf messages, which its stored runs keep from changing.
_HISTORY, _SUMMARY, _ITEM, _KEY, _NESTED_KEY, _VALUE = 2, 3, 1, 1, 2, 16


def run_files(place: Place) -> set[Path]:
    """A script may give its run a folder. In a folder that trials share, a run could be any trial's."""
    own = [
        folder for folder in (place.scratch / TRIAL_DIR, place.folder) if folder.is_relative_to(place.base)
    ]
    found = (
        file for f in own for level in ("", "*/") for file in f.glob(f"{level}wandb/*run-2*/run-*.wandb")
    )
    return {file for file in found if file.resolve().is_relative_to(place.base.resolve())}


def report_runs(place: Place, earlier: set[Path]) -> None:
    """Call once the script has ended. The `earlier` files were there before it began."""
    reports = place.scratch / REPORTS_FILE
    if reports.exists() and reports.stat().st_size:
        return
    for file in sorted(run_files(place) - earlier, key=lambda file: file.stat().st_mtime_ns):
        with reports.open("ab") as lines:
            lines.writelines(_lines(file))


def _lines(file: Path) -> Iterator[bytes]:
    points, summary = list[dict[str, Any]](), dict[str, Any]()
    # A kill may have cut the file short.
    with suppress(ValueError, IndexError):
        for record in map(_fields, _records(file.read_bytes())):
            points += map(_values, record[_HISTORY])
            for update in record[_SUMMARY]:
                summary |= _values(update)
    steps = [point.get("_step") for point in points]
    has_own_steps = steps != list(range(len(steps)))
    # The file does not tell whether the script has read its config.
    yield line_of({}, kind="config")
    for point, step in zip(points, steps, strict=True):
        yield line_of(_users(point), step if has_own_steps else None)
    yield line_of(_users(summary), kind="final")


def _users(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not name.startswith("_")}


def _values(message: bytes) -> dict[str, Any]:
    items = map(_fields, _fields(message)[_ITEM])
    return {
        b".".join(each[_KEY] or each[_NESTED_KEY]).decode(): json.loads(each[_VALUE][0]) for each in items
    }


def _records(content: bytes) -> Iterator[bytes]:
    position, record = _FILE_HEADER_BYTES, b""
    while (start := position + _CHUNK_HEADER.size) <= len(content):
        length, kind = _CHUNK_HEADER.unpack_from(content, position)
        record, position = record + content[start : start + length], start + length
        if kind in _LAST_CHUNKS and position <= len(content):
            yield record
            record = b""
        if (padding := -position % _BLOCK_BYTES) < _CHUNK_HEADER.size:
            position += padding


def _fields(message: bytes) -> dict[int, list[bytes]]:
    """The texts and inner messages of a protobuf message, by the number of their field."""
    fields, position = defaultdict(list), 0
    while position < len(message):
        tag, position = _varint(message, position)
        if (wire_type := tag & 7) in (1, 5):
            position += 8 if wire_type == 1 else 4
            continue
        number, position = _varint(message, position)
        if wire_type == 2:
            fields[tag >> 3].append(message[position : position + number])
            position += number
    return fields


def _varint(message: bytes, start: int) -> tuple[int, int]:
    """The number that begins there, and the position after it."""
    end = start
    while message[end] & 128:
        end += 1
    return sum((byte & 127) << 7 * n for n, byte in enumerate(message[start : end + 1])), end + 1
