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
from raytrain.model.scoring import Metrics, add_figures, objective_of, score
from raytrain.state.trial import RAW, Evaluation, LogPoint, SnapshotRef, finite_or_none
from raytrain.storage.files import File
from raytrain.training import records
from raytrain.training.attributes import Attributes, Saved
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.distributed import Deadline, DistributedContext
from raytrain.training.lr_schedules import RateFactors
from raytrain.training.meter import Meter, free_memory
from raytrain.training.optimizers import warn_of_idle_models
from raytrain.training.saver import Saver
from raytrain.training.state import Counters, TrainingState
from raytrain.training.state_encoding import decode
from raytrain.training.step import Step

# Between evaluations, a checkpoint is taken this often, unless that would take over a twentieth of the time.
_CHECKPOINT_EVERY_SECONDS, _CHECKPOINT_TIME_RATIO = 60, 20
# By device, how many steps may be queued before their records are read. A CPU has no queue.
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
        # The records of each step that has not been read yet, and the log points that no result has yet.
        self._unread: list[list[records.Record]] = []
        self._steps_per_read = 1
        self._phase: Literal["between steps", "in a step", "half updated"]
        # The weight set that has led at the last evaluation.
        self._leader: str | None
        self.log_points: list[LogPoint] = []
        counters = Counters(**checkpoint.metadata["counters"]) if checkpoint else Counters()
        # A change comes into force only after the evaluation at its step.
        is_evaluated = counters.evaluated_step == counters.step
        self._build(counters.step if is_evaluated else counters.step - 1, checkpoint)
        self.saver = Saver(self.state, checkpoint)
        self._next_save = time.monotonic() + _CHECKPOINT_EVERY_SECONDS

    def train(self, request: TrainRequest, result: WorkerResult) -> Iterator[None]:
        """Train until there is something to report, and put that into `result`. Raises `Diverged`.

        It yields after queueing steps, so that other trials can queue theirs while the device works.
        """
        settings, total_steps = self.config.train, self.schedule.total_steps
        deadline = Deadline(self.distributed, request.seconds)
        save_is_due = self.distributed.any(time.monotonic() > self._next_save)

        while not self._evaluation_is_due():
            require(self.state.counters.step < total_steps, f"the run has done its {total_steps} steps")
            if self.state.counters.step in self._later_changes:
                self._apply_changes()
            self.queue_step()
            if self.state.counters.step % self.steps_per_turn == 0:
                yield
            self.read_records_if_due()
            if self._has_output(self.state.counters.step) or deadline.has_passed():
                break
        self.read_records()

        step = self.state.counters.step
        if has_output := self._evaluation_is_due() or self._has_output(step):
            self._step.verify()
        is_last = step >= total_steps
        save_is_due |= _every(settings.checkpoint_every_steps, step)
        if self._evaluation_is_due():
            is_brief = self._is_between_rungs(request)
            self._evaluate(request, result, is_brief)
            save_is_due = save_is_due if is_brief else request.save_at_end or not is_last
        wants_figures = _every(settings.figures_every_steps, step) or (is_last and request.figures_at_end)
        if wants_figures and self.distributed.rank == 0:
            weight_set = result.evaluation.weights if result.evaluation else RAW
            with self.meter.timing("figures"), self.state.using(weight_set):
                add_figures(self.state.family, self.data["val"], result)
        if request.save_at_end and self.schedule.keeps_at(step) and self.distributed.rank == 0:
            with self.meter.timing("checkpoint"):
                result.snapshot = self.saver.snapshot(self.state)
                result.snapshot_ref = SnapshotRef(step, self.state.counters.updates, self.state.resets)
        if save_is_due:
            self.save(result)
        elif has_output:
            # The family's own code has run, and may have changed what the next steps do.
            self._step.verify()

    @property
    def is_captured(self) -> bool:
        return self._step.is_captured

    @property
    def steps_per_turn(self) -> int:
        return self._step.steps_per_turn

    @property
    def gains_from_pack(self) -> bool | None:
        # Each trial would have its own stream of data, or its own loader workers.
        return self.loader.can_skip_steps and self._step.gains_from_pack

    def take_log_points(self) -> list[LogPoint]:
        taken, self.log_points = self.log_points, []
        return taken

    def step(self) -> None:
        self.queue_step()
        self.read_records_if_due()

    def queue_step(self) -> None:
        """Forward, backward, the optimizers and the EMAs."""
        state, counters, started = self.state, self.state.counters, time.perf_counter()
        items = self._step.load(self.loader, counters.step)
        loaded, self._phase = time.perf_counter(), "in a step"
        self._step.prepare(counters.step, self._factors_at(counters.step))
        if averages := state.ema.is_due(updates := counters.updates + len(self._unread) + 1):
            state.ema.prepare(updates)
        try:
            self._unread.append(self._step.run(averages))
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
        """Wait for the device, and count the queued steps. After one that was not finite, none counts."""
        state, counters, steps = self.state, self.state.counters, records.read(self._unread)
        self._unread, self._phase = [], "half updated"
        counters.step -= len(steps)
        for step in steps:
            counters.step += 1
            if not (cause := records.count(step, self._step.weights, counters)):
                state.loss_scale.succeed()
            is_due = (
                _every(self._log_every_steps, counters.step) or counters.step == self.schedule.total_steps
            )
            if is_due and counters.logged:
                values = {"effective_lr": self.lr(counters.step - 1), **records.means(counters.logged)}
                self.log_points.append(LogPoint.rounded(counters.step, values))
                counters.logged = {}
            if cause:
                self._step.undo()
                # Trouble comes in bursts, and each time the steps that were queued behind it are lost.
                self._steps_per_read = 1
                # Under fp16, gradients that overflow only ask for a smaller scale.
                if cause == "loss" or not state.loss_scale.back_off():
                    self._apply_nan_policy(cause)
                break
        else:
            # A stream cannot give a batch again.
            most = 1 if self.loader.stream else _UNREAD_STEPS["cpu" if self._step.halted.is_cpu else "gpu"]
            self._steps_per_read = min(2 * self._steps_per_read, most)
        self._phase = "between steps"

    def _factors_at(self, step: int) -> dict[str, float]:
        return self._factors.at(step, self.state.counters.schedule_start, self.state.counters.costs)

    def lr(self, step: int) -> float:
        """The first optimizer's first rate in the update that follows `step` finished steps."""
        first = next(iter(self.state.optimizers.values()))
        return float(first.settings[0].get("lr") or 0) * self._factors_at(step).get(
            first.group_models[0], 1.0
        )

    def _apply_nan_policy(self, cause: str) -> None:
        """Models, optimizers, EMAs and buffers recover together."""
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

    def _has_output(self, step: int) -> bool:
        settings = self.config.train
        intervals = settings.checkpoint_every_steps, settings.figures_every_steps
        return self.schedule.keeps_at(step) or any(_every(interval, step) for interval in intervals)

    def _evaluation_is_due(self) -> bool:
        counters = self.state.counters
        return self.schedule.evaluates_at(counters.step) and counters.evaluated_step < counters.step

    def _is_between_rungs(self, request: TrainRequest) -> bool:
        """In a pack of captured trials, evaluations and checkpoints would take most of the host's time."""
        step = self.state.counters.step
        is_decisive = (
            self.schedule.evaluation_number(step) >= request.wait_at or step >= self.schedule.total_steps
        )
        is_packed = self._step.is_captured and self.config.scaling.pack_size > 1
        return is_packed and self._leader is not None and not (is_decisive or request.is_baseline)

    def _evaluate(self, request: TrainRequest, result: WorkerResult, is_brief: bool) -> None:
        """A brief evaluation scores only the leading weight set, as long as that sets the trial's record."""
        state, counters = self.state, self.state.counters
        objective = request.objective or objective_of(self.config, state.family)
        if not counters.evaluated_step and len(state.stages) == 1:
            warn_of_idle_models(self.config, state.params)
        while True:
            scores = self.score_weight_sets([self._leader]) if is_brief and self._leader else {}
            if not any(objective.rank_key(metrics) < request.to_beat for metrics in scores.values()):
                scores = self.score_weight_sets()
            costs = {name: objective.cost(objective.read(metrics)) for name, metrics in scores.items()}
            best = objective.best_of(scores)
            if math.isfinite(costs[best]):
                break
            self._apply_nan_policy("objective")
        training = {
            "lr": self.config.optim.lr,
            "effective_lr": self.lr(counters.step - 1),
            "updates": counters.updates,
            **{f"train_{name}": mean for name, mean in records.means(counters.terms).items()},
        }
        counters.evaluated_step, counters.terms = counters.step, {}
        self._leader = None if self._factors.needs_costs else best
        if self._factors.needs_costs:
            counters.costs.append(costs[RAW])
        number = self.schedule.evaluation_number(counters.step)
        finite = {name: finite_or_none(metrics) for name, metrics in scores.items()}
        value = scores[best][objective.metric]
        result.evaluation = Evaluation(counters.step, number, finite, best, value, finite_or_none(training))
        own = objective.best_of(scores, request.baseline_sets)
        result.rank_key, result.baseline_rank_key = (objective.rank_key(scores[n]) for n in (best, own))
        with self.meter.timing("checkpoint"):
            if math.isfinite(costs.get(RAW, costs[best])):
                state.mark_good()
            if result.rank_key < request.to_beat:
                result.weights = self._weights(best)
            if result.baseline_rank_key < request.baseline_to_beat and not (result.weights and own == best):
                result.baseline_weights = self._weights(own)

    def _weights(self, weight_set: str) -> File | None:
        if self.distributed.rank:
            return None
        with self.state.using(weight_set):
            return self.saver.weights(self.state)

    def score_weight_sets(self, only: Sequence[str] = ()) -> dict[str, Metrics]:
        """Validation metrics of the raw weights and of each EMA.

        Each rank scores some of the weight sets on the whole split, so that a metric which is fitted on
        a whole split stays right.
        """
        state, distributed = self.state, self.distributed
        with self.meter.timing("evaluation"):
            # BatchNorm sees other items on each rank; the first rank's statistics are the model's.
            averaged = [tensor for name, tensor in state.ema.state().items() if "/buffers/" in name]
            distributed.copy_from_first([*state.params.buffers.dense().values(), *averaged])
            stands_for = {RAW: RAW} | state.ema.representatives(state.counters.updates)
            stands_for = {name: name for name in only} or stands_for
            distinct, own = list(dict.fromkeys(stands_for.values())), {}
            for name in distinct[distributed.rank :: distributed.size]:
                with state.using(name):
                    own[name] = score(state.family, self.data["val"])
            scores = {name: metrics for part in distributed.gather(own) for name, metrics in part.items()}
            return {name: scores[scored] for name, scored in stands_for.items()}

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

    def recover(self) -> bool:
        """After an exception: go back to the end of the last step. False if the state is not sound."""
        if self._phase == "half updated" or self.loader.stream or self._step.halted.item():
            return False
        # Nothing can take back what the failed step has done to plain attributes.
        if self._attributes.changed():
            return False
        if self._phase == "in a step":
            if self._step.has_updated:
                return False
            self._step.undo()
        self.read_records()
        return True

    def _apply_changes(self) -> None:
        """Rebuilding from a checkpoint makes a value that changes here act as it does after a resume."""
        with self.meter.timing("setup"):
            self._step.verify()
            checkpoint, self._phase = self.state.save(of_ranks=self._state_of_ranks()[0]), "half updated"
            # A GPU may have no room for two.
            self.state.release()
            del self.loader, self._step, self._factors, self._attributes
            self._build(self.state.counters.step, checkpoint)
            self.saver.forget_good()

    def _build(self, step: int, checkpoint: Checkpoint | None) -> None:
        """Take the values that are in force after `step` steps."""
        free_memory(self.distributed.device)
        self.config = config = config_at(self._first_config, step)
        self._leader = None
        self._later_changes = {change.step for change in config.train.changes if change.step > step}
        self.schedule = schedule = BatchSchedule(config, self.data["train"], self._eval_share)
        lengths = set(self.distributed.gather(schedule.total_steps))
        require(len(lengths) == 1, "the workers' data differ in length, so count the run in train.steps")
        self._log_every_steps = config.train.log_every_steps or math.ceil(
            schedule.total_steps / _DEFAULT_LOG_POINTS
        )
        state = TrainingState(replace(config, ema=schedule.ema), self.data["train"], self.distributed)
        if checkpoint:
            state.load(checkpoint)
        self._factors = RateFactors(config, state.family, schedule)
        self.state, self._step = state, self._make_step(config, state, self.distributed)
        self._attributes = Attributes(state.family, self.data, config)
        self._open_loader(_stored(checkpoint, "streams"))
        saved = _stored(checkpoint, "attributes") or [{}]
        if own := saved[self.distributed.rank % len(saved)]:
            self._attributes.restore(own, self.distributed.device)
        # Why the checkpoint has not brought everything back, if it has not.
        self.why_inexact = _why_incomplete(saved)
        if (stream := self.loader.stream) and self.distributed.any(not stream.is_exact):
            self.why_inexact = "the stream of the split 'train' does not resume exactly"
        self._phase = "between steps"

    def _state_of_ranks(self, is_alone: bool = False) -> tuple[dict[str, Any], str | None]:
        """What each rank has beyond the `TrainingState`, and why that is not all, if it is not."""
        positions, own = self._stream_positions(), self._attributes.changed()
        saved = [own] if is_alone else self.distributed.gather(own)
        return {"streams": positions, "attributes": saved if any(saved) else None}, _why_incomplete(saved)

    def _stream_positions(self) -> list[Any] | None:
        return self.distributed.gather(self.loader.stream.position()) if self.loader.stream else None

    def _open_loader(self, positions: Any) -> None:
        """After the family is built, whose constructor may have read from a stream and so moved it."""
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
