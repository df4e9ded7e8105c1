"""`average_over`: a trial runs once for each value, and its evaluations are the means so far."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from raytrain.config.typed import plain
from raytrain.errors import Failure, require
from raytrain.search.dimensions import is_swept, options_of
from raytrain.search.space import entries
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.averages import runs_of
from raytrain.state.spec import SweepSpec
from raytrain.state.trial import ConfigSegment, Status, Trial
from raytrain.trainables.protocol import Trainable, Values


def listed_values(average_over: Any) -> dict[str, list[Any]]:
    """By dotted key."""
    expected = 'a dict of lists, such as {"fold": [0, 1, 2]}'
    require(isinstance(average_over, Mapping), f"average_over must be {expected}, got {average_over!r:.60}")
    found = {}
    for key, given in entries(average_over).items():
        is_list = isinstance(given, Iterable) and not isinstance(given, str | Mapping | set)
        found[key] = values = list(given) if is_list else []
        require(values[1:], f"average_over needs a list of two or more values for {key}, got {given!r:.60}")
        for index, value in enumerate(known := plain(values)):
            require(value not in known[:index], f"average_over lists {key}={value} twice")
    return found


def listed_seeds(domain: Any) -> list[Any]:
    """The seeds that a space lists for `seed`, if there are several."""
    seeds = plain(options_of(domain)) if is_swept(domain) else []
    seeds = [seed for index, seed in enumerate(seeds) if seed not in seeds[:index]]
    return seeds if seeds[1:] else []


class AveragingQueue(TrialQueue):
    """Hands out the runs of another queue's trials. A run has its trial's id.

    A worker that would be idle takes a further run of a trial, unless the scheduler may yet save that run.
    """

    def __init__(
        self,
        trials: TrialQueue,
        spec: SweepSpec,
        trainable: Trainable,
        busy: Callable[[], list[Trial]],
    ) -> None:
        """`busy` gives the runs that workers are on."""
        self._trials, self._spec, self._trainable, self._busy = trials, spec, trainable, busy
        self.unfinished, self.newly_ended = trials.unfinished, trials.newly_ended

    def remaining(self) -> int:
        return self._trials.remaining()

    def slots_needed(self) -> int:
        further = len(self._busy()) + sum(len(self._due(trial)) - 1 for trial in self._begun())
        return self._trials.slots_needed() + further

    def may_train(self, run: Trial) -> bool:
        return run.status == "running" and run.id in self.unfinished

    def next_trial(self, training: Collection[str]) -> Trial | None:
        while trial := self._trials.next_trial(training) or next(filter(self._due, self._begun()), None):
            self._report(trial)
            try:
                if due := self._due(trial):
                    return _run_named(trial, due[0]) or self._add_run(trial, due[0])
            except Exception as error:
                self._trials.end(trial, "failed", Failure.of(error))
        return None

    def _begun(self) -> list[Trial]:
        return [
            self.unfinished[name] for name in sorted({run.id for run in self._busy()} & {*self.unfinished})
        ]

    def _due(self, trial: Trial) -> list[str]:
        """The names of the runs that can start now."""
        if not self._trials.may_train(trial):
            return []
        # A space of only seeds has one trial, and so no rival for which that could be stopped.
        is_alone = not self._spec.space
        last = math.inf if is_alone else max(self._trials.wait_at(trial), len(trial.evaluations) + 1)
        taken = {run.run_name for run in self._busy() if run.id == trial.id}
        taken |= {run.run_name for run in trial.runs if run.status != "running"}
        return [name for n, name in enumerate(runs_of(self._spec, trial)) if n < last and name not in taken]

    def _add_run(self, trial: Trial, name: str) -> Trial:
        own, runs = trial.segments[0], runs_of(self._spec, trial)
        params, trial.total_steps = own.params | runs[name], len(runs)
        # Other keys may follow from the averaged ones.
        before, after = self._resolved(own.params, own.proxy), self._resolved(params, own.proxy)
        changed = {key: value for key, value in after.items() if (key, value) not in before.items()}
        segment = ConfigSegment(params, own.values | changed, proxy=own.proxy)
        run = Trial(trial.id, [segment], trial.is_baseline, trial.source_trial, run_name=name)
        trial.runs.insert(list(runs).index(name), run)
        return run

    def _resolved(self, params: Values, proxy: int | None) -> Values:
        if proxy is None:
            return self._trainable.resolve(params)
        return self._trainable.shrunk(params, self._spec.proxies[proxy])

    def end(self, run: Trial, status: Status, failure: Failure | None = None) -> None:
        if not (trial := self.unfinished.get(run.id)):
            return
        run.status, run.failure = status, failure
        if failure:
            self._trials.end(trial, status, replace(failure, message=f"{run.run_name}: {failure.message}"))
        else:
            self._report(trial)

    def _report(self, trial: Trial) -> None:
        """The scheduler hears of the runs in their order, whichever has ended first."""
        for name in list(runs_of(self._spec, trial))[len(trial.evaluations) :]:
            run = _run_named(trial, name)
            if not (run and run.status == "completed" and self._trials.may_train(trial)):
                return
            self._take_files(trial, run)
            trial.step = step = len(trial.evaluations) + 1
            trial.mean = replace(trial, runs=trial.runs[:step]).score_by(self._spec.objective)
            assert trial.mean, "a completed run has an evaluation"
            seconds = sum(trial.seconds.values())
            trial.evaluations.append(
                replace(trial.mean, step=step, number=step, training={}, seconds=seconds, checkpoint=None)
            )
            self._trials.evaluated(trial)

    def _take_files(self, trial: Trial, run: Trial) -> None:
        # A trial keeps its first run's weights, since the best run's would owe something to luck.
        if run is trial.runs[0]:
            trial.checkpoints, trial.snapshots = run.checkpoints[-1:], run.snapshots
            trial.weights, trial.baseline_weights, trial.figures = (
                run.weights,
                run.baseline_weights,
                run.figures,
            )
            trial.parameter_count, trial.epoch_steps = run.parameter_count, run.epoch_steps
        elif not self._trainable.has_checkpoints:
            # What a script's latest run gives stands for the files of all.
            trial.weights = run.weights
        run.drop_files()
        run.figures = {}


def _run_named(trial: Trial, name: str) -> Trial | None:
    return next((run for run in trial.runs if run.run_name == name), None)
