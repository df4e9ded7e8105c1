"""`average_over`: a trial runs once for each value, and its evaluations are the means so far."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ray.tune.search.sample import Categorical

from raytrain.config.typed import plain
from raytrain.errors import Failure, require
from raytrain.search.dimensions import Choice, dimension_of, is_swept
from raytrain.search.space import entries
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.spec import SweepSpec
from raytrain.state.trial import ConfigSegment, Status, Trial
from raytrain.trainables.protocol import Trainable, Values

_NAME_LENGTH = 60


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
    is_listed = is_swept(domain) and isinstance(domain, dict | Categorical | Choice)
    seeds = list(dimension_of("seed", domain).points() or []) if is_listed else []
    seeds = [seed for index, seed in enumerate(seeds) if seed not in seeds[:index]]
    return seeds if seeds[1:] else []


def named_runs(average_over: Mapping[str, list[Any]]) -> dict[str, Values]:
    """Each run's values, by a name that is safe for a folder."""
    runs = [dict(zip(average_over, each, strict=True)) for each in itertools.product(*average_over.values())]
    texts = (",".join(f"{key}={value}" for key, value in run.items()) for run in runs)
    names = [re.sub(r"[^\w.,=+-]", "_", text)[:_NAME_LENGTH] for text in texts]
    if len({name.casefold() for name in names}) < len(names):
        names = [f"{index}-{name}" for index, name in enumerate(names)]
    return dict(zip(names, runs, strict=True))


class AveragingQueue(TrialQueue):
    """Hands out the runs of another queue's trials, one after the other. A run has its trial's id."""

    def __init__(self, trials: TrialQueue, spec: SweepSpec, trainable: Trainable) -> None:
        self._trials, self._spec, self._trainable = trials, spec, trainable
        self.unfinished, self.newly_ended = trials.unfinished, trials.newly_ended

    def remaining(self) -> int:
        return self._trials.remaining()

    def slots_needed(self) -> int:
        return self._trials.slots_needed()

    def may_train(self, run: Trial) -> bool:
        return run.status == "running" and run.id in self.unfinished

    def next_trial(self, training: Collection[str]) -> Trial | None:
        while trial := self._trials.next_trial(training):
            try:
                if not trial.runs or trial.runs[-1].status != "running":
                    trial.runs.append(self._next_run(trial))
                return trial.runs[-1]
            except Exception as error:
                self._trials.end(trial, "failed", Failure.of(error))
        return None

    def _next_run(self, trial: Trial) -> Trial:
        own, listed = trial.segments[0], self._spec.average_over
        if trial.source_trial and "seed" in listed:
            listed = listed | {"seed": [own.values["seed"]]}
        runs = list(named_runs(listed).items())
        trial.total_steps, (name, values) = len(runs), runs[len(trial.runs)]
        # Other keys may follow from the averaged ones.
        before, after = self._trainable.resolve(own.params), self._trainable.resolve(own.params | values)
        changed = {key: value for key, value in after.items() if (key, value) not in before.items()}
        segment = ConfigSegment(own.params | values, own.values | changed)
        return Trial(trial.id, [segment], trial.is_baseline, trial.source_trial, run_name=name)

    def end(self, run: Trial, status: Status, failure: Failure | None = None) -> None:
        if not (trial := self.unfinished.get(run.id)):
            return
        run.status, run.failure = status, failure
        if failure:
            return self._trials.end(
                trial, status, replace(failure, message=f"{run.run_name}: {failure.message}")
            )
        # A trial keeps its first run's weights, since the best run's would owe something to luck.
        if run is trial.runs[0]:
            trial.checkpoints, trial.snapshots, trial.figures = (
                run.checkpoints[-1:],
                run.snapshots,
                run.figures,
            )
            trial.weights, trial.baseline_weights = run.weights, run.baseline_weights
            trial.parameter_count, trial.epoch_steps = run.parameter_count, run.epoch_steps
        elif not self._trainable.has_checkpoints:
            # What a script's latest run gives stands for the files of all.
            trial.weights = run.weights
        run.drop_files()
        run.figures = {}
        trial.step, trial.mean = len(trial.runs), trial.score_by(self._spec.objective)
        assert trial.mean, "a completed run has an evaluation"
        seconds = sum(trial.seconds.values())
        trial.evaluations.append(
            replace(
                trial.mean, step=trial.step, number=trial.step, training={}, seconds=seconds, checkpoint=None
            )
        )
        return self._trials.evaluated(trial)
