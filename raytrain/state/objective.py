"""What a sweep searches for: a metric, perhaps further ones, and limits on others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from raytrain.errors import InputError, suggest
from raytrain.formatting import setting

Metrics = Mapping[str, float | None]
# How far the constraints are missed, and then the first objective's cost. Lower is better.
RankKey = tuple[float, float]
BEST_POSSIBLE, WORST_POSSIBLE = (-math.inf, -math.inf), (math.inf, math.inf)


@dataclass(frozen=True)
class Constraint:
    metric: str
    relation: Literal["<=", "<", ">=", ">"]
    limit: float

    def __str__(self) -> str:
        return f"{self.metric} {self.relation} {setting(self.limit)}"

    def violation(self, value: float | None) -> float:
        """0 if it is met, and else the excess as a share of the limit."""
        if value is None or not math.isfinite(value):
            return math.inf
        excess = value - self.limit if "<" in self.relation else self.limit - value
        if excess < 0 or (excess == 0 and "=" in self.relation):
            return 0.0
        return max(excess / (abs(self.limit) or 1), math.ulp(0))


@dataclass(frozen=True)
class Objective:
    """`metric` chooses a trial's best weights and the winner, among those that meet the constraints."""

    metric: str
    mode: str
    others: list["Objective"] = field(default_factory=list)
    constraints: list[Constraint] = field(default_factory=list)

    def __str__(self) -> str:
        goals = " and ".join(f"the {'lowest' if o.mode == 'min' else 'highest'} {o.metric}" for o in self.all)
        return f"{goals}, with {self.limits}" if self.constraints else goals

    @property
    def all(self) -> list["Objective"]:
        return [self, *self.others]

    @property
    def limits(self) -> str:
        return " and ".join(map(str, self.constraints))

    @property
    def metrics(self) -> list[str]:
        """Every metric that it needs."""
        return list(dict.fromkeys([*(o.metric for o in self.all), *(c.metric for c in self.constraints)]))

    @property
    def is_compound(self) -> bool:
        return bool(self.others or self.constraints)

    def role_of(self, metric: str) -> str:
        return "objective" if any(each.metric == metric for each in self.all) else "constraint"

    def read(self, metrics: Metrics) -> float | None:
        for name in self.metrics:
            if name not in metrics:
                raise InputError(
                    f"the {self.role_of(name)} '{name}' is not a metric: {suggest(name, metrics)}"
                )
        return metrics[self.metric]

    def cost(self, value: float | None) -> float:
        """Lower is better, and what is missing or not finite comes last."""
        if value is None or not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value

    def costs(self, metrics: Metrics) -> list[float]:
        return [each.cost(metrics.get(each.metric)) for each in self.all]

    def rank_key(self, metrics: Metrics) -> RankKey:
        costs = self.costs(metrics)
        if math.inf in costs:
            return math.inf, costs[0]
        return sum(each.violation(metrics.get(each.metric)) for each in self.constraints), costs[0]

    def is_met(self, metrics: Metrics) -> bool:
        """Whether every objective has a value, and every constraint holds."""
        return not self.rank_key(metrics)[0]

    def best_of(self, scores: Mapping[str, Metrics], names: Sequence[str] = ()) -> str:
        """The best of these weight sets, or of all."""
        return min(names or scores, key=lambda name: self.rank_key(scores[name]))
