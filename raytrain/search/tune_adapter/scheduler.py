"""Runs a Ray Tune scheduler as one of ours, by standing in for Tune's controller and trials.

Tune's own controller forgets the scheduler on a restore and cannot extend a finished sweep.
Here a scheduler is a function of the calls that it has received, so replaying them restores it.
A scheduler that asks for a member which is missing here raises.
"""

import copy
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ray.tune import schedulers as tune
from ray.tune.experiment import Trial as TuneTrial

from raytrain import seeds
from raytrain.config.schema import CHANGES
from raytrain.config.trees import flatten, nest
from raytrain.config.typed import plain
from raytrain.errors import require
from raytrain.search.curve_model.curves import REDUCTION
from raytrain.search.schedulers.base import Clone, LiveStatus, LiveTrial, Run, Scheduler
from raytrain.search.schedulers.cloning import mutate
from raytrain.search.schedulers.rules import EVALUATIONS, Rules
from raytrain.search.searchers.base import Searcher
from raytrain.search.space import Params, Space
from raytrain.search.tune_adapter import attributes
from raytrain.search.tune_adapter.searcher import tune_result
from raytrain.state.trial import Status

# A trial may become a clone of one checkpoint this often before its parent is made to move on.
_CLONES_PER_CHECKPOINT = 10
_STATUSES: dict[str, LiveStatus] = {
    TuneTrial.PENDING: "ready",
    TuneTrial.RUNNING: "running",
    TuneTrial.PAUSED: "paused",
}
_TUNE_STATUSES = {ours: tunes for tunes, ours in _STATUSES.items()}
# For a script, `hyperband` and `median` count time in these parts of a trial's own run.
_PARTS = REDUCTION**2


def _named(name: str, run: Run, space: Space) -> tune.TrialScheduler:
    first_rung = run.first_rung if run.length else 1
    if name == "median":
        return tune.MedianStoppingRule(EVALUATIONS, grace_period=first_rung, min_time_slice=math.inf)
    if name == "hyperband":
        longest = run.length or _PARTS
        return tune.HyperBandScheduler(EVALUATIONS, None, None, longest, REDUCTION, stop_last_trials=False)
    require(space.dimensions, f"{name} needs a swept key other than ema.decay")
    # In step with each other, trials are compared and cloned at equal steps, whatever their speed.
    common: dict[str, Any] = {
        "time_attr": EVALUATIONS,
        "perturbation_interval": first_rung,
        "synch": True,
    }
    if name == "pbt":
        return tune.PopulationBasedTraining(custom_explore_fn=lambda params: mutate(space, params), **common)
    from ray.tune.schedulers.pb2 import PB2

    return PB2(hyperparam_bounds={key: [0.0, 1.0] for key in space.dimensions}, **common)


@dataclass(frozen=True)
class _CheckpointRef:
    """What Tune's scheduler holds in place of a checkpoint."""

    trial_id: str
    evaluation_index: int


class _TrialProxy:
    """A trial as Tune's scheduler sees it."""

    is_saving = False

    def __init__(self, trial: LiveTrial, encode: Callable[[Params], Any], changes: dict[Any, Any]) -> None:
        self.trial, self._encode, self._changes = trial, encode, changes
        self.trial_id = self.experiment_tag = trial.id
        self.final_status: str | None = None
        self.evaluated_params: dict[str, Any] = {}
        self.last_result: dict[str, Any] = {}
        # The scheduler has been offered this many of the trial's evaluations.
        self.told = 0
        # The checkpoint that the scheduler last asked for, and may yet hand to another trial.
        self.pinned: _CheckpointRef | None = None
        # The sources are the checkpoints that this trial has become a clone of.
        self.sources: list[_CheckpointRef] = []
        self.temporary_state = SimpleNamespace(saving_to=None)
        self.run_metadata = SimpleNamespace(
            checkpoint_manager=SimpleNamespace(
                checkpoint_config=SimpleNamespace(num_to_keep=None), _latest_checkpoint_result=None
            )
        )

    def __repr__(self) -> str:
        return self.trial_id

    @property
    def status(self) -> str:
        return self.final_status or _TUNE_STATUSES[self.trial.status]

    @property
    def config(self) -> dict[str, Any]:
        return self._changes.get(self) or self._encode(self.trial.params)

    @property
    def checkpoint(self) -> _CheckpointRef | None:
        count = len(self.trial.evaluations)
        self.pinned = _CheckpointRef(self.trial_id, count - 1) if count else None
        return self.pinned

    def is_finished(self) -> bool:
        return bool(self.final_status)

    def set_config(self, config: dict[str, Any]) -> None:
        self._changes[self] = config

    def set_experiment_tag(self, tag: str) -> None:
        self.experiment_tag = tag


class TuneScheduler(Scheduler):
    """Tune's scheduler decides within `on_result`, so a replay repeats its decisions."""

    def __init__(self, given: Any, run: Run, space: Space, searcher: Searcher) -> None:
        super().__init__(run)
        self.rungs, self._space = [], space
        self._counts_parts = isinstance(given, str) and not run.length
        # Before this time some trial has no result to average, which Ray 2.57's median takes for a lead.
        self._comparable_from = 0.0
        is_known = isinstance(given, str | tune.TrialScheduler)
        require(is_known, f"scheduler must be a name or a Ray Tune scheduler, got {given!r}")
        self._unused = unused = _named(given, run, space) if isinstance(given, str) else copy.deepcopy(given)
        self.is_synchronous = isinstance(unused, tune.HyperBandScheduler | tune.PopulationBasedTraining)
        require(
            run.has_checkpoints or not isinstance(unused, tune.PopulationBasedTraining),
            f"{given if isinstance(given, str) else type(unused).__name__} clones trials from their "
            "checkpoints, which only a family has: use forecast, asha, hyperband, median or fifo",
        )
        attributes.set_objective(unused, run.objective)
        mutations = attributes.prepare_mutations(unused)
        self.mutated = self._mutated_keys(list(flatten(mutations)))
        # PB2 needs ranges, so `pb2` sees each value as a position from 0 to 1.
        self._sees_positions = given == "pb2"
        self._is_nested = any(isinstance(value, dict) for value in mutations.values())
        self._scheduler, self._calls = copy.deepcopy(unused), 0
        self._proxies: dict[str, _TrialProxy] = {}
        # The configs that the scheduler has set in the call that is under way.
        self._changes: dict[_TrialProxy, dict[str, Any]] = {}
        # PBT logs every clone.
        logging.getLogger("ray.tune.schedulers").setLevel(logging.WARNING)
        # BOHB's scheduler tells its searcher of pauses.
        deaf = SimpleNamespace(on_pause=lambda trial_id: None, on_unpause=lambda trial_id: None)
        inner = getattr(searcher, "searcher", None)
        self.search_alg = SimpleNamespace(searcher=inner if hasattr(inner, "on_pause") else deaf)

    def _mutated_keys(self, named: list[str]) -> list[str]:
        for key in named:
            require(key in self._space.dimensions, f"the scheduler mutates '{key}', which is not a dimension")
        if not isinstance(self._unused, tune.PopulationBasedTraining):
            return named
        has_changes = self._space.trainable.baseline.get(CHANGES)
        require(not has_changes, f"population-based training writes {CHANGES}: leave it out")
        return named or list(self._space.dimensions)

    def _encode(self, params: Params) -> dict[str, Any]:
        if self._sees_positions:
            return {key: 0.5 if unit is None else unit for key, unit in self._space.positions(params).items()}
        return nest(params) if self._is_nested else dict(params)

    def _decode(self, config: dict[str, Any]) -> Params:
        """The values are held within their ranges."""
        dimensions = self._space.dimensions
        if self._sees_positions:
            return self._space.at([config[key] for key in dimensions])
        values = plain(flatten(config) | config)
        return {key: d.nearest(values[key]) if key in values else d.at(0.5) for key, d in dimensions.items()}

    # The search queue calls these methods.

    def rules(self) -> Rules:
        rules = attributes.rules_of(self._unused)
        if self._counts_parts:
            when = "{}" if self.is_synchronous else "any report after a ninth of its run"
            return Rules(rules.text.format(when), times=None)
        return rules

    def next_decision(self, trial: LiveTrial) -> float:
        return math.inf if type(self._scheduler) is tune.FIFOScheduler else 0

    def next_trial(self) -> LiveTrial | None:
        # Tune's plain choice takes the first trial that waits, but looks through all that have ended.
        if type(self._scheduler).choose_trial_to_run is tune.FIFOScheduler.choose_trial_to_run:
            return next(iter(self.trials.having("ready") + self.trials.having("paused")), None)
        if not (self.trials.having("ready") or self.trials.having("paused")):
            return None
        proxy = self._scheduler.choose_trial_to_run(self)
        self._collect_clones()
        if not proxy or not self.trials.is_waiting(proxy.trial_id):
            return None
        return self._starved_parent(proxy) or proxy.trial

    def _starved_parent(self, proxy: _TrialProxy) -> LiveTrial | None:
        """The paused trial whose checkpoint this one keeps being sent back to.

        Asynchronous PBT compares a clone with the score at which its parent paused. If the clone cannot beat
        that, it is cloned again, and can be chosen ahead of the parent for ever. Choices are stored and not
        made again, so overruling one changes no replay.
        """
        if not proxy.sources or proxy.sources.count(source := proxy.sources[-1]) < _CLONES_PER_CHECKPOINT:
            return None
        parent = self._proxies[source.trial_id].trial
        is_still_there = len(parent.evaluations) == source.evaluation_index + 1
        return parent if is_still_there and self.trials.is_waiting(parent.id) else None

    def on_add(self, trial: LiveTrial) -> None:
        if self.is_synchronous and trial.is_baseline:
            return self.trials.remove(trial)
        if self.is_synchronous and len(self.trials.by_id) == 1:
            # Trials added to a finished population or bracket would wait for steps that lie behind it.
            self._scheduler, self._proxies = copy.deepcopy(self._unused), {}
        self._proxies[trial.id] = _TrialProxy(trial, self._encode, self._changes)
        return self._call("on_trial_add", self._proxies[trial.id])

    def on_result(self, trial: LiveTrial, is_last: bool) -> None:
        proxy = self._proxies[trial.id]
        if not self._counts_parts:
            proxy.last_result = tune_result(trial.id, trial.evaluations[-1]) | {"config": proxy.config}
        elif self._catch_up(proxy):
            is_last = trial.reached >= self.lengths[trial.id].evaluations
        else:
            return
        if not is_last:
            self._consult(proxy)

    def _catch_up(self, proxy: _TrialProxy) -> bool:
        """Times a script's evaluations once its length is sure. Gives True if the last is to be judged."""
        trial, length, is_due = proxy.trial, self.lengths[proxy.trial_id], False
        for evaluation in trial.evaluations[proxy.told :] if length.is_sure else []:
            time = _PARTS * evaluation.number / length.evaluations
            if proxy.last_result.get(EVALUATIONS, 0) < 1 <= time:
                self._comparable_from = max(self._comparable_from, time)
            proxy.last_result = tune_result(trial.id, evaluation) | {EVALUATIONS: time}
            proxy.told += 1
            is_due = self.is_synchronous or (
                evaluation is trial.evaluations[-1] and time >= self._comparable_from
            )
            if not is_due:
                # The median needs whole curves. This call records a result, and decides nothing.
                self._call("on_trial_complete", proxy, proxy.last_result)
        return is_due

    def on_deadlock(self, trial: LiveTrial) -> None:
        """Repeating the trial's last result makes the scheduler look again at whom it waits for."""
        if self._proxies[trial.id].last_result:
            self._consult(self._proxies[trial.id])

    def on_end(self, trial: LiveTrial, status: Status) -> None:
        if proxy := self._proxies.get(trial.id):
            if self._counts_parts and status == "completed":
                self._catch_up(proxy)
            self._finish(proxy, has_failed=status in ("diverged", "failed"))
            self._collect_clones()

    def pinned_evaluation(self, trial_id: str) -> int | None:
        pinned = self._proxies[trial_id].pinned if trial_id in self.trials.by_id else None
        return pinned.evaluation_index if pinned else None

    def _consult(self, proxy: _TrialProxy) -> None:
        decision = self._call("on_trial_result", proxy, proxy.last_result)
        if decision == tune.TrialScheduler.STOP:
            self.stop_trial(proxy)
        elif decision == tune.TrialScheduler.PAUSE:
            self.pause_trial(proxy)
        # The baseline waits for no scheduler, so it goes on without this one.
        if proxy.trial.is_baseline and self.trials.is_waiting(proxy.trial_id):
            self._finish(proxy)
        self._collect_clones()

    def _finish(self, proxy: _TrialProxy, has_failed: bool = False) -> None:
        if proxy.is_finished():
            return
        self.trials.remove(proxy.trial)
        if has_failed:
            self._call("on_trial_error", proxy)
        elif proxy.status == TuneTrial.RUNNING and proxy.last_result:
            self._call("on_trial_complete", proxy, proxy.last_result)
        else:
            self._call("on_trial_remove", proxy)
        proxy.final_status = TuneTrial.ERROR if has_failed else TuneTrial.TERMINATED

    def _collect_clones(self) -> None:
        for proxy, config in self._changes.items():
            manager = proxy.run_metadata.checkpoint_manager
            given, manager._latest_checkpoint_result = manager._latest_checkpoint_result, None
            proxy.sources += [given.checkpoint] if given else []
            if source := given.checkpoint if given else proxy.checkpoint:
                proxy.trial.params = params = self._decode(config)
                self.trials.to_clone.append(
                    Clone(proxy.trial_id, source.trial_id, source.evaluation_index, params)
                )
        self._changes.clear()

    def _call(self, method: str, *arguments: Any) -> Any:
        # Tune's schedulers draw from the global generators.
        self._calls += 1
        seeds.seed_globals(seeds.derive(self._space.seed, "scheduler", self._calls))
        with warnings.catch_warnings():
            # PB2's Gaussian process warns of every fit.
            warnings.simplefilter("ignore")
            return getattr(self._scheduler, method)(self, *arguments)

    # Tune's scheduler calls these methods.

    def get_trials(self) -> list[_TrialProxy]:
        return list(self._proxies.values())

    def get_live_trials(self) -> list[_TrialProxy]:
        return [self._proxies[trial_id] for trial_id in self.trials.by_id]

    def pause_trial(self, trial: _TrialProxy, should_checkpoint: bool = True) -> None:
        self.trials.set_status(trial.trial, "paused")

    def stop_trial(self, trial: _TrialProxy) -> None:
        if trial.trial_id in self.trials.by_id:
            self.trials.stop(trial.trial)
            self._finish(trial)

    def _schedule_trial_save(self, trial: _TrialProxy, result: Any = None) -> _CheckpointRef | None:
        # Every evaluation comes with a checkpoint.
        return trial.checkpoint

    def _set_trial_status(self, trial: _TrialProxy, status: str) -> None:
        self.trials.set_status(trial.trial, _STATUSES.get(status, "paused"))
