"""What Ray shows of a worker's trials: a title, and metrics that Prometheus gets with the prefix `ray_`."""

import threading
import time
from string import punctuation
from urllib.parse import quote

from ray.util.metrics import Gauge

from raytrain.errors import Failure
from raytrain.output import logger
from raytrain.state.messages import WorkerResult

_MEANINGS = {"objective": "The latest objective", "step": "Steps done", "nan_resets": "NaN resets so far"}
_REFRESH_SECONDS = 1.0
# Leaves room for a run's suffix within the 255 characters of a tag or a file name.
_TAG_LENGTH = 200
_NAMED_TRIALS = 3


def as_tag(name: str) -> str:
    """Ray takes only printable ASCII as the value of a tag, so the rest is percent-encoded."""
    return quote(name, safe=f"{punctuation} ", errors="surrogateescape")[:_TAG_LENGTH]


def process_title(sweep: str, trials: list[str], rank: int | None) -> str:
    """The dashboard shows only the first word of a worker's title."""
    more = [f"{len(trials) - _NAMED_TRIALS}more"] if len(trials) > _NAMED_TRIALS else []
    title = f"ray::{sweep}/{'+'.join([*trials[:_NAMED_TRIALS], *more])}"
    return (title if rank is None else f"{title}/rank{rank}").replace(" ", "_")


class Gauges:
    """A fault in Ray's metrics is logged once, and never reaches the worker."""

    def __init__(self, sweep: str) -> None:
        self._sweep, self._has_warned = as_tag(sweep), False
        self._gauges: dict[str, Gauge] = {}
        try:
            for name, text in _MEANINGS.items():
                self._gauges[name] = Gauge(f"raytrain_{name}", text, ("sweep", "trial"))
        except Exception as error:
            self._warn(error)
        # By slot, its trial and that trial's values. Entries are replaced whole, since another thread reads.
        self._latest: dict[str, tuple[str, dict[str, float]]] = {}
        threading.Thread(target=self._refresh, daemon=True).start()

    def update(self, slot: str, trial_id: str, result: WorkerResult) -> None:
        latest, values = self._latest.get(slot, ("", {}))
        values = dict(values) if trial_id == latest else {}
        values |= {"step": result.step} | ({} if result.script else {"nan_resets": len(result.reset_steps)})
        if result.evaluation:
            values["objective"] = result.evaluation.objective
        self._latest[slot] = trial_id, values
        self._publish(trial_id, values)

    def _refresh(self) -> None:
        """Ray drops a value that is not set again within seconds, and evaluations may be hours apart."""
        while True:
            time.sleep(_REFRESH_SECONDS)
            for trial_id, values in list(self._latest.values()):
                self._publish(trial_id, values)

    def _publish(self, trial_id: str, values: dict[str, float]) -> None:
        try:
            for name, value in values.items():
                self._gauges[name].set(value, {"sweep": self._sweep, "trial": as_tag(trial_id)})
        except Exception as error:
            self._warn(error)

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"cannot export metrics to Ray: {Failure.of(error).message}")
