"""Whatever a sweep prints goes through the logger "raytrain", so that a caller can silence or redirect it."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

logger = logging.getLogger("raytrain")
# The answer goes to stdout, and progress to stderr.
results = logger.getChild("results")


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        stream = sys.stdout if record.name == results.name else sys.stderr
        # A closed terminal or pipe is no reason to stop training.
        with suppress(OSError):
            print(prefix + record.getMessage(), file=stream, flush=True)


logger.addHandler(_Terminal())
# A program that has set up the root logger would otherwise show each line twice.
logger.propagate = False
logger.setLevel(logger.level or logging.INFO)


@contextmanager
def warnings_into(messages: list[str]) -> Iterator[None]:
    """Collect the warnings in place of printing them."""

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            messages.append(record.getMessage())
        return record.levelno != logging.WARNING

    logger.addFilter(divert)
    try:
        yield
    finally:
        logger.removeFilter(divert)
