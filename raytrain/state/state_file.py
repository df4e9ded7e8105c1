"""Reads and writes `sweep.json`, the file that holds a sweep's state."""

import gc
import gzip
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from raytrain.config.typed import build
from raytrain.errors import InputError, require
from raytrain.output import logger
from raytrain.state.migrations import migrate_sweep
from raytrain.state.sweep_state import FORMAT_VERSION, SweepState
from raytrain.state.unchecked import build_unchecked
from raytrain.storage.folder import Folder

STATE_FILE = "sweep.json"
# The same once more, in case that file is damaged or deleted.
SPARE_FILE = ".sweep.json.gz"


def has_state(folder: Folder) -> bool:
    return folder.has(STATE_FILE) or folder.has(SPARE_FILE)


def write_state(folder: Folder, state: SweepState) -> None:
    content = state.to_json()
    folder.write(STATE_FILE, content)
    folder.write(SPARE_FILE, gzip.compress(content, compresslevel=1, mtime=0))


def read_state(folder: Folder, is_quiet: bool = False, is_checked: bool = True) -> SweepState:
    """Whoever only shows the state can do without checking the type of each value."""
    require(has_state(folder), f"{folder} is not the folder of a sweep: it has no {STATE_FILE}")
    try:
        require(folder.has(STATE_FILE), f"{folder / STATE_FILE} is missing")
        return _parsed(folder.read(STATE_FILE), folder / STATE_FILE, is_checked)
    except NewerFormat:
        raise
    except InputError as error:
        with suppress(FileNotFoundError, InputError, gzip.BadGzipFile, EOFError, zlib.error):
            state = _parsed(gzip.decompress(folder.read(SPARE_FILE)), folder / SPARE_FILE, is_checked)
            if not is_quiet:
                logger.warning(f"{error}. Its spare copy, {SPARE_FILE}, is used")
            return state
        raise


@contextmanager
def _without_gc() -> Iterator[None]:
    """The collector would look through a large state many times as that grows, which doubles the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_gc()
def _parsed(content: bytes, source: Folder, is_checked: bool) -> SweepState:
    stored = parse_versioned(content, source, FORMAT_VERSION)
    try:
        migrate_sweep(stored)
        return (build if is_checked else build_unchecked)(SweepState, stored)
    except (InputError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{source} is damaged: {error}") from error


class NewerFormat(InputError):
    """A file is intact, but of a later release."""


def parse_versioned(content: bytes, source: Folder, newest: int) -> dict[str, Any]:
    """A JSON file of ours, whose `format_version` is at most `newest`."""
    try:
        stored = json.loads(content)
        version = int(stored["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{source} is damaged, or was not written by raytrain") from error
    if version > newest:
        raise NewerFormat(f"{source} has format {version}, which needs a newer raytrain")
    return stored
