"""What a script reports, turned into a bounded number of evaluations."""

import json
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from raytrain.state.objective import Objective
from raytrain.state.trial import RAW, Evaluation, Numbers, finite_or_none

# The keys under which scripts, Lightning and Hugging Face log the step.
_STEP_KEYS = ("step", "trainer/global_step", "train/global_step", "global_step")
# Up to twice this many reports are evaluations. From there on, so many for each doubling of their count.
_PER_DOUBLING = 64
_MOST_METRICS = 200
_READ_BYTES = 2**20


class Reports:
    """Each report of the objective is an evaluation, with the other metrics that belong to it.

    Those are the ones that have come since the evaluation before, and those that follow and have the same
    step. Without a step, a report that follows belongs to it if it has none of that report's metrics yet.
    """

    def __init__(self, objective: Objective) -> None:
        self._objective, self._needed, self._count = objective, objective.metrics, 0
        self.evaluations: deque[Evaluation] = deque()
        # The latest report of the objective. It stays open while it lacks a metric that the sweep needs.
        self._latest: Evaluation | None = None
        self._latest_step: float | None = None
        self._is_open = False
        # The best of the reports that are not kept one by one.
        self._waiting: Evaluation | None = None
        self._others: Numbers = {}
        # The last value of each needed metric, which holds until there is another.
        self._standing_values: Numbers = {}
        # The evaluation that was taken last, and how many metrics it had then.
        self._taken: Evaluation | None = None
        self._taken_count = 0
        # Each reported name maps to whether its value was a number.
        self.names: dict[str, bool] = {}
        self.step, self.best = 0, math.nan
        self.divergence: str | None = None
        self.warnings: list[str] = []

    @property
    def has_objective(self) -> bool:
        return bool(self._latest or self.divergence)

    def add(self, metrics: Mapping[str, float | None], step: float | None = None) -> None:
        for name, value in metrics.items():
            if name in self.names or len(self.names) < _MOST_METRICS or name in self._needed:
                self.names[name] = value is not None
        numbers = {name: v for name, v in metrics.items() if v is not None and name in self.names}
        given = (each for each in (step, *map(metrics.get, _STEP_KEYS)) if each is not None)
        step = next((each for each in given if abs(each) < 2**62), None)
        if self.divergence:
            return
        if self._objective.metric in numbers:
            self._evaluate(numbers, step)
        elif self._latest and self._belongs_to(self._latest, numbers, step):
            self._latest.metrics.update(finite_or_none(numbers) | self._latest.metrics)
        else:
            self._others |= finite_or_none(numbers)
        if self._latest and self._latest.metrics.keys() >= set(self._needed):
            self._close()

    def _belongs_to(self, latest: Evaluation, numbers: Mapping[str, float], step: float | None) -> bool:
        if step is not None and self._latest_step is not None:
            return step == self._latest_step
        return latest.metrics.keys().isdisjoint(numbers.keys() - set(_STEP_KEYS))

    def _evaluate(self, numbers: Mapping[str, float], step: float | None) -> None:
        self._close()
        value, cost = numbers[self._objective.metric], self._objective.cost
        # A score at step 0 is often that of an untrained model, which a scheduler must not judge.
        self._count += step != 0 or self.has_objective
        self.step = self._count if step is None else int(step)
        if not math.isfinite(value):
            self.divergence = f"{self._objective.metric} is {value} at step {self.step}"
            return self._flush()
        metrics, self._others = self._others | finite_or_none(numbers), {}
        self._latest = Evaluation(self.step, self._count, {RAW: metrics}, RAW, value, {})
        self._latest_step, self._is_open, self.best = step, True, min(self.best, value, key=cost)

    def _close(self) -> None:
        if not (self._is_open and (latest := self._latest)):
            return
        metrics, rank_key, self._is_open = latest.metrics, self._objective.rank_key, False
        self._standing_values |= {name: metrics[name] for name in self._needed if name in metrics}
        metrics.update(self._standing_values)
        if not self._waiting or rank_key(metrics) < rank_key(self._waiting.metrics):
            self._waiting = latest
        if self._count % 2 ** max((self._count // _PER_DOUBLING).bit_length() - 1, 0) == 0:
            self._flush()

    def _flush(self) -> None:
        if self._waiting:
            self.evaluations.append(replace(self._waiting, number=self._count))
        self._waiting = None

    def finish(self) -> None:
        """What has come after the last evaluation joins that."""
        if self._latest:
            self._latest.metrics.update(self._others | self._latest.metrics)
        self._close()
        self._flush()

    def take(self) -> Evaluation:
        self._taken = self.evaluations.popleft()
        return self._copy_of(self._taken)

    def amendment(self) -> Evaluation | None:
        """The evaluation that was taken last, if it has got more metrics since."""
        taken = self._taken
        return self._copy_of(taken) if taken and len(taken.metrics) > self._taken_count else None

    def _copy_of(self, taken: Evaluation) -> Evaluation:
        self._taken_count = len(taken.metrics)
        return replace(taken, scores={RAW: dict(taken.metrics)})


class ReportsFile:
    """The lines that `raytrain.recording.report` appends in the script's processes."""

    def __init__(self, path: Path, reports: Reports | None, objective: Objective) -> None:
        """Without `reports`, the metrics are not wanted."""
        self._file, self._reports, self._objective = path.open("a+b", buffering=0), reports, objective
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
            elif self._reports and metrics:
                self._reports.add(metrics, step)
                self._latest = metrics.get(self._objective.metric, self._latest)
        return bool(chunk)

    def finish(self) -> None:
        """A W&B summary counts if nothing was logged. A return value does, unless it was just logged."""
        while self.read():
            continue
        if not (reports := self._reports):
            return
        metric, cost = self._objective.metric, self._objective.cost
        if not reports.has_objective:
            return reports.add(self._final)
        returned = self._final.get(metric) if self._is_returned else None
        if returned is not None and cost(returned) > cost(reports.best):
            reports.warnings.append(
                f"the function has logged a better {metric} than it returns, and a trial scores its best. "
                "If only the returned value should count, as with folds, log under another name"
            )
        is_new = returned not in (None, self._latest)
        reports.add({name: v for name, v in self._final.items() if is_new or name != metric}, reports.step)

    def close(self) -> None:
        self._file.close()
