"""What a script logs and returns: the lines that `raytrain.recording.report` appends in its processes."""

import json
import math
from fnmatch import fnmatchcase
from pathlib import Path

from raytrain.state.trial import Numbers
from raytrain.trainables.script.reports import Reports

_READ_BYTES = 2**20


class ReportsFile:
    def __init__(
        self, path: Path, reports: Reports, counts_logs: bool, follows_summary: bool = False
    ) -> None:
        """With `follows_summary`, the last evaluation is what the summary of a W&B run would hold."""
        self._file, self._reports, self._rest = path.open("a+b", buffering=0), reports, b""
        self._metric, self._counts_logs = reports.objective.metric, counts_logs
        self._follows_summary = follows_summary
        # `define_metric` may have the summary hold a logged metric's min, max or mean.
        self._summed_up: tuple[str, str] | None = None
        self._latest: float | None = None
        self._final: Numbers = {}
        self._is_returned = self.has_read_config = False

    def read(self) -> bool:
        """False if there was nothing new."""
        chunk = self._file.read(_READ_BYTES)
        *lines, self._rest = (self._rest + chunk).split(b"\n")
        for kind, metrics, step in map(json.loads, lines):
            self.has_read_config |= kind == "config"
            if kind == "returned" or (kind == "final" and self._counts_logs):
                self._final, self._is_returned = self._final | metrics, kind == "returned"
            elif kind == "log" and self._counts_logs:
                self._log(metrics, step)
            elif kind.startswith("summary=") and self._follows_summary:
                self._define(next(iter(metrics)), kind.removeprefix("summary=").replace(" ", "").split(","))
        return bool(chunk)

    def _define(self, glob: str, rules: list[str]) -> None:
        """W&B names such a summary `loss.min`, but many sweep files just say `loss`."""
        mode, (name, _, rule) = self._reports.objective.mode, self._metric.rpartition(".")
        if rule in rules and fnmatchcase(name, glob):
            self._summed_up = name, mode if rule == "best" else rule
        elif fnmatchcase(self._metric, glob):
            self._summed_up = self._metric, mode if {mode, "best"} & set(rules) else rules[0]

    def _summary(self, value: float, rule: str) -> float:
        count, before = self._reports.memory.get("summary", (0, value))
        if math.isfinite(value):
            mean = before + (value - before) / (count + 1)
            value = {"min": min(before, value), "max": max(before, value), "mean": mean}.get(rule, value)
            self._reports.memory["summary"] = count + 1, value
        return value

    def _log(self, metrics: Numbers, step: float | None) -> None:
        if self._summed_up and (value := metrics.get(self._summed_up[0])) is not None:
            metrics[self._metric] = self._summary(value, self._summed_up[1])
        self._reports.add(metrics, step)
        if metrics.get(self._metric) is not None:
            self._latest = metrics[self._metric]
            self._final.pop(self._metric, None)

    def finish(self) -> None:
        """A returned value is the last evaluation. So is a summary that is followed, or all that there is."""
        while self.read():
            continue
        counts = self._is_returned or self._follows_summary or self._latest is None
        is_new = counts and self._final.get(self._metric) not in (None, self._latest)
        if self._reports.has_objective and not is_new:
            self._final.pop(self._metric, None)
        self._reports.conclude(self._final)

    def close(self) -> None:
        self._file.close()
