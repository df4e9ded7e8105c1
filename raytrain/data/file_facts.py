"""A cache of values that are slow to compute from a file, shared by a user's processes on one machine."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock

from raytrain.config.uris import copies_folder


def cached_per_file(measure: Callable[[Path], Any], path: Path) -> Any:
    """`measure(path)` as JSON values. It runs again if the file or the function's source file has changed."""
    stat, source = path.stat(), Path(measure.__code__.co_filename).read_bytes()
    key = [
        str(path.resolve()),
        stat.st_size,
        stat.st_mtime_ns,
        stat.st_ctime_ns,
        measure.__qualname__,
        source,
    ]
    folder = copies_folder() / "facts"
    folder.mkdir(exist_ok=True)
    file = folder / hashlib.sha256(repr(key).encode()).hexdigest()
    with filelock.FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):
            return json.loads(file.read_bytes())
        file.write_text(json.dumps(value := measure(path)))
        return value
