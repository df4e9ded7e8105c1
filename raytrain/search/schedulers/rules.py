"""Where a scheduler decides and what that costs, for people to read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, takewhile

from raytrain.trainables.protocol import PreflightResult

# The clocks in a result: evaluations, steps, and seconds of worker time.
EVALUATIONS, STEPS, SECONDS = "training_iteration", "step", "time_total_s"
# Some schedulers decide at every evaluation, of which a run may have billions.
LISTED_RUNGS = 10_000
STOPS = "a trial that lags at {} is stopped for good; none pauses"


@dataclass(frozen=True)
class Rules:
    """For the preview, the dry run's quote, the report and the check of a resume."""

    # A sentence, with {} for the rungs.
    text: str
    clock: str = EVALUATIONS
    # The scheduler decides at these times, in rising order. None means that they are unknown.
    times: Sequence[float] | None = ()
    # At each rung, this share of the trials goes on.
    shares: Sequence[float] = ()
    # Each of Hyperband's brackets starts with so many trials.
    bracket_sizes: Sequence[int] = ()
    # At most this many trials are paused at one rung.
    paused_per_rung: float = 0

    def rungs(self, run: PreflightResult) -> list[int] | None:
        """The steps of the evaluations at which it decides."""
        if self.times is None or not run.total_steps:
            return None
        per_evaluation = 1 if self.clock == EVALUATIONS else run.eval_every_steps
        numbers = (max(math.ceil(time / per_evaluation), 1) for time in islice(self.times, LISTED_RUNGS))
        return sorted({n * run.eval_every_steps for n in takewhile(lambda n: n < run.evaluations, numbers)})

    def explained(self, rungs: list[int] | None) -> str:
        if rungs is None and self.times:
            # The run's length is unknown.
            times = [f"{time:g}" for time in islice(self.times, 5)]
            unit = "reports" if self.clock == EVALUATIONS else "steps"
            return self.text.format(f"{unit} {', '.join(times[:4])}{' and so on' if times[4:] else ''}")
        if self.times is None:
            return self.text.format("a ninth and a third of their run")
        if not rungs:
            return "every trial runs to the end" if "{}" in self.text else self.text
        last = str(rungs[-1]) if len(rungs) < LISTED_RUNGS else "and so on"
        shown = [*map(str, rungs[:3]), "...", last] if len(rungs) > 8 else map(str, rungs)
        return self.text.format(f"{'steps' if len(rungs) > 1 else 'step'} {', '.join(shown)}")

    def expected_trainings(self, rungs: list[int], steps: int, trials: int) -> float:
        """The work in full trainings, if trials come in random order and rank alike at every rung."""
        if sizes := self.bracket_sizes:
            # Every bracket costs about as much as the first, whose trials all run to the end.
            return min(trials, 1 + sizes[0] * max(1, (trials - 1) * len(sizes) / sum(sizes)))
        alive, work, reached = trials - 1.0, 1.0, 0
        for rung, share in zip(rungs, self.shares, strict=False):
            work += alive * (rung - reached) / steps
            # Some trials that got through are overtaken later, so more than the share get through.
            alive, reached = min(alive, alive * share + 1), rung
        return work + alive * (steps - reached) / steps
