"""Compares trials after equally long training, since a stopped trial scores worse just by being shorter."""

from dataclasses import dataclass, replace
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.reporting.scales import Scale
from raytrain.reporting.status import trial_status
from raytrain.state.spec import Axis
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import ConfigSegment, Evaluation, Trial, score_of


@dataclass(frozen=True)
class Point:
    """A trial in a comparison."""

    trial: Trial
    # A swept key's value is None if the key was inactive.
    values: dict[str, Any]
    # This is the score up to the comparison, or None if the trial diverged before it.
    evaluation: Evaluation | None

    @property
    def objective(self) -> float | None:
        return self.evaluation.objective if self.evaluation else None


@dataclass(frozen=True)
class Comparison:
    """Trials that had trained equally long `when` they are compared, such as "by step 180"."""

    when: str
    points: list[Point]
    proxy: int | None = None

    @property
    def scored(self) -> list[Point]:
        return [point for point in self.points if point.evaluation]


def is_learning_rate(key: str) -> bool:
    return key.startswith("optim.") and key.endswith(".lr")


def has_clones(state: SweepState) -> bool:
    return any(len(trial.segments) > 1 for trial in state.trials)


def all_axes(state: SweepState) -> dict[str, Axis]:
    """The swept keys, and the decays that every trial tracks."""
    return state.spec.space | ({DECAY: state.spec.decays} if state.spec.decays else {})


def starting_values(state: SweepState) -> dict[str, dict[str, Any]]:
    """The values that each trial was sampled with, by its id."""
    return {trial.id: state.swept_values_of(trial.segments[0]) for trial in state.trials}


def key_scales(state: SweepState) -> dict[str, Scale]:
    """For each swept key, a scale with a place for every value that a trial has had."""
    rows = list(starting_values(state).values())
    if has_clones(state):
        rows += [segment.params for trial in state.trials for segment in trial.segments]
    return {key: Scale(key, axis, [row.get(key) for row in rows]) for key, axis in state.spec.space.items()}


def comparisons(state: SweepState, proxy: int | None = None) -> list[Comparison]:
    """Compare a size's trials at the last evaluation that they reached, and the completed ones at the end.

    A clone's score is partly its parent's, so a population is only compared before the first cloning.
    """
    values, trials = starting_values(state), state.at_size(proxy)
    # A trial that misses a constraint is compared by its objective all the same.
    objective = replace(state.spec.curve_objective, others=[], constraints=[])
    own = {trial.id: [e for e in trial.curve if e.segment == 0] for trial in trials}
    diverged = [trial for trial in trials if trial.status == "diverged" and len(trial.segments) == 1]
    completed = [] if has_clones(state) else [t for t in trials if t.status == "completed"]
    cut_short = [t for t in trials if trial_status(state, t) in ("stopped", "paused") or len(t.segments) > 1]
    if not completed and not cut_short:
        cut_short = [trial for trial in trials if trial.status == "running"]
    found = []
    if number := min((own[trial.id][-1].number for trial in cut_short if own[trial.id]), default=0):
        points, steps = [], set()
        for trial in trials:
            if own[trial.id] and own[trial.id][-1].number >= number:
                so_far = [e for e in own[trial.id] if e.number <= number] or own[trial.id][:1]
                points.append(Point(trial, values[trial.id], score_of(so_far, objective)))
                steps.add(so_far[-1].step)
        reached = {point.trial.id for point in points}
        points += [Point(trial, values[trial.id], None) for trial in diverged if trial.id not in reached]
        when = f"by {state.spec.step_name} {min(steps)}" if len(steps) == 1 else f"by evaluation {number}"
        found.append(Comparison(when, points, proxy))
    if completed or (diverged and not found):
        points = [Point(trial, values[trial.id], trial.best) for trial in completed]
        points += [Point(trial, values[trial.id], None) for trial in diverged]
        found.append(Comparison("at the end", points, proxy))
    return found


def cloned_from(state: SweepState, segment: ConfigSegment) -> tuple[Trial, Evaluation] | None:
    """The parent trial, and its evaluation of the weights that this segment began with."""
    if not segment.parent_trial:
        return None
    parents = (trial for trial in state.trials if trial.id == segment.parent_trial)
    return next(((t, e) for t in parents for e in t.evaluations if e.step == segment.step), None)


def ancestry(state: SweepState, trial: Trial) -> list[tuple[Trial, Evaluation]]:
    """The evaluations that led to a trial's best weights, with those of its parents, oldest first."""
    line: list[tuple[Trial, Evaluation]] = []
    index, until = trial.best.segment if trial.best else 0, float("inf")
    while True:
        line[:0] = [(trial, e) for e in trial.evaluations if e.segment == index and e.step <= until]
        source = cloned_from(state, trial.segments[index])
        if not source or trial.segments[index].step >= until:
            return line
        trial, evaluation = source
        index, until = evaluation.segment, evaluation.step
