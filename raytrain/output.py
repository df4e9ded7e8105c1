"""Whatever a sweep prints goes through the logger "raytrain", so that a caller can silence or redirect it."""

import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from raytrain.redaction import redacted

logger = logging.getLogger("raytrain")
# The answer goes to stdout, and progress to stderr.
results = logger.getChild("results")
# Each eraser takes what it has drawn off the terminal, before a trial prints there.
erasers: list[Callable[[], None]] = []


def show(*lines: object) -> None:
    """Print a command's answer. Its reader may leave early, as `head` does."""
    try:
        print(*lines, sep="\n", flush=True)
    except BrokenPipeError:
        # Python would fail once more as it flushes at exit.
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        stream = sys.stdout if record.name == results.name else sys.stderr
        # A closed terminal or pipe is no reason to stop training.
        with suppress(OSError):
            print(prefix + redacted(record.getMessage()), file=stream, flush=True)


logger.addHandler(_Terminal())
# A program that has set up the root logger would otherwise show each line twice.
logger.propagate = False
logger.setLevel(logger.level or logging.INFO)


@contextmanager
def messages_into(warnings: list[str], notes: list[str] | None = None) -> Iterator[None]:
    """Collect the warnings in place of printing them, and with `notes` the other messages too."""

    def divert(record: logging.LogRecord) -> bool:
        collected = warnings if record.levelno == logging.WARNING else notes
        if collected is not None:
            collected.append(record.getMessage())
        return collected is None

    # An inner context comes first.
    logger.filters.insert(0, divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
