"""A sweep through the real controller, searcher and scheduler, in which learning curves replace training."""

import math
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from raytrain.cluster.pool import LocalPool
from raytrain.config.schema import ScalingConfig
from raytrain.driver.controller import Controller
from raytrain.driver.jobs import Job
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.state.export import ModelFiles
from raytrain.state.messages import Request, TrainRequest, WorkerResult
from raytrain.state.spool import Spool
from raytrain.state.storage import Folder
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import RAW, Evaluation
from raytrain.state.writer import StateWriter
from raytrain.trainables.protocol import PreflightResult, Turns, Values

# The objective of a trial with these swept values at its nth evaluation. NaN means that it has diverged.
Curve = Callable[[dict, int], float]


class Done(Exception):
    """A curve raises this to end the replay, as a kill would."""


class CurveTrainable:
    """As much of a `Trainable` as a replay needs. Its settings are only names."""

    is_script, has_baseline, scaling = False, True, ScalingConfig()
    fixed_keys = derived_keys = ()

    def __init__(self, baseline: Values, run: PreflightResult, warmup_steps: int = 0) -> None:
        self.baseline, self._run, self._warmup_steps = baseline, run, warmup_steps

    def resolve(self, params: Values) -> Values:
        return self.baseline | params

    def value_of(self, key: str, values: Values) -> Any:
        return self.resolve(values)[key]

    def warmup_steps(self, values: Values) -> int:
        return self._warmup_steps

    def preflight(self) -> PreflightResult:
        return self._run

    def check_trials(self, *trials: Any) -> None:
        """Any values will do."""


class CurveRunner:
    """Answers each request with the trial's next evaluation, which takes one second of worker time."""

    def __init__(self, job: Job, state: SweepState, curve: Curve) -> None:
        self._run, self._state, self._curve = job.preflight, state, curve

    def release(self) -> None:
        return

    def turns(self, request: Request) -> Turns:
        yield from ()
        assert isinstance(request, TrainRequest)
        trial = next(trial for trial in reversed(self._state.trials) if trial.id == request.trial_id)
        number = trial.step // self._run.eval_every_steps + 1
        step = min(number * self._run.eval_every_steps, self._run.total_steps)
        result = WorkerResult(step, self._run.total_steps, seconds={"compute": 1.0})
        if math.isnan(value := self._curve(trial.segments[-1].params, number)):
            result.divergence = "not finite"
        else:
            scores = {RAW: {self._state.spec.objective.metric: value}}
            result.evaluation = Evaluation(step, number, scores, RAW, value, {})
        return result


class _NoFiles(StateWriter):
    """Replays are run by the thousand, and only their state is looked at."""

    def __init__(self, spool: Spool) -> None:
        super().__init__(spool, export=lambda *model: ModelFiles({}, {}), on_saved=lambda state: None)

    def save_when_due(self, state: SweepState) -> None:
        return

    def once_saved(self, action: Callable[[], None]) -> None:
        action()


def replay(job: Job, curve: Curve, state: SweepState | None = None, slots: int = 1) -> SweepState:
    """Begin the job, or go on with `state`."""
    state = state or SweepState("replay", job.spec)
    with (
        tempfile.TemporaryDirectory() as out,
        closing(_NoFiles(spool := Spool(Folder(out), Folder(out)))) as writer,
    ):
        pool, stop = LocalPool([CurveRunner(job, state, curve)] * slots, spool), StopCondition(0, None)
        store = TrialStore(state, writer, None, figures_at_end=False)
        with suppress(Done):
            Controller(store, stop, lambda: pool, pack_size=slots).train(job.make_queue(state))
    return state
