"""Trials side by side after equally long training, since one that was stopped is worse by being shorter."""

from dataclasses import dataclass
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.state.sweep_state import Axis, SweepState
from raytrain.state.tables import values_in
from raytrain.state.trial import Evaluation, Trial


@dataclass(frozen=True)
class Point:
    trial: Trial
    # By swept key. None where the key was inactive.
    values: dict[str, Any]
    # The best one up to the comparison. None for a trial that diverged before it.
    evaluation: Evaluation | None

    @property
    def objective(self) -> float | None:
        return self.evaluation.objective if self.evaluation else None


@dataclass(frozen=True)
class Comparison:
    # Such as "by step 180".
    when: str
    points: list[Point]
    is_full_length: bool = False

    @property
    def scored(self) -> list[Point]:
        return [point for point in self.points if point.evaluation]


def is_rate(key: str) -> bool:
    return key.startswith("optim.") and key.endswith(".lr")


def has_clones(state: SweepState) -> bool:
    return any(len(trial.segments) > 1 for trial in state.trials)


def all_axes(state: SweepState) -> dict[str, Axis]:
    """The swept keys, and the decays that every trial tracks."""
    return state.spec.space | ({DECAY: state.spec.decays} if state.spec.decays else {})


def starting_values(state: SweepState) -> dict[str, dict[str, Any]]:
    """By trial id, the values that it was drawn with."""
    return {trial.id: values_in(state, trial.segments[0]) for trial in state.trials}


def comparisons(state: SweepState) -> list[Comparison]:
    """Up to two: at the last evaluation that all trials reached, and among those that ran to the end.

    A clone's score is partly its donor's, so a population is only compared before the first cloning.
    """
    values, cost = starting_values(state), state.spec.objective.cost
    own = {trial.id: [e for e in trial.evaluations if e.segment == 0] for trial in state.trials}
    diverged = [trial for trial in state.trials if trial.status == "diverged" and len(trial.segments) == 1]
    completed = [] if has_clones(state) else [t for t in state.trials if t.status == "completed"]
    cut_short = [t for t in state.trials if t.status == "stopped" or len(t.segments) > 1]
    if not completed and not cut_short:
        cut_short = [trial for trial in state.trials if trial.status == "running"]
    found = []
    if number := min((own[trial.id][-1].number for trial in cut_short if own[trial.id]), default=0):
        points, steps = [], set()
        for trial in state.trials:
            if own[trial.id] and own[trial.id][-1].number >= number:
                so_far = [e for e in own[trial.id] if e.number <= number] or own[trial.id][:1]
                points.append(Point(trial, values[trial.id], min(so_far, key=lambda e: cost(e.objective))))
                steps.add(so_far[-1].step)
        reached = {point.trial.id for point in points}
        points += [Point(trial, values[trial.id], None) for trial in diverged if trial.id not in reached]
        found.append(
            Comparison(f"by step {min(steps)}" if len(steps) == 1 else f"by evaluation {number}", points)
        )
    if completed or (diverged and not found):
        points = [Point(trial, values[trial.id], trial.best) for trial in completed]
        points += [Point(trial, values[trial.id], None) for trial in diverged]
        found.append(Comparison("at full length", points, is_full_length=True))
    return found


def ancestry(state: SweepState, trial: Trial) -> list[tuple[Trial, Evaluation]]:
    """The evaluations of the line that holds a trial's best weights, through its donors, oldest first."""
    by_id = {other.id: other for other in state.trials}
    line: list[tuple[Trial, Evaluation]] = []
    index, until = trial.best.segment if trial.best else 0, float("inf")
    while True:
        line[:0] = [(trial, e) for e in trial.evaluations if e.segment == index and e.step <= until]
        segment = trial.segments[index]
        pinned_checkpoint = (
            [e for e in by_id[segment.parent_trial].evaluations if e.step == segment.step]
            if segment.parent_trial
            else []
        )
        if not (pinned_checkpoint and segment.parent_trial and segment.step < until):
            return line
        trial, index, until = by_id[segment.parent_trial], pinned_checkpoint[0].segment, segment.step
