"""What a sweep searches for: a metric, perhaps further ones, and limits on others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from raytrain.config.typed import is_number, plain
from raytrain.errors import InputError, require, suggest
from raytrain.formatting import setting

Metrics = Mapping[str, float | None]
# Scores rank by how far they miss the constraints, and then by the first objective's cost. Lower is better.
RankKey = tuple[float, float]
BEST_POSSIBLE, WORST_POSSIBLE = (-math.inf, -math.inf), (math.inf, math.inf)
ScoreRule = Literal["last", "best", "mean"]
SCORE_RULES: tuple[ScoreRule, ...] = get_args(ScoreRule)
RELATIONS = ("<=", "<", ">=", ">")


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
    others: "list[Objective]" = field(default_factory=list)
    constraints: list[Constraint] = field(default_factory=list)
    # Which of a trial's evaluations is its score.
    score: ScoreRule = "best"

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


def objectives_of(given: Any) -> list[Objective]:
    """From one pair, or a list of them."""
    is_list = isinstance(given, tuple | list) and given and isinstance(given[0], tuple | list)
    found: list[Objective] = []
    for pair in given if is_list else [given]:
        is_pair = isinstance(pair, tuple | list) and len(pair) == 2
        require(is_pair, f'objective must be (metric, "min" or "max"), or a list of such, got {given!r}')
        metric, mode = pair
        require(
            metric and isinstance(metric, str), f"the objective needs the name of a metric, got {metric!r}"
        )
        require(mode in ("min", "max"), f"the objective's mode must be min or max, got {mode!r}")
        require(all(each.metric != metric for each in found), f"the objective names {metric} twice")
        found.append(Objective(metric, mode))
    return found


def constraints_of(given: Any) -> list[Constraint]:
    example = '{"latency": ("<=", 5)}'
    require(isinstance(given, Mapping), f"constraints must be a dict such as {example}, got {given!r:.60}")
    found = []
    for metric, pair in plain(given).items():
        is_valid = isinstance(pair, list) and len(pair) == 2 and pair[0] in RELATIONS and is_number(pair[1])
        require(
            is_valid and isinstance(metric, str) and math.isfinite(pair[1]),
            f"the constraint on {metric} needs one of {', '.join(RELATIONS)} and a number, as in {example}, "
            f"got {given[metric]!r:.60}",
        )
        found.append(Constraint(metric, pair[0], float(pair[1])))
    return found
