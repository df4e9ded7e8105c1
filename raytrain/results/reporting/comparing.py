"""Trials side by side after equally long training, since one that was stopped is worse by being shorter."""

from dataclasses import dataclass
from typing import Any

from raytrain.config.schema import DECAY
from raytrain.results.record import Axis, Record, Trial
from raytrain.results.tables import values_in
from raytrain.training.orders import Evaluation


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


def has_clones(record: Record) -> bool:
    return any(len(trial.phases) > 1 for trial in record.trials)


def all_axes(record: Record) -> dict[str, Axis]:
    """The swept keys, and the decays that every trial tracks."""
    return record.setup.space | ({DECAY: record.setup.decays} if record.setup.decays else {})


def starting_values(record: Record) -> dict[str, dict[str, Any]]:
    """By trial id, the values that it was drawn with."""
    return {trial.id: values_in(record, trial.phases[0]) for trial in record.trials}


def comparisons(record: Record) -> list[Comparison]:
    """Up to two: at the last evaluation that all trials reached, and among those that ran to the end.

    A clone's score is partly its donor's, so a population is only compared before the first cloning.
    """
    values, cost = starting_values(record), record.setup.objective.cost
    own = {trial.id: [e for e in trial.evaluations if e.phase == 0] for trial in record.trials}
    diverged = [trial for trial in record.trials if trial.status == "diverged" and len(trial.phases) == 1]
    completed = [] if has_clones(record) else [t for t in record.trials if t.status == "completed"]
    cut_short = [t for t in record.trials if t.status == "stopped" or len(t.phases) > 1]
    if not completed and not cut_short:
        cut_short = [trial for trial in record.trials if trial.status == "running"]
    found = []
    if number := min((own[trial.id][-1].number for trial in cut_short if own[trial.id]), default=0):
        points, steps = [], set()
        for trial in record.trials:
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


def ancestry(record: Record, trial: Trial) -> list[tuple[Trial, Evaluation]]:
    """The evaluations of the line that holds a trial's best weights, through its donors, oldest first."""
    by_id = {other.id: other for other in record.trials}
    line: list[tuple[Trial, Evaluation]] = []
    index, until = trial.best.phase if trial.best else 0, float("inf")
    while True:
        line[:0] = [(trial, e) for e in trial.evaluations if e.phase == index and e.step <= until]
        phase = trial.phases[index]
        lent = [e for e in by_id[phase.donor].evaluations if e.step == phase.step] if phase.donor else []
        if not (lent and phase.donor and phase.step < until):
            return line
        trial, index, until = by_id[phase.donor], lent[0].phase, phase.step
