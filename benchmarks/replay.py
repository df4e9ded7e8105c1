"""A sweep through the real controller, searcher and scheduler, in which learning curves replace training."""

import math
import tempfile
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import chain
from typing import Any

from raytrain.cluster.pool import Pool
from raytrain.config.schema import ScalingConfig
from raytrain.driver.controller import Controller
from raytrain.driver.plan import Plan
from raytrain.driver.recorder import Recorder
from raytrain.driver.request import Request
from raytrain.driver.run import train_all
from raytrain.driver.writer import StateWriter
from raytrain.messages import Answer, Message, StartRequest, StopRequest, TrainRequest, WorkerResult
from raytrain.reporting.outputs import Outputs
from raytrain.state.objective import Objective
from raytrain.state.spec import SweepSpec
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import RAW, Evaluation, Trial
from raytrain.stopping import StopCondition
from raytrain.storage.files import File
from raytrain.storage.folder import Folder
from raytrain.storage.layout import ModelFiles
from raytrain.storage.spool import Spool
from raytrain.storage.trial_logs import TrialLogs
from raytrain.trainables.protocol import PreflightResult, Values
from raytrain.trials.transfer import name_files, store_files

# The objective of a trial with these swept values at its nth evaluation. NaN means that it has diverged.
# It may also give metrics by weight set.
Curve = Callable[[dict, int], float | dict[str, dict[str, float]]]


class Done(Exception):
    """A curve raises this to end the replay, as a kill would."""


class CurveTrainable:
    """As much of a `Trainable` as a replay needs. Its settings are only names."""

    is_script = needs_pause_check = False
    has_baseline = has_checkpoints = keeps_progress = True
    scaling = ScalingConfig()
    fixed_keys = derived_keys = ()

    def __init__(self, baseline: Values, run: PreflightResult, warmup_steps: int = 0) -> None:
        self.baseline, self._run, self._warmup_steps = baseline, run, warmup_steps

    def resolve(self, params: Values) -> Values:
        return self.baseline | params

    def shrunk(self, params: Values, proxy: Values) -> Values:
        return self.resolve(params | proxy)

    def proxy_run(self, proxy: Values) -> PreflightResult:
        return self.preflight()

    def value_of(self, key: str, values: Values) -> Any:
        return self.resolve(values)[key]

    def warmup_steps(self, values: Values) -> int:
        return self._warmup_steps

    def preflight(self) -> PreflightResult:
        return self._run

    def check_trials(self, *trials: Any) -> None:
        """Any values will do."""


class CurveScript(CurveTrainable):
    """A script: its length shows only at its end, and unless it keeps its progress, it starts again."""

    is_script, has_checkpoints = True, False

    def __init__(
        self,
        baseline: Values,
        objective: Objective,
        length_of: Callable[[dict], int],
        keeps_progress: bool = False,
        start_up_seconds: float = 0.0,
    ) -> None:
        super().__init__(baseline, PreflightResult(SweepSpec("train", {}, objective, "curves"), 0, 1))
        self.length_of, self.keeps_progress, self.start_up_seconds = (
            length_of,
            keeps_progress,
            start_up_seconds,
        )


class CurvePool(Pool):
    """Answers each request with the trial's next evaluation, which takes one second of worker time.

    A trainable that is given a function `seconds_of` sets that time from a trial's values.
    """

    def __init__(self, job: Plan, state: SweepState, curve: Curve, files: Spool | None) -> None:
        super().__init__(concurrency=None)
        self._run, self._state, self._curve, self._files = job.preflight, state, curve, files
        self._trainable = job.trainable
        self._seconds_of = getattr(job.trainable, "seconds_of", lambda values: 1.0)
        self._held, self._asked = {"replay": set()}, deque[tuple[str, str]]()

    def _post(self, slot: str, message: Message) -> None:
        if isinstance(message, TrainRequest):
            self._asked.append((slot, message.trial_id))

    def receive(self, timeout_seconds: float) -> list[tuple[str, Answer]]:
        if not self._asked:
            return []
        slot, trial_id = self._asked.popleft()
        result = self._next_result(trial_id)
        if self._files and result.evaluation:
            result.weights = File(b"")
            name_files(result, trial_id)
            store_files(result, self._files)
        return [(slot, result)]

    def _trial(self, trial_id: str) -> Trial:
        trials = chain(reversed(self._state.seed_runs), reversed(self._state.trials))
        return next(trial for trial in trials if trial.id == trial_id)

    def _next_result(self, trial_id: str) -> WorkerResult:
        trial = self._trial(trial_id)
        number = trial.step // self._run.eval_every_steps + 1
        step = min(number * self._run.eval_every_steps, self._run.total_steps)
        return self._evaluated(
            trial, number, WorkerResult(step, self._run.total_steps, seconds={"compute": 1.0})
        )

    def _evaluated(self, trial: Trial, number: int, result: WorkerResult) -> WorkerResult:
        segment, objective = trial.segments[-1], self._state.spec.objective
        values = segment.params | ({"seed": segment.values["seed"]} if trial.source_trial else {})
        for proxy in self._state.spec.proxies:
            values |= {key: self._trainable.value_of(key, segment.values) for key in proxy}
        found = self._curve(values, number)
        result.seconds["compute"] *= self._seconds_of(values)
        scores = found if isinstance(found, dict) else {RAW: {objective.metric: found}}
        if math.isnan(value := scores[best := objective.best_of(scores)][objective.metric]):
            result.divergence = "not finite"
        else:
            result.evaluation = Evaluation(result.step, number, dict(scores), best, value, {})
        return result


class ScriptPool(CurvePool):
    """Answers as the runner of a script does, which ends only after its last report."""

    def __init__(self, job: Plan, state: SweepState, curve: Curve, files: Spool | None) -> None:
        super().__init__(job, state, curve, files)
        self._script, self._messages = job.trainable, dict[str, Message]()

    def _post(self, slot: str, message: Message) -> None:
        if isinstance(message, TrainRequest | StopRequest):
            self._messages[message.trial_id] = message
            (self._asked.append if self._takes_time(message) else self._asked.appendleft)(
                (slot, message.trial_id)
            )

    def _takes_time(self, message: Message) -> bool:
        trial = self._trial(message.trial_id)
        return isinstance(message, TrainRequest) and trial.step < self._script.length_of(
            trial.segments[0].params
        )

    def _next_result(self, trial_id: str) -> WorkerResult:
        trial, message = self._trial(trial_id), self._messages.pop(trial_id)
        if not self._takes_time(message):
            return WorkerResult(trial.step, has_exited=True, is_complete=isinstance(message, TrainRequest))
        is_start, done = isinstance(message, StartRequest), trial.step
        if self._script.keeps_progress and trial.evaluations[done:]:
            # A continued run offers its earlier reports again.
            seconds = {"compute": is_start * self._script.start_up_seconds}
            return WorkerResult(
                done + 1, evaluation=trial.evaluations[done], seconds=seconds, is_running=True
            )
        seconds = {"compute": 1.0 + is_start * self._script.start_up_seconds}
        return self._evaluated(trial, done + 1, WorkerResult(done + 1, seconds=seconds, is_running=True))


class _NoFiles(StateWriter):
    """Replays are run by the thousand, and only their state is looked at."""

    def __init__(self, spool: Spool) -> None:
        super().__init__(
            spool, Outputs(spool.folder, lambda *model: ModelFiles({}, {})), TrialLogs(spool.folder), []
        )

    def save_when_due(self, state: SweepState) -> None:
        return

    def once_saved(self, action: Callable[[], None]) -> None:
        action()


def replay(
    job: Plan,
    curve: Curve,
    state: SweepState | None = None,
    slots: int = 1,
    options: Request | None = None,
    kind: type[CurvePool] | None = None,
) -> SweepState:
    """Begin the job, or go on with `state`. With `options`, there are files, and so finalists."""
    state = state or SweepState("replay", job.spec)
    with (
        tempfile.TemporaryDirectory() as out,
        closing(_NoFiles(spool := Spool(Folder(out), Folder(out)))) as writer,
    ):
        kind = kind or (ScriptPool if isinstance(job.trainable, CurveScript) else CurvePool)
        pool, stop = kind(job, state, curve, spool if options else None), StopCondition(0)
        recorder = Recorder(state, writer, job, figures_at_end=False)
        with suppress(Done):
            controller = Controller(recorder, stop, lambda: pool, pack_size=slots)
            train_all(controller, job.make_queue(state), state, stop, options or Request())
    return state
