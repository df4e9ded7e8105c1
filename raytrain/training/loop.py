"""The one training loop. It knows nothing of Ray, of the search or of any particular family."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal

from raytrain.config.schema import Config
from raytrain.data.batch_loader import BatchLoader
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.datasets import Data
from raytrain.errors import InputError, require
from raytrain.formatting import counted
from raytrain.messages import TrainRequest, WorkerResult
from raytrain.model.config import config_at
from raytrain.model.family import own_draw
from raytrain.model.members import method_of
from raytrain.model.scoring import add_figures, objective_of
from raytrain.state.objective import Objective
from raytrain.state.trial import RAW, Evaluation, LogPoint, SnapshotRef, finite_or_none
from raytrain.training import evaluation, records
from raytrain.training.attributes import Attributes, Saved
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.distributed import Deadline, DistributedContext
from raytrain.training.evaluation import Scores
from raytrain.training.lr_schedules import RateFactors
from raytrain.training.meter import Meter, free_memory
from raytrain.training.optimizers import warn_of_idle_models
from raytrain.training.saver import Saver
from raytrain.training.state import Counters, TrainingState
from raytrain.training.state_encoding import decode
from raytrain.training.step import Step

# Between evaluations, a checkpoint is taken this often, unless that would take over a twentieth of the time.
_CHECKPOINT_EVERY_SECONDS, _CHECKPOINT_TIME_RATIO = 60, 20
# The loop queues at most this many steps before it reads their records. A CPU has no queue.
_UNREAD_STEPS = {"cpu": 1, "gpu": 32}
_DEFAULT_LOG_POINTS = 50


class Diverged(Exception):
    """Training is not finite, and the NaN policy has no reset left."""


class Trainer:
    """Trains one config on one rank. Every rank of a trial makes the same calls."""

    def __init__(
        self,
        config: Config,
        data: Mapping[str, Data],
        distributed: DistributedContext | None = None,
        meter: Meter | None = None,
        checkpoint: Checkpoint | None = None,
        eval_share: Fraction | None = None,
        make_step: Callable[[Config, TrainingState, DistributedContext], Step] = Step,
    ) -> None:
        self._make_step = make_step
        self._first_config, self.data, self._eval_share = config, data, eval_share
        self.distributed, self.meter = distributed or DistributedContext(), meter or Meter()
        # The records of the queued steps stay on the device until `read_records` fetches them.
        self._unread: list[list[records.Record]] = []
        self._steps_per_read = 1
        self._phase: Literal["between steps", "in a step", "half updated"]
        # A brief evaluation scores only this weight set, which was the best at the last evaluation.
        self._leader: str | None
        self.log_points: list[LogPoint] = []
        counters = Counters(**checkpoint.metadata["counters"]) if checkpoint else Counters()
        # An entry of `train.changes` comes into force only after the evaluation at its step.
        is_evaluated = counters.evaluated_step == counters.step
        self._build(counters.step if is_evaluated else counters.step - 1, checkpoint)
        self.saver = Saver(self.state, checkpoint)
        self._next_save = time.monotonic() + _CHECKPOINT_EVERY_SECONDS

    def train(self, request: TrainRequest, result: WorkerResult) -> Iterator[None]:
        """Trains until there is something to report, and puts that into `result`. Raises `Diverged`.

        The generator yields after queueing steps, so that the other trials of a pack can queue theirs.
        """
        is_overdue = self.distributed.any(time.monotonic() > self._next_save)
        yield from self._take_steps(request.seconds)

        if has_output := self._output_is_due():
            self._step.verify()
        saves = self._checkpoint_is_due(request, is_overdue)
        if self._evaluation_is_due():
            self._evaluate(request, result)
        if self._figures_are_due(request):
            self._draw_figures(result)
        if self._snapshot_is_due(request):
            self._take_snapshot(result)
        if saves:
            self.save(result)
        elif has_output:
            # The family's own code has run, and may have changed what a captured step should do.
            self._step.verify()

    # Steps

    def _take_steps(self, seconds: float) -> Iterator[None]:
        """Takes steps until an output is due or the time is up."""
        deadline, total_steps = Deadline(self.distributed, seconds), self.schedule.total_steps
        while not self._evaluation_is_due():
            require(self.state.counters.step < total_steps, f"the run has done its {total_steps} steps")
            if self.state.counters.step in self._later_changes:
                self._apply_changes()
            self.queue_step()
            if self.state.counters.step % self.steps_per_turn == 0:
                yield
            self.read_records_if_due()
            if self._file_is_due() or deadline.has_passed():
                break
        self.read_records()

    def step(self) -> None:
        self.queue_step()
        self.read_records_if_due()

    def queue_step(self) -> None:
        """Queues the forward and backward passes, and the updates of the optimizers and the EMAs."""
        state, counters, started = self.state, self.state.counters, time.perf_counter()
        items = self._step.load(self.loader, counters.step)
        loaded, self._phase = time.perf_counter(), "in a step"
        self._step.prepare(counters.step, self._factors_at(counters.step))
        updates = counters.updates + len(self._unread) + 1
        if updates_ema := state.ema.is_due(updates):
            state.ema.prepare(updates)
        try:
            self._unread.append(self._step.run(updates_ema))
        except ValueError as error:
            if self.loader.smallest_piece == 1 and "more than 1 value per channel" in str(error):
                raise InputError(
                    f"step {counters.step + 1} has a batch of one item, which BatchNorm cannot train on: "
                    "set train.drop_last=true, or drop_last in your own DataLoader, or change the batch size"
                ) from error
            raise
        counters.step += 1
        self._phase = "between steps"
        self.meter.items += items
        self.meter.seconds["data"] += loaded - started
        self.meter.seconds["compute"] += time.perf_counter() - loaded

    def read_records_if_due(self) -> None:
        step, started = self.state.counters.step, time.perf_counter()
        is_full = len(self._unread) >= min(self._steps_per_read, self.state.loss_scale.steps_to_growth)
        if is_full or self.schedule.evaluates_at(step) or step in self._later_changes:
            self.read_records()
            self.meter.seconds["compute"] += time.perf_counter() - started

    def read_records(self) -> None:
        """Waits for the device, and counts the queued steps up to the first that was not finite."""
        counters, steps = self.state.counters, records.read(self._unread)
        self._unread, self._phase = [], "half updated"
        counters.step -= len(steps)
        for step in steps:
            counters.step += 1
            not_finite = records.count(step, self._step.weights, counters)
            self._log_if_due()
            if not_finite:
                self._handle_bad_step(not_finite)
                break
            self.state.loss_scale.succeed()
        else:
            # A stream cannot give a batch again, so none of its steps may be queued behind a bad one.
            most = 1 if self.loader.stream else _UNREAD_STEPS["cpu" if self._step.halted.is_cpu else "gpu"]
            self._steps_per_read = min(2 * self._steps_per_read, most)
        self._phase = "between steps"

    def _log_if_due(self) -> None:
        counters = self.state.counters
        if (_every(self._log_every_steps, counters.step) or self._is_last_step()) and counters.logged:
            values = {"effective_lr": self.lr(counters.step - 1), **records.means(counters.logged)}
            self.log_points.append(LogPoint.rounded(counters.step, values))
            counters.logged = {}

    def take_log_points(self) -> list[LogPoint]:
        taken, self.log_points = self.log_points, []
        return taken

    def _factors_at(self, step: int) -> dict[str, float]:
        return self._factors.at(step, self.state.counters.schedule_start, self.state.counters.costs)

    def lr(self, step: int) -> float:
        """The first optimizer's first learning rate in the update that follows `step` finished steps."""
        first = next(iter(self.state.optimizers.values()))
        factor = self._factors_at(step).get(first.group_models[0], 1.0)
        return float(first.settings[0].get("lr") or 0) * factor

    @property
    def is_captured(self) -> bool:
        return self._step.is_captured

    @property
    def steps_per_turn(self) -> int:
        return self._step.steps_per_turn

    @property
    def gains_from_pack(self) -> bool | None:
        # With a stream or loader workers, each trial of a pack would need its own.
        return self.loader.can_skip_steps and self._step.gains_from_pack

    # What is due at the current step

    def _is_last_step(self) -> bool:
        return self.state.counters.step >= self.schedule.total_steps

    def _output_is_due(self) -> bool:
        return self._evaluation_is_due() or self._file_is_due()

    def _evaluation_is_due(self) -> bool:
        counters = self.state.counters
        return self.schedule.evaluates_at(counters.step) and counters.evaluated_step < counters.step

    def _file_is_due(self) -> bool:
        """Whether the config asks for a snapshot, a checkpoint or figures."""
        settings, step = self.config.train, self.state.counters.step
        intervals = settings.checkpoint_every_steps, settings.figures_every_steps
        return self.schedule.keeps_at(step) or any(_every(interval, step) for interval in intervals)

    def _figures_are_due(self, request: TrainRequest) -> bool:
        is_periodic = _every(self.config.train.figures_every_steps, self.state.counters.step)
        return self.distributed.rank == 0 and (
            is_periodic or (self._is_last_step() and request.figures_at_end)
        )

    def _snapshot_is_due(self, request: TrainRequest) -> bool:
        is_kept = request.save_at_end and self.schedule.keeps_at(self.state.counters.step)
        return self.distributed.rank == 0 and is_kept

    def _checkpoint_is_due(self, request: TrainRequest, is_overdue: bool) -> bool:
        """A full evaluation comes with a checkpoint, since the scheduler may pause the trial there."""
        if self._evaluation_is_due() and not self._may_evaluate_briefly(request):
            return request.save_at_end or not self._is_last_step()
        return is_overdue or _every(self.config.train.checkpoint_every_steps, self.state.counters.step)

    def _may_evaluate_briefly(self, request: TrainRequest) -> bool:
        """Between rungs, full evaluations and checkpoints would take most of a captured pack's time."""
        is_rung = self.schedule.evaluation_number(self.state.counters.step) >= request.wait_at
        is_decisive = is_rung or self._is_last_step() or request.is_baseline
        is_packed = self._step.is_captured and self.config.scaling.pack_size > 1
        return is_packed and self._leader is not None and not is_decisive

    # Outputs

    def _evaluate(self, request: TrainRequest, result: WorkerResult) -> None:
        state, counters = self.state, self.state.counters
        objective = request.objective or objective_of(self.config, state.family)
        if not counters.evaluated_step and len(state.stages) == 1:
            warn_of_idle_models(self.config, state.params)
        scores = self._finite_scores(request, objective)
        costs = evaluation.costs_of(scores, objective)
        best, baseline_best = objective.best_of(scores), objective.best_of(scores, request.baseline_sets)
        result.evaluation = Evaluation(
            counters.step,
            self.schedule.evaluation_number(counters.step),
            {name: finite_or_none(metrics) for name, metrics in scores.items()},
            best,
            scores[best][objective.metric],
            finite_or_none(self._training_metrics()),
        )
        result.rank_key = objective.rank_key(scores[best])
        result.baseline_rank_key = objective.rank_key(scores[baseline_best])

        counters.evaluated_step, counters.terms = counters.step, {}
        if self._factors.needs_costs:
            # A `plateau` schedule needs the raw weights' score each time, so no evaluation is brief.
            counters.costs.append(costs[RAW])
        else:
            self._leader = best
        with self.meter.timing("checkpoint"):
            if math.isfinite(costs.get(RAW, costs[best])):
                state.mark_good()
            if self.distributed.rank == 0:
                evaluation.add_best_weights(result, request, best, baseline_best, state, self.saver)

    def _finite_scores(self, request: TrainRequest, objective: Objective) -> Scores:
        """A brief evaluation scores only the leader, as long as that beats the trial's best so far."""
        leader = self._leader if self._may_evaluate_briefly(request) else None
        while True:
            scores = self.score_weight_sets([leader]) if leader else {}
            if not any(objective.rank_key(metrics) < request.to_beat for metrics in scores.values()):
                scores = self.score_weight_sets()
            if evaluation.has_finite_best(scores, objective):
                return scores
            self._apply_nan_policy("objective")

    def score_weight_sets(self, only: Sequence[str] = ()) -> Scores:
        with self.meter.timing("evaluation"):
            return evaluation.score_weight_sets(self.state, self.data["val"], self.distributed, only)

    def _training_metrics(self) -> dict[str, float]:
        counters = self.state.counters
        return {
            "lr": self.config.optim.lr,
            "effective_lr": self.lr(counters.step - 1),
            "updates": counters.updates,
            **{f"train_{name}": mean for name, mean in records.means(counters.terms).items()},
        }

    def _draw_figures(self, result: WorkerResult) -> None:
        weight_set = result.evaluation.weights if result.evaluation else RAW
        with self.meter.timing("figures"), self.state.using(weight_set):
            add_figures(self.state.family, self.data["val"], result)

    def _take_snapshot(self, result: WorkerResult) -> None:
        counters = self.state.counters
        with self.meter.timing("checkpoint"):
            result.snapshot = self.saver.snapshot(self.state)
            result.snapshot_ref = SnapshotRef(counters.step, counters.updates, self.state.resets)

    def save(self, result: WorkerResult, is_alone: bool = False) -> None:
        """With `is_alone`, the other ranks are not asked for their state, since they may never answer."""
        self._step.verify()
        started = time.monotonic()
        with self.meter.timing("checkpoint"):
            of_ranks, result.why_unsaved = self._state_of_ranks(is_alone)
            if self.distributed.rank == 0:
                result.checkpoint = self.saver.checkpoint(self.state, of_ranks)
        now = time.monotonic()
        self._next_save = now + max(_CHECKPOINT_EVERY_SECONDS, _CHECKPOINT_TIME_RATIO * (now - started))

    # NaN and exceptions

    def _handle_bad_step(self, cause: str) -> None:
        self._step.undo()
        # Bad steps come in bursts, and each one wastes the steps that were queued behind it.
        self._steps_per_read = 1
        # Under fp16, gradients that overflow only call for a smaller loss scale.
        if cause == "loss" or not self.state.loss_scale.back_off():
            self._apply_nan_policy(cause)

    def _apply_nan_policy(self, cause: str) -> None:
        """`cause` names what is not finite: the loss, the gradient or the objective."""
        self._step.verify()
        counters, nan = self.state.counters, self.config.nan
        # Skipping changes no weight, so the same evaluation would follow.
        is_futile = nan.policy == "skip" and cause == "objective"
        if nan.policy == "stop" or is_futile or len(counters.reset_steps) >= nan.max_resets:
            after = f" after {counted(len(counters.reset_steps), 'reset')}" if counters.reset_steps else ""
            if cause == "gradient" and method_of(self.state.family, "loss_counts"):
                after += ". If a term divides by a count that can be 0, clamp that to 1"
            raise Diverged(f"the {cause} is not finite at step {counters.step}{after}")
        counters.reset_steps.append(counters.step)
        if nan.policy == "skip":
            return
        counters.terms, counters.logged = {}, {}
        self._step.forget()
        if nan.policy == "rollback":
            self.state.roll_back()
        else:
            positions = self._stream_positions()
            self.state.reinitialise()
            self._open_loader(positions)

    def recover(self) -> bool:
        """After an exception, goes back to the end of the last step. Returns False if that is impossible."""
        if self._phase == "half updated" or self.loader.stream or self._step.halted.item():
            return False
        # What the failed step has done to plain attributes cannot be undone.
        if self._attributes.changed():
            return False
        if self._phase == "in a step":
            if self._step.has_updated:
                return False
            self._step.undo()
        self.read_records()
        return True

    # Building and restoring

    def _apply_changes(self) -> None:
        """Rebuilds the trainer from a checkpoint, so that a changed value acts as it does after a resume."""
        with self.meter.timing("setup"):
            self._step.verify()
            checkpoint, self._phase = self.state.save(of_ranks=self._state_of_ranks()[0]), "half updated"
            # The old state is dropped first, since a GPU may have no room for two.
            self.state.release()
            del self.loader, self._step, self._factors, self._attributes
            self._build(self.state.counters.step, checkpoint)
            self.saver.forget_good()

    def _build(self, step: int, checkpoint: Checkpoint | None) -> None:
        """Builds the state, the step and the loader from the config that is in force after `step` steps."""
        free_memory(self.distributed.device)
        self.config = config = config_at(self._first_config, step)
        self._leader = None
        self._later_changes = {change.step for change in config.train.changes if change.step > step}
        self.schedule = schedule = BatchSchedule(config, self.data["train"], self._eval_share)
        lengths = set(self.distributed.gather(schedule.total_steps))
        require(len(lengths) == 1, "the workers' data differ in length, so count the run in train.steps")
        default_interval = math.ceil(schedule.total_steps / _DEFAULT_LOG_POINTS)
        self._log_every_steps = config.train.log_every_steps or default_interval
        state = TrainingState(replace(config, ema=schedule.ema), self.data["train"], self.distributed)
        if checkpoint:
            state.load(checkpoint)
        self._factors = RateFactors(config, state.family, schedule)
        self.state, self._step = state, self._make_step(config, state, self.distributed)
        self._attributes = Attributes(state.family, self.data, config)
        self.why_inexact = self._restore_rank(checkpoint)
        self._phase = "between steps"

    def _restore_rank(self, checkpoint: Checkpoint | None) -> str | None:
        """Restores this rank's stream and attributes. Returns why the resume is not exact, if it is not."""
        self._open_loader(_stored(checkpoint, "streams"))
        saved = _stored(checkpoint, "attributes") or [{}]
        if own := saved[self.distributed.rank % len(saved)]:
            self._attributes.restore(own, self.distributed.device)
        if (stream := self.loader.stream) and self.distributed.any(not stream.is_exact):
            return "the stream of the split 'train' does not resume exactly"
        return _why_incomplete(saved)

    def _state_of_ranks(self, is_alone: bool = False) -> tuple[dict[str, Any], str | None]:
        """Each rank's stream position and attributes, and why some state is missing from them, if any is."""
        positions, own = self._stream_positions(), self._attributes.changed()
        saved = [own] if is_alone else self.distributed.gather(own)
        return {"streams": positions, "attributes": saved if any(saved) else None}, _why_incomplete(saved)

    def _stream_positions(self) -> list[Any] | None:
        return self.distributed.gather(self.loader.stream.position()) if self.loader.stream else None

    def _open_loader(self, positions: Any) -> None:
        """Call this after the family is built, since its constructor may read from a stream and move it."""
        draw = own_draw(self.state.family)
        self.loader = BatchLoader(self.config, draw, self.data["train"], self.schedule, self.distributed)
        if positions and self.loader.stream:
            self.loader.stream.seek(positions)


def _why_incomplete(attributes: list[Saved]) -> str | None:
    lost = next((each["lost"] for each in attributes if each.get("lost")), None)
    return lost and f"a checkpoint cannot hold {lost}, which training changes"


def _stored(checkpoint: Checkpoint | None, name: str) -> Any:
    return checkpoint and decode(checkpoint.metadata.get(name), checkpoint.tensors)


def _every(interval: int | None, step: int) -> bool:
    return interval is not None and step % interval == 0
