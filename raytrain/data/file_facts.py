"""Numbers that take long to work out from a file. All processes of one user on a machine share them."""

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
    facts, code = path.stat(), measure.__code__
    key = [
        str(path.resolve()),
        facts.st_size,
        facts.st_mtime_ns,
        facts.st_ctime_ns,
        measure.__qualname__,
        Path(code.co_filename).read_bytes(),
    ]
    (folder := copies_folder() / "facts").mkdir(exist_ok=True)
    file = folder / hashlib.sha256(repr(key).encode()).hexdigest()
    with filelock.FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):
            return json.loads(file.read_bytes())
        file.write_text(json.dumps(value := measure(path)))
        return value
