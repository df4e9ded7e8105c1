"""Everything that is known about a sweep. It is stored as one JSON file, from which all else follows."""

import copy
import json
import operator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from raytrain.config.trees import Tree, flatten, nest, value_at
from raytrain.state.findings import Confirmation, Refinement, TestResult
from raytrain.state.spec import SweepSpec
from raytrain.state.trial import ConfigSegment, Evaluation, Trial
from raytrain.storage.files import File

FORMAT_VERSION = 3
# This many of the best trials can be confirmed, and keep their weights for that.
FINALISTS = 3

SweepStatus = Literal["running", "interrupted", "out_of_time", "finished"]
Event = Literal["add", "no more", "start", "result", "reminder", "last result", "end"]


@dataclass
class SweepState:
    """The whole state of a sweep. The tables, `best/`, the report and W&B are derived from it."""

    id: str
    spec: SweepSpec
    status: SweepStatus = "running"
    trials: list[Trial] = field(default_factory=list)
    seed_runs: list[Trial] = field(default_factory=list)
    # The events are all that the scheduler and the searcher have seen, each with a trial's id. A resume
    # replays them.
    events: list[tuple[Event, str]] = field(default_factory=list)
    draws: int = 0
    # The trials that the scheduler had stopped, and that an audit has let go on.
    audited: list[str] = field(default_factory=list)
    # The trials that the user has added to those of the spec, and the trials and runs that they have stopped.
    added: list[str] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)
    # Each edit is a line on what was changed between commands.
    edits: list[str] = field(default_factory=list)
    # The changes of code and data that the user has accepted, which old scores do not reflect.
    accepted_changes: list[str] = field(default_factory=list)
    # The trials that a worker is on. Any other that is running is paused.
    in_training: list[str] = field(default_factory=list)
    # The error is what has ended the last command early, unless that was the user.
    error: str | None = None
    # A Unix time.
    started_at: float = 0.0
    wall_seconds: float = 0.0
    # The part of that in which the first workers were starting.
    idle_seconds: float = 0.0
    confirmation: Confirmation | None = None
    test_result: TestResult | None = None
    baseline_test: TestResult | None = None
    refinement: Refinement | None = None
    # Each file's name maps to the other files that it needs, by their roles.
    needs: dict[str, dict[str, str]] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "out_of_time")

    @property
    def planned_trials(self) -> int:
        return self.spec.trials + len(self.added)

    def with_seed_runs(self, names: list[str]) -> list[Trial]:
        """The trials and runs of these names, and the runs that repeat them on fresh seeds."""
        return [
            each for each in self.trials + self.seed_runs if each.id in names or each.source_trial in names
        ]

    @property
    def baseline(self) -> Trial | None:
        return self.trials[0] if self.trials and self.trials[0].is_baseline else None

    def baseline_best(self) -> Evaluation | None:
        """The baseline's best, as `train` would find it with the user's config."""
        baseline = self.baseline
        return baseline.best_among(self.spec.objective, self.spec.baseline_sets) if baseline else None

    def is_unchanged_baseline(self, trial: Trial) -> bool:
        """Whether it is the baseline, and no swept decay has done better than the config's own."""
        own = self.baseline_best() if trial.is_baseline else None
        return bool(own and self.spec.objective.rank_key(own.metrics) == trial.rank_key(self.spec.objective))

    def baseline_weights(self) -> str | None:
        if not (baseline := self.baseline):
            return None
        return baseline.weights if self.is_unchanged_baseline(baseline) else baseline.baseline_weights

    def baseline_test_result(self) -> TestResult | None:
        results = filter(None, [self.test_result, self.baseline_test])
        return next((result for result in results if result.weights == self.baseline_weights()), None)

    def at_size(self, proxy: int | None = None) -> list[Trial]:
        """The trials of a proxy, or by default those at full size. Scores compare only within a size."""
        return [trial for trial in self.trials if trial.proxy == proxy]

    def ranking(self, proxy: int | None = None) -> list[Trial]:
        """One size's trials that have an objective and meet the constraints, best first.

        Of equals the earlier leads, and those with a provisional score come last.
        """
        objective = self.spec.objective
        ranked = [trial for trial in self.at_size(proxy) if trial.objective is not None]
        if objective.is_compound:
            ranked = [trial for trial in ranked if trial.best and objective.is_met(trial.best.metrics)]
            ranked.sort(key=lambda trial: objective.costs(trial.best.metrics if trial.best else {}))
        else:
            ranked.sort(key=lambda trial: objective.cost(trial.objective))
        return sorted(ranked, key=self.is_provisional)

    def trial_at_target(self) -> Trial | None:
        """The best completed trial, if it has reached the target."""
        target, cost = self.spec.target, self.spec.objective.cost
        completed = [] if target is None else [t for t in self.ranking() if t.status == "completed"]
        return completed[0] if completed and cost(completed[0].objective) <= cost(target) else None

    def is_provisional(self, trial: Trial) -> bool:
        """A provisional score can win only if no trial has completed."""
        return trial.status != "completed" and not self.spec.early_scores_count

    def pareto_front(self, ranking: list[Trial] | None = None) -> list[Trial]:
        """The trials that no other matches in all objectives. By default, among those that have weights."""
        objective, front = self.spec.objective, list[tuple[Trial, list[float]]]()
        if not objective.others:
            return []
        for trial in [each for each in self.ranking() if each.weights] if ranking is None else ranking:
            if front and self.is_provisional(trial) > self.is_provisional(front[0][0]):
                break
            costs = objective.costs(trial.best.metrics if trial.best else {})
            if not any(all(map(operator.le, ahead, costs)) for _, ahead in front):
                front.append((trial, costs))
        return [trial for trial, _ in front]

    def candidates(self) -> list[Trial]:
        """The ended trials that still have their weights, best first."""
        return [trial for trial in self.ranking() if trial.status != "running" and trial.weights]

    def finalists(self) -> list[Trial]:
        """The best trials that differ from the baseline, and from each other, in more than the seed.

        A stopped trial counts only if it leads: a full-length repeat says little about its weights.
        """
        ended = self.candidates()
        seen, finalists = [_recipe(self.baseline)] if self.baseline else [], []
        for trial in ended:
            if (trial.status == "completed" or trial is ended[0]) and _recipe(trial) not in seen:
                seen.append(_recipe(trial))
                finalists.append(trial)
        return finalists[:FINALISTS]

    def test_result_of(self, trial: Trial | None) -> TestResult | None:
        """Of this trial's best weights, if they have been tested."""
        results = filter(None, [self.test_result, self.refinement.result if self.refinement else None])
        return next((result for result in results if trial and result.weights == trial.weights), None)

    def winners_refinement(self) -> Refinement | None:
        winner, found = self.winner(), self.refinement
        return found if winner and found and found.snapshot in winner.snapshots else None

    def refined(self) -> Trial | None:
        """The winner with the post-hoc average that has beaten it."""
        winner, found = self.winner(), self.winners_refinement()
        if not (winner and found and found.result):
            return None
        best, segment = found.best(self.spec.objective), len(winner.segments) - 1
        value = best.val[self.spec.objective.metric] or 0.0
        scored = Evaluation(
            found.snapshot.step, 0, {best.weights: best.val}, best.weights, value, {}, segment
        )
        return replace(winner, evaluations=[scored], best_index=0, weights=found.result.weights)

    def winner(self) -> Trial | None:
        if self.confirmation:
            chosen = next(trial for trial in self.trials if trial.id == self.confirmation.chosen)
            return self._without_swept_decay(chosen) if self.confirmation.verdict == "baseline" else chosen
        if not self.spec.is_sweep:
            # With nothing to rank it against, a run that went wrong late still has its best weights.
            return next((trial for trial in self.trials if trial.weights), None)
        return next((trial for trial in self.ranking() if trial.weights), None)

    def _without_swept_decay(self, trial: Trial) -> Trial:
        own = self.baseline_best()
        if not (trial.is_baseline and own and trial.baseline_weights) or self.is_unchanged_baseline(trial):
            return trial
        if trial.mean:
            return replace(trial, mean=own, weights=trial.baseline_weights)
        index = next(n for n, each in enumerate(trial.evaluations) if each.step == own.step)
        evaluations = [*trial.evaluations[:index], own, *trial.evaluations[index + 1 :]]
        return replace(trial, evaluations=evaluations, best_index=index, weights=trial.baseline_weights)

    def config_of(self, segment: ConfigSegment) -> Tree:
        return nest(flatten(self.spec.config) | segment.values)

    def swept_values_of(self, segment: ConfigSegment) -> dict[str, Any]:
        """Each swept key's value. None where the key was inactive."""
        values = {key: segment.params.get(key) for key in self.spec.space}
        for key, axis in self.spec.space.items():
            # The key may have joined the space after this trial was drawn.
            if key not in segment.params and not axis.only_if:
                values[key] = value_at(flatten(self.config_of(segment)), key)
        return values

    def file(self, name: str) -> File:
        return File(None, {role: File(name=other) for role, other in self.needs.get(name, {}).items()}, name)

    def files(self) -> set[str]:
        """The checkpoints, weights and figures that this state refers to, and what they need."""
        names = set(self.test_result.figures.values()) if self.test_result else set()
        if self.refinement and self.refinement.result:
            names.add(self.refinement.result.weights)
        for trial in (each for own in self.trials + self.seed_runs for each in (own, *own.runs)):
            names.update(
                trial.checkpoints,
                (each.file for each in trial.snapshots),
                trial.figures.values(),
                filter(None, [trial.weights, trial.baseline_weights]),
            )
        return names.union(*(self.needs[name].values() for name in names & self.needs.keys()))

    def snapshot(self) -> "SweepState":
        """A copy for another thread. It shares the evaluations and segments, which never change."""
        # What a deleted file needed is of no more use.
        self.needs = {name: self.needs[name] for name in sorted(self.files() & self.needs.keys())}
        twin = _shallow(self)
        twin.trials, twin.seed_runs = list(map(_shallow, self.trials)), list(map(_shallow, self.seed_runs))
        for trial in twin.trials + twin.seed_runs:
            trial.runs = list(map(_shallow, trial.runs))
        return twin

    def to_json(self) -> bytes:
        return json.dumps(self, default=vars, allow_nan=False, separators=(",", ":")).encode()


def _recipe(trial: Trial) -> list[dict[str, Any]]:
    return [{key: v for key, v in segment.params.items() if key != "seed"} for segment in trial.segments]


def _shallow(value: Any) -> Any:
    twin = copy.copy(value)
    vars(twin).update({name: part.copy() for name, part in vars(value).items() if type(part) in (list, dict)})
    return twin
