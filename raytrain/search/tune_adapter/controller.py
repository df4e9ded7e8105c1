"""Runs a Ray Tune scheduler by standing in for Tune's controller and trials.

Tune's own controller forgets the scheduler on a restore and cannot extend a finished sweep.
Here a scheduler is a function of the calls that it has received, so replaying them restores it.
That buys Tune's schedulers as they are. One that asks for a member which is missing here raises.
"""

import copy
import logging
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from raytrain import seeds
from raytrain.search.curve_model.model import CurveModel
from raytrain.search.schedulers.registry import SchedulerSpec
from raytrain.search.schedulers.rules import OwnScheduler
from raytrain.search.space import Params

# A trial may become a clone of one checkpoint this often before its parent is made to move on.
_CLONES_PER_CHECKPOINT = 10


@dataclass(frozen=True)
class CheckpointRef:
    """What the scheduler holds in place of a checkpoint."""

    trial_id: str
    evaluation_index: int


@dataclass(frozen=True)
class Clone:
    trial_id: str
    source: CheckpointRef
    params: Params


class TuneTrialProxy:
    """A trial as a scheduler sees it."""

    is_saving = False

    def __init__(
        self, trial_id: str, number: int, config: dict[str, Any], is_baseline: bool, changed: list[Any]
    ) -> None:
        self.trial_id = self.experiment_tag = trial_id
        self.number = number
        self.config, self.is_baseline = config, is_baseline
        self.status = TuneTrial.PENDING
        self.evaluated_params: dict[str, Any] = {}
        self.last_result: dict[str, Any] = {}
        self.reports = 0
        # The checkpoint that the scheduler last asked for, and may yet hand to another trial.
        self.pinned: CheckpointRef | None = None
        # Each checkpoint that it has become a clone of.
        self.sources: list[CheckpointRef] = []
        self.temporary_state = SimpleNamespace(saving_to=None)
        self.run_metadata = SimpleNamespace(
            checkpoint_manager=SimpleNamespace(
                checkpoint_config=SimpleNamespace(num_to_keep=None), _latest_checkpoint_result=None
            )
        )
        self._changed = changed

    def __repr__(self) -> str:
        return self.trial_id

    @property
    def checkpoint(self) -> CheckpointRef | None:
        self.pinned = CheckpointRef(self.trial_id, self.reports - 1) if self.reports else None
        return self.pinned

    def is_finished(self) -> bool:
        return self.status in (TuneTrial.TERMINATED, TuneTrial.ERROR)

    def set_config(self, config: dict[str, Any]) -> None:
        self.config = config
        self._changed.append(self)

    def set_experiment_tag(self, tag: str) -> None:
        self.experiment_tag = tag


class TuneAdapter:
    """Plays `TuneController` for one scheduler, and collects what that decides."""

    def __init__(
        self,
        spec: SchedulerSpec,
        seed: int,
        searcher: Any = None,
        curve_model: CurveModel | None = None,
        seconds_left: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self._spec, self._seed = spec, seed
        self.curve_model, self.seconds_left = curve_model, seconds_left
        self._scheduler = copy.deepcopy(spec.prototype)
        self._own = self._scheduler if isinstance(self._scheduler, OwnScheduler) else None
        self._calls = 0
        self.expects_trials = False
        self._proxies: dict[str, TuneTrialProxy] = {}
        self._live: dict[str, TuneTrialProxy] = {}
        # The live trials that are not running.
        self._held: set[TuneTrialProxy] = set()
        self._stopped: list[str] = []
        self._changed: list[TuneTrialProxy] = []
        # PBT logs every clone.
        logging.getLogger("ray.tune.schedulers").setLevel(logging.WARNING)
        # BOHB's scheduler tells its searcher of pauses.
        deaf = SimpleNamespace(on_pause=lambda trial_id: None, on_unpause=lambda trial_id: None)
        self.search_alg = SimpleNamespace(searcher=searcher if hasattr(searcher, "on_pause") else deaf)

    # What the search queue calls.

    def add(self, trial_id: str, params: Params, is_baseline: bool) -> None:
        if self._spec.is_synchronous and not self._live:
            # Trials added to a finished population or bracket would wait for steps that lie behind it.
            self._scheduler, self._proxies = copy.deepcopy(self._spec.prototype), {}
        config = self._spec.encode(params)
        proxy = TuneTrialProxy(trial_id, len(self._proxies), config, is_baseline, self._changed)
        self._proxies[trial_id] = self._live[trial_id] = proxy
        self._held.add(proxy)
        self.expects_trials = True
        self._call("on_trial_add", proxy)

    def expect_no_more(self) -> None:
        self.expects_trials = False
        if self._own:
            self._own.on_no_more_trials(self)

    def reserve_count(self) -> int:
        return len(self._own.reserves(self)) if self._own and not self.expects_trials else 0

    def is_held(self, trial_id: str) -> bool:
        """Whether the trial must wait for the scheduler to choose it."""
        return self._live.get(trial_id) in self._held

    def next_decision(self, trial_id: str) -> float:
        """The number of the trial's next evaluation that the scheduler may act on, or any below that."""
        if trial_id not in self._live or type(self._scheduler) is FIFOScheduler:
            return math.inf
        return self._own.next_decision(self._live[trial_id]) if self._own else 0

    def review(self, trial_id: str) -> bool:
        """Whether the scheduler, having paused this trial, lets it go on at once."""
        return bool(self._own and trial_id in self._live and self._own.review(self, self._live[trial_id]))

    def choose(self) -> str | None:
        if not self._held:
            return None
        # Tune's plain choice takes the first trial that waits, but looks through all that have ended.
        is_plain = type(self._scheduler).choose_trial_to_run is FIFOScheduler.choose_trial_to_run
        proxy = self._scheduler.choose_trial_to_run(
            SimpleNamespace(get_trials=self.held_trials) if is_plain else self
        )
        if not proxy or not self.is_held(proxy.trial_id):
            return None
        return self._starved_parent(proxy) or proxy.trial_id

    def _starved_parent(self, proxy: TuneTrialProxy) -> str | None:
        """The paused trial whose checkpoint this one keeps being sent back to.

        Asynchronous PBT compares a clone with the score at which its parent paused. If the clone cannot beat
        that, it is cloned again, and can be chosen ahead of the parent for ever. Choices are stored and not
        made again, so overruling one changes no replay.
        """
        if not proxy.sources or proxy.sources.count(source := proxy.sources[-1]) < _CLONES_PER_CHECKPOINT:
            return None
        parent = source.trial_id
        is_waiting = self.is_held(parent) and self._live[parent].reports == source.evaluation_index + 1
        return parent if is_waiting else None

    def start(self, trial_id: str) -> None:
        if trial_id in self._live:
            self._set_trial_status(self._live[trial_id], TuneTrial.RUNNING)

    def set_params(self, trial_id: str, params: Params) -> None:
        if trial_id in self._live:
            self._live[trial_id].config = self._spec.encode(params)

    def report(self, trial_id: str, result: dict[str, Any], is_last: bool) -> None:
        if not (proxy := self._live.get(trial_id)):
            return
        proxy.last_result = result | {"config": proxy.config}
        proxy.reports += 1
        if not is_last:
            self._consult(proxy)

    def remind(self, trial_id: str) -> None:
        """Repeat a paused trial's last result, so that the scheduler looks again at whom it waits for."""
        if (proxy := self._live.get(trial_id)) and proxy.reports:
            self._consult(proxy)

    def _consult(self, proxy: TuneTrialProxy) -> None:
        known = len(self._changed)
        decision = self._call("on_trial_result", proxy, proxy.last_result)
        # Noted here, since a replay takes the decisions only at its end.
        for clone in self._changed[known:]:
            if given := clone.run_metadata.checkpoint_manager._latest_checkpoint_result:
                clone.sources.append(given.checkpoint)
        if decision == TrialScheduler.STOP:
            self.stop_trial(proxy)
        elif decision == TrialScheduler.PAUSE:
            self.pause_trial(proxy)

    def end(self, trial_id: str, has_failed: bool) -> None:
        """The trial has ended, or goes on without the scheduler."""
        if not (proxy := self._live.pop(trial_id, None)):
            return
        self._held.discard(proxy)
        if has_failed:
            self._call("on_trial_error", proxy)
        elif proxy.status == TuneTrial.RUNNING:
            self._call("on_trial_complete", proxy, proxy.last_result)
        else:
            self._call("on_trial_remove", proxy)
        proxy.status = TuneTrial.ERROR if has_failed else TuneTrial.TERMINATED

    def pinned_checkpoint(self, trial_id: str) -> CheckpointRef | None:
        return self._live[trial_id].pinned if trial_id in self._live else None

    def take_decisions(self) -> tuple[list[str], list[Clone]]:
        """The trials that the scheduler has stopped, and those that it has changed, since the last call."""
        stopped, self._stopped = self._stopped, []
        clones = []
        while self._changed:
            proxy = self._changed.pop(0)
            manager = proxy.run_metadata.checkpoint_manager
            given, manager._latest_checkpoint_result = manager._latest_checkpoint_result, None
            if source := given.checkpoint if given else proxy.checkpoint:
                clones.append(Clone(proxy.trial_id, source, self._spec.decode(proxy.config)))
        return stopped, clones

    def _call(self, method: str, *arguments: Any) -> Any:
        # Schedulers draw from the global generators, which training uses as well.
        self._calls += 1
        seeds.seed_globals(seeds.derive(self._seed, "scheduler", self._calls))
        # PB2's Gaussian process warns of every fit.
        with warnings.catch_warnings(action="ignore"):
            return getattr(self._scheduler, method)(self, *arguments)

    # What the scheduler calls.

    def get_trials(self) -> list[TuneTrialProxy]:
        return list(self._proxies.values())

    def get_live_trials(self) -> list[TuneTrialProxy]:
        return list(self._live.values())

    def held_trials(self) -> list[TuneTrialProxy]:
        return sorted(self._held, key=lambda proxy: proxy.number)

    def pause_trial(self, trial: TuneTrialProxy, should_checkpoint: bool = True) -> None:
        self._set_trial_status(trial, TuneTrial.PAUSED)

    def stop_trial(self, trial: TuneTrialProxy) -> None:
        if trial.trial_id in self._live:
            self._stopped.append(trial.trial_id)
            self.end(trial.trial_id, has_failed=False)

    def _schedule_trial_save(self, trial: TuneTrialProxy, result: Any = None) -> CheckpointRef | None:
        # Every evaluation comes with a checkpoint.
        return trial.checkpoint

    def _set_trial_status(self, trial: TuneTrialProxy, status: str) -> None:
        if not trial.is_finished():
            trial.status = status
            is_held = status != TuneTrial.RUNNING and trial.trial_id in self._live
            (self._held.add if is_held else self._held.discard)(trial)
