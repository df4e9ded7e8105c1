"""A trial's progress as Ray metrics, which Ray exports to Prometheus with the prefix `ray_`."""

import threading
import time

from ray.util.metrics import Gauge

from raytrain.state.messages import WorkerResult

_MEANINGS = {"objective": "The latest objective", "step": "Steps done", "nan_resets": "NaN resets so far"}
_REFRESH_SECONDS = 1.0


class Gauges:
    def __init__(self, sweep: str) -> None:
        self._gauges = {
            name: Gauge(f"raytrain_{name}", text, ("sweep", "trial")).set_default_tags({"sweep": sweep})
            for name, text in _MEANINGS.items()
        }
        # The trial and its values, which are replaced together since another thread reads them.
        self._latest: tuple[str, dict[str, float]] = "", {}
        threading.Thread(target=self._refresh, daemon=True).start()

    def update(self, trial_id: str, result: WorkerResult) -> None:
        values = dict(self._latest[1]) if trial_id == self._latest[0] else {}
        values |= {"step": result.step, "nan_resets": len(result.reset_steps)}
        if result.evaluation:
            values["objective"] = result.evaluation.objective
        self._latest = trial_id, values
        self._publish()

    def _refresh(self) -> None:
        """Ray drops a value that is not set again within seconds, and evaluations may be hours apart."""
        while True:
            time.sleep(_REFRESH_SECONDS)
            self._publish()

    def _publish(self) -> None:
        trial_id, values = self._latest
        for name, value in values.items():
            self._gauges[name].set(value, {"trial": trial_id})
