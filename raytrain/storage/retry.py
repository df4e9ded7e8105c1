"""The one policy for storage that fails: try again for a minute."""

from collections.abc import Callable
from typing import Any

import tenacity

from raytrain.errors import RunError, one_line
from raytrain.formatting import duration
from raytrain.output import logger

LIMIT_SECONDS, PAUSE_SECONDS = 60.0, 2.0
# Training goes on through an outage for this long. Any longer would only add to what is lost.
OUTAGE_SECONDS = 600.0


class StorageError(RunError, OSError):
    """The storage has kept failing."""


def retried(action: Callable[[], Any], problem: str) -> Any:
    """A missing file is no failure of the storage, and a `StorageError` has been retried already."""
    limit = duration(LIMIT_SECONDS)

    def warn_once(state: Any) -> None:
        if state.attempt_number == 1:
            logger.warning(f"{problem}: {one_line(state.outcome.exception())}. Trying again for {limit}")

    def give_up(state: Any) -> None:
        error = state.outcome.exception()
        raise StorageError(f"{problem}: {one_line(error)}. Gave up after {limit}") from error

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(OSError)
        & tenacity.retry_if_not_exception_type((FileNotFoundError, StorageError)),
        wait=tenacity.wait_fixed(PAUSE_SECONDS),
        # One slow failure may use up the limit, so there is always a second try.
        stop=tenacity.stop_after_delay(LIMIT_SECONDS) & tenacity.stop_after_attempt(2),
        before_sleep=warn_once,
        retry_error_callback=give_up,
    )(action)
