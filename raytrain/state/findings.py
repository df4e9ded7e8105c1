"""What follows the search: the confirmation, the test scores and the post-hoc averages."""

from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain.state.objective import Objective
from raytrain.state.trial import Numbers, SnapshotRef

# The fewest that give a useful interval.
CONFIRMING_SEEDS = 5
# Beyond this residual, a rebuilt average only resembles the one that was asked for.
ROUGH_RESIDUAL = 0.2


@dataclass
class Contender:
    """A finalist's objective on each fresh seed. None where that run diverged, failed or missed a limit."""

    trial_id: str
    objectives: list[float | None]
    mean: float | None = None
    deviation: float | None = None
    # The gain is how much better than the baseline the finalist is on average.
    gain: float | None = None
    interval: list[float] | None = None
    # The weight sets that count, if decays are swept.
    weight_sets: list[str] = field(default_factory=list)


@dataclass
class Confirmation:
    seeds: list[int]
    contenders: list[Contender]
    chosen: str
    verdict: Literal["better", "tie", "baseline", "unknown"]
    # A futile one has ended as its first runs repeated their trials' scores, so some contenders have no runs.
    is_futile: bool = False

    @property
    def is_seedless(self) -> bool:
        """Whether the seeds have changed no score, so that nothing is confirmed."""
        return self.is_futile or all(
            len(set(c.objectives)) == 1 and c.mean is not None for c in self.contenders
        )

    @property
    def chosen_contender(self) -> Contender:
        """The baseline may contend twice: first as it is written, and then with a swept decay."""
        named = [each for each in self.contenders if each.trial_id == self.chosen]
        return named[0 if self.verdict == "baseline" else -1]


@dataclass
class TestResult:
    """The winner's score on the test split and its figures, for the file named in `weights`."""

    weights: str
    test: Numbers | None = None
    figures: dict[str, str] = field(default_factory=dict)
    input_spec: Any = None
    # The validation metrics once more, in a clean state. None where that was not done.
    val: Numbers | None = None


@dataclass
class ScoredAverage:
    weights: str
    # The standard deviation of its profile, as a share of the run.
    width: float
    # The residual is that of the fit which has rebuilt the average, or 0 if the average was tracked.
    residual: float
    val: Numbers

    @property
    def is_rough(self) -> bool:
        return self.residual > ROUGH_RESIDUAL


@dataclass
class Refinement:
    """Averages of many lengths at the winner's last kept step."""

    snapshot: SnapshotRef
    averages: list[ScoredAverage]
    # The best average is tested only if it has beaten the winner.
    result: TestResult | None = None

    def best(self, objective: Objective) -> ScoredAverage:
        return min(self.averages, key=lambda average: objective.rank_key(average.val))
