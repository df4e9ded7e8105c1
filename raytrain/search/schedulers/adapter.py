"""Runs a Ray Tune scheduler by standing in for Tune's controller and trials.

Tune's own controller forgets the scheduler on a restore and cannot extend a finished sweep.
Here a scheduler is a function of the calls that it has received, so replaying them restores it.
"""

import copy
import logging
import warnings
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import TrialScheduler

from raytrain.search.schedulers.choosing import Scheduling
from raytrain.search.schedulers.halving import Halving
from raytrain.search.space import Params
from raytrain.training import seeds


@dataclass(frozen=True)
class Saved:
    """What the scheduler holds in place of a checkpoint."""

    trial_id: str
    evaluation_index: int


@dataclass(frozen=True)
class Clone:
    trial_id: str
    source: Saved
    params: Params


class Member:
    """A trial as a scheduler sees it."""

    is_saving = False

    def __init__(
        self, trial_id: str, config: dict[str, Any], is_baseline: bool, changed: list["Member"]
    ) -> None:
        self.trial_id = self.experiment_tag = trial_id
        self.config, self.is_baseline = config, is_baseline
        self.status = TuneTrial.PENDING
        self.evaluated_params: dict[str, Any] = {}
        self.last_result: dict[str, Any] = {}
        self.reports = 0
        # The checkpoint that the scheduler last asked for, and may yet hand to another trial.
        self.lent: Saved | None = None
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
    def checkpoint(self) -> Saved | None:
        self.lent = Saved(self.trial_id, self.reports - 1) if self.reports else None
        return self.lent

    def is_finished(self) -> bool:
        return self.status in (TuneTrial.TERMINATED, TuneTrial.ERROR)

    def set_config(self, config: dict[str, Any]) -> None:
        self.config = config
        self._changed.append(self)

    def set_experiment_tag(self, tag: str) -> None:
        self.experiment_tag = tag


class TuneAdapter:
    def __init__(self, scheduling: Scheduling, seed: int, searcher: Any = None) -> None:
        self._scheduling, self._seed = scheduling, seed
        self._scheduler = copy.deepcopy(scheduling.prototype)
        self._calls = 0
        self.expects_trials = False
        self._members: dict[str, Member] = {}
        self._live: dict[str, Member] = {}
        self._stopped: list[str] = []
        self._changed: list[Member] = []
        # PBT logs every clone.
        logging.getLogger("ray.tune.schedulers").setLevel(logging.WARNING)
        # BOHB's scheduler tells its searcher of pauses.
        deaf = SimpleNamespace(on_pause=lambda trial_id: None, on_unpause=lambda trial_id: None)
        self.search_alg = SimpleNamespace(searcher=searcher if hasattr(searcher, "on_pause") else deaf)

    # What the strategy calls.

    def add(self, trial_id: str, params: Params, is_baseline: bool) -> None:
        if self._scheduling.is_synchronous and not self._live:
            # Trials added to a finished population or bracket would wait for steps that lie behind it.
            self._scheduler, self._members = copy.deepcopy(self._scheduling.prototype), {}
        member = Member(trial_id, self._scheduling.encode(params), is_baseline, self._changed)
        self._members[trial_id] = self._live[trial_id] = member
        self.expects_trials = True
        self._call("on_trial_add", member)

    def expect_no_more(self) -> None:
        self.expects_trials = False
        if isinstance(self._scheduler, Halving):
            self._call("on_no_more_trials")

    def reserve_count(self) -> int:
        is_known = isinstance(self._scheduler, Halving) and not self.expects_trials
        return len(self._scheduler.reserves(self)) if is_known else 0

    def is_held(self, trial_id: str) -> bool:
        """Whether the trial must wait for the scheduler to choose it."""
        return trial_id in self._live and self._live[trial_id].status != TuneTrial.RUNNING

    def choose(self) -> str | None:
        if all(member.status == TuneTrial.RUNNING for member in self._live.values()):
            return None
        member = self._scheduler.choose_trial_to_run(self)
        return member.trial_id if member and self.is_held(member.trial_id) else None

    def start(self, trial_id: str) -> None:
        if trial_id in self._live:
            self._live[trial_id].status = TuneTrial.RUNNING

    def set_params(self, trial_id: str, params: Params) -> None:
        if trial_id in self._live:
            self._live[trial_id].config = self._scheduling.encode(params)

    def report(self, trial_id: str, result: dict[str, Any], is_last: bool) -> None:
        if not (member := self._live.get(trial_id)):
            return
        member.last_result = result | {"config": member.config}
        member.reports += 1
        if not is_last:
            self._consult(member)

    def remind(self, trial_id: str) -> None:
        """Repeat a paused trial's last result, so that the scheduler looks again at whom it waits for."""
        if (member := self._live.get(trial_id)) and member.reports:
            self._consult(member)

    def _consult(self, member: Member) -> None:
        decision = self._call("on_trial_result", member, member.last_result)
        if decision == TrialScheduler.STOP:
            self.stop_trial(member)
        elif decision == TrialScheduler.PAUSE:
            self.pause_trial(member)

    def end(self, trial_id: str, has_failed: bool) -> None:
        """The trial has ended, or goes on without the scheduler."""
        if not (member := self._live.pop(trial_id, None)):
            return
        if has_failed:
            self._call("on_trial_error", member)
        elif member.status == TuneTrial.RUNNING:
            self._call("on_trial_complete", member, member.last_result)
        else:
            self._call("on_trial_remove", member)
        member.status = TuneTrial.ERROR if has_failed else TuneTrial.TERMINATED

    def lent(self, trial_id: str) -> Saved | None:
        return self._live[trial_id].lent if trial_id in self._live else None

    def take_decisions(self) -> tuple[list[str], list[Clone]]:
        """The trials that the scheduler has stopped, and those that it has changed, since the last call."""
        stopped, self._stopped = self._stopped, []
        clones = []
        while self._changed:
            member = self._changed.pop(0)
            manager = member.run_metadata.checkpoint_manager
            given, manager._latest_checkpoint_result = manager._latest_checkpoint_result, None
            if source := given.checkpoint if given else member.checkpoint:
                clones.append(Clone(member.trial_id, source, self._scheduling.decode(member.config)))
        return stopped, clones

    def _call(self, method: str, *arguments: Any) -> Any:
        # Schedulers draw from the global generators, which training uses as well.
        self._calls += 1
        seeds.seed_globals(seeds.derive(self._seed, "scheduler", self._calls))
        # PB2's Gaussian process warns of every fit.
        with warnings.catch_warnings(action="ignore"):
            return getattr(self._scheduler, method)(self, *arguments)

    # What the scheduler calls.

    def get_trials(self) -> list[Member]:
        return list(self._members.values())

    def get_live_trials(self) -> list[Member]:
        return list(self._live.values())

    def pause_trial(self, trial: Member, should_checkpoint: bool = True) -> None:
        self._set_trial_status(trial, TuneTrial.PAUSED)

    def stop_trial(self, trial: Member) -> None:
        if trial.trial_id in self._live:
            self._stopped.append(trial.trial_id)
            self.end(trial.trial_id, has_failed=False)

    def _schedule_trial_save(self, trial: Member, result: Any = None) -> Saved | None:
        # Every evaluation comes with a checkpoint.
        return trial.checkpoint

    def _set_trial_status(self, trial: Member, status: str) -> None:
        if not trial.is_finished():
            trial.status = status
