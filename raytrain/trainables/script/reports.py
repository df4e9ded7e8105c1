"""What a script reports, turned into a bounded number of evaluations."""

import json
import math
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from raytrain.state.trial import RAW, Evaluation, Objective, finite_or_none

# The keys under which scripts, Lightning and Hugging Face log the step.
_STEP_KEYS = ("step", "trainer/global_step", "train/global_step", "global_step")
# Up to twice this many reports are evaluations. From there on, so many for each doubling of their count.
_PER_DOUBLING = 64
_MOST_METRICS = 200
_READ_BYTES = 2**20


class Reports:
    """Each report of the objective is an evaluation, with the other metrics that have come since the last."""

    def __init__(self, objective: Objective) -> None:
        self._objective, self._count = objective, 0
        self.evaluations: deque[Evaluation] = deque()
        # The best of the reports that are not kept one by one.
        self._waiting: Evaluation | None = None
        self._others: dict[str, float] = {}
        # By name, whether it was a number.
        self.names: dict[str, bool] = {}
        self.step, self.has_objective = 0, False
        self.divergence: str | None = None

    def add(self, metrics: Mapping[str, float | None], step: float | None = None) -> None:
        for name, value in metrics.items():
            if name in self.names or len(self.names) < _MOST_METRICS or name == self._objective.metric:
                self.names[name] = value is not None
                self._others |= {} if value is None else {name: value}
        if (value := metrics.get(self._objective.metric)) is None or self.divergence:
            return
        given = (each for each in (step, *map(metrics.get, _STEP_KEYS)) if each is not None)
        step = next((each for each in given if abs(each) < 2**62), None)
        # A score at step 0 is often that of an untrained model, which a scheduler must not judge.
        self._count += step != 0 or self.has_objective
        self.step, self.has_objective = self._count if step is None else int(step), True
        if not math.isfinite(value):
            self.divergence = f"{self._objective.metric} is {value} at step {self.step}"
            return self.flush()
        cost, others, self._others = self._objective.cost, self._others, {}
        if not self._waiting or cost(value) < cost(self._waiting.objective):
            self._waiting = Evaluation(self.step, 0, {RAW: finite_or_none(others)}, RAW, value, {})
        if self._count % 2 ** max((self._count // _PER_DOUBLING).bit_length() - 1, 0) == 0:
            self.flush()

    def flush(self) -> None:
        if kept := self._waiting:
            self.evaluations.append(Evaluation(kept.step, self._count, kept.scores, RAW, kept.objective, {}))
        self._waiting = None


class ReportsFile:
    """The lines that `raytrain.recording.report` appends in the script's processes."""

    def __init__(self, path: Path, reports: Reports | None, objective: Objective) -> None:
        """Without `reports`, the metrics are not wanted."""
        self._file, self._reports, self._metric = path.open("a+b", buffering=0), reports, objective.metric
        self._rest, self._latest = b"", math.nan
        self._final: dict[str, float | None] = {}
        self._is_returned = self.has_read_config = False

    def read(self) -> bool:
        """False if there was nothing new."""
        chunk = self._file.read(_READ_BYTES)
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for kind, metrics, step in map(json.loads, lines):
            self.has_read_config |= kind == "config"
            if kind in ("final", "returned"):
                self._final, self._is_returned = self._final | metrics, kind == "returned"
            elif self._reports:
                self._reports.add(metrics, step)
                self._latest = metrics.get(self._metric, self._latest)
        return bool(chunk)

    def finish(self) -> None:
        """A W&B summary counts if nothing was logged. A return value does, unless it was just logged."""
        while self.read():
            continue
        if reports := self._reports:
            if not reports.has_objective:
                reports.add(self._final)
            elif self._is_returned and self._final.get(self._metric) != self._latest:
                reports.add(self._final, reports.step)

    def close(self) -> None:
        self._file.close()
