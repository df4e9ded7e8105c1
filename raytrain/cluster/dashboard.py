"""What Ray shows of a worker's trials: a title, and metrics that Prometheus gets with the prefix `ray_`."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from string import punctuation
from urllib.parse import quote

import psutil
from ray.util.metrics import Gauge

from raytrain.cluster import ray_compat
from raytrain.errors import Failure
from raytrain.formatting import size
from raytrain.messages import WorkerResult
from raytrain.output import logger

_MEANINGS = {
    "objective": "The latest objective",
    "step": "Steps done",
    "nan_resets": "NaN resets so far",
    "cpu_percent": "The CPU time of the trial's processes, in percent of one core",
    "memory_bytes": "The resident memory of the trial's processes",
}
_REFRESH_SECONDS = 1.0
# Leaves room for a run's suffix within the 255 characters of a tag or a file name.
_TAG_LENGTH = 200
_NAMED_TRIALS = 3


def as_tag(name: str) -> str:
    """Ray takes only printable ASCII as the value of a tag, so the rest is percent-encoded."""
    return quote(name, safe=f"{punctuation} ", errors="surrogateescape")[:_TAG_LENGTH]


def process_title(sweep: str, trials: list[str], rank: int | None, usage: dict[str, float]) -> str:
    """The dashboard shows only the first word of a worker's title, and measures only the worker itself."""
    more = [f"{len(trials) - _NAMED_TRIALS}more"] if len(trials) > _NAMED_TRIALS else []
    parts = [f"ray::{sweep}", "+".join([*trials[:_NAMED_TRIALS], *more]) or "idle"]
    parts += [] if rank is None else [f"rank{rank}"]
    used = (
        f"(cpu:{usage['cpu_percent']:.0f}%,memory:{size(usage['memory_bytes']).replace(' ', '')})"
        if usage
        else ""
    )
    return "/".join(parts).replace(" ", "_") + used


class Dashboard:
    """`trials` gives each running trial's process id. A fault in Ray's metrics never reaches the worker."""

    def __init__(self, sweep: str, rank: int | None, trials: Callable[[], dict[str, int | None]]) -> None:
        self._sweep, self._rank, self._trials, self._has_warned = as_tag(sweep), rank, trials, False
        self._gauges: dict[str, Gauge] = {}
        try:
            for name, text in _MEANINGS.items():
                self._gauges[name] = Gauge(f"raytrain_{name}", text, ("sweep", "trial"))
        except Exception as error:
            self._warn(error)
        # Each trial's entry is replaced whole, since another thread reads it.
        self._latest: dict[str, dict[str, float]] = {}
        # Each process object remembers its CPU time at the last look.
        self._processes: dict[int, psutil.Process] = {}
        threading.Thread(target=self._keep_current, daemon=True).start()

    def update(self, trial_id: str, result: WorkerResult) -> None:
        values = self._latest.get(trial_id, {}) | {"step": result.step}
        if result.total_steps:
            values["nan_resets"] = len(result.reset_steps)
        if result.evaluation:
            values["objective"] = result.evaluation.objective
        self._latest[trial_id] = values
        self._publish(trial_id, values)

    def _keep_current(self) -> None:
        """Ray drops a value that is not set again within seconds, and evaluations may be hours apart."""
        while True:
            time.sleep(_REFRESH_SECONDS)
            self.refresh()

    def refresh(self) -> None:
        trials, before, self._processes = self._trials(), self._processes, {}
        usages = {pid: self._usage(pid, before) for pid in set(trials.values()) if pid}
        for trial_id in self._latest.keys() - trials.keys():
            del self._latest[trial_id]
        for trial_id, pid in trials.items() if not self._rank else ():
            self._publish(trial_id, self._latest.get(trial_id, {}) | usages.get(pid or 0, {}))
        total = {
            name: sum(usage[name] for usage in usages.values()) for name in next(iter(usages.values()), {})
        }
        ray_compat.set_process_title(process_title(self._sweep, sorted(trials), self._rank, total))

    def _usage(self, pid: int, before: dict[int, psutil.Process]) -> dict[str, float]:
        """With the processes that it has started, such as loader workers."""
        usage = {"cpu_percent": 0.0, "memory_bytes": 0.0}
        with suppress(psutil.Error):
            for found in [main := psutil.Process(pid), *main.children(recursive=True)]:
                process = self._processes[found.pid] = before.get(found.pid, found)
                usage["cpu_percent"] += process.cpu_percent()
                usage["memory_bytes"] += process.memory_info().rss
        return usage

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
