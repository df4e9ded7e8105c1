"""The one training loop. It knows nothing of Ray, of the search or of any particular family."""

import math
import time
from collections.abc import Mapping
from fractions import Fraction
from itertools import islice
from typing import Any

import torch

from raytrain.config.schema import Config
from raytrain.data.batch_loader import BatchLoader
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.datasets import Data
from raytrain.errors import InputError, require
from raytrain.formatting import counted
from raytrain.model.config import config_at
from raytrain.model.family import own_draw
from raytrain.model.members import method_of
from raytrain.model.scoring import Metrics, add_figures, objective_of, score
from raytrain.state.messages import TrainRequest, WorkerResult
from raytrain.state.trial import RAW, Evaluation, LogPoint, finite_or_none
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.distributed import Deadline, DistributedContext
from raytrain.training.lr_schedules import RateFactors
from raytrain.training.meter import Meter, free_memory
from raytrain.training.optimizers import warn_of_idle_models
from raytrain.training.saver import Saver
from raytrain.training.state import Counters, Sums, TrainingState
from raytrain.training.step import Record, Step
from raytrain.training.trees import unpack

# Between evaluations, a checkpoint is taken this often, unless that would take over a twentieth of the time.
_CHECKPOINT_EVERY_SECONDS, _CHECKPOINT_TIME_RATIO = 60, 20
# By device, how many steps may be queued before their records are read. A CPU has no queue.
_UNREAD_STEPS = {"cpu": 1, "cuda": 32}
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
    ) -> None:
        self._first_config, self.data, self._eval_share = config, data, eval_share
        self.distributed, self.meter = distributed or DistributedContext(), meter or Meter()
        # The records of each step that has not been read yet, and the log points that no result has yet.
        self._unread: list[list[Record]] = []
        self._steps_per_read = 1
        self.log_points: list[LogPoint] = []
        counters = Counters(**checkpoint.metadata["counters"]) if checkpoint else Counters()
        # A change comes into force only after the evaluation at its step.
        is_evaluated = counters.evaluated_step == counters.step
        self._build(counters.step if is_evaluated else counters.step - 1, checkpoint)
        self.saver = Saver(self.state, checkpoint)
        self._next_save = time.monotonic() + _CHECKPOINT_EVERY_SECONDS

    def train(self, request: TrainRequest, result: WorkerResult) -> None:
        """Train until there is something to report, and put that into `result`. Raises `Diverged`."""
        settings, total_steps = self.config.train, self.schedule.total_steps
        deadline = Deadline(self.distributed, request.seconds)
        save_is_due = self.distributed.any(time.monotonic() > self._next_save)

        while not self._evaluation_is_due():
            require(self.state.counters.step < total_steps, f"the run has done its {total_steps} steps")
            if self.state.counters.step in self._later_changes:
                self._apply_changes()
            self.step()
            if self._has_output(self.state.counters.step) or deadline.has_passed():
                break
        self.read_records()

        step = self.state.counters.step
        is_last = step >= total_steps
        save_is_due |= _every(settings.checkpoint_every_steps, step)
        if self._evaluation_is_due():
            self._evaluate(request.cost_to_beat, result)
            save_is_due = request.save_at_end or not is_last
        wants_figures = _every(settings.figures_every_steps, step) or (is_last and request.figures_at_end)
        if wants_figures and self.distributed.rank == 0:
            weight_set = result.evaluation.weights if result.evaluation else RAW
            with self.meter.timing("figures"), self.state.using(weight_set):
                add_figures(self.state.family, self.data["val"], result)
        if save_is_due:
            self.save(result)

    def step(self) -> None:
        """Queue one step: forward, backward, the optimizers and the EMAs. At times, read the records."""
        state, counters, started = self.state, self.state.counters, time.perf_counter()
        pieces = self.loader.micro_batches(counters.step)
        loaded, self._phase = time.perf_counter(), "in a step"
        self._step.prepare(counters.step, self._factors_at(counters.step))
        try:
            self._unread.append(self._step.run(pieces))
        except ValueError as error:
            if self.loader.smallest_piece == 1 and "more than 1 value per channel" in str(error):
                raise InputError(
                    f"step {counters.step + 1} has a batch of one item, which BatchNorm cannot train on: "
                    "set train.drop_last=true, or drop_last in your own DataLoader, or change the batch size"
                ) from error
            raise
        self._phase = "half updated"
        if state.ema.is_due(updates := counters.updates + len(self._unread)):
            state.ema.update(state.params.averaged_values(), updates, self._step.halted)
        counters.step += 1
        self._phase = "between steps"
        self.meter.items += self.loader.items
        is_full = len(self._unread) >= min(self._steps_per_read, state.loss_scale.steps_to_growth)
        if is_full or self.schedule.evaluates_at(counters.step) or counters.step in self._later_changes:
            self.read_records()
        self.meter.seconds["data"] += loaded - started
        self.meter.seconds["compute"] += time.perf_counter() - loaded

    def read_records(self) -> None:
        """Wait for the device, and count the queued steps. After one that was not finite, none counts."""
        state, counters, steps = self.state, self.state.counters, self._unread
        tensors = [record.numbers for records in steps for record in records]
        numbers = iter((torch.cat(tensors) if len(tensors) > 1 else tensors[0]).tolist() if tensors else ())
        self._unread, self._phase = [], "half updated"
        counters.step -= len(steps)
        for records in steps:
            counters.step += 1
            cause = self._count(records, [list(islice(numbers, len(record.numbers))) for record in records])
            is_due = (
                _every(self._log_every_steps, counters.step) or counters.step == self.schedule.total_steps
            )
            if is_due and counters.logged:
                values = {"effective_lr": self.lr(counters.step - 1), **_means(counters.logged)}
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
            most = 1 if self.loader.stream else _UNREAD_STEPS[self.distributed.device.type]
            self._steps_per_read = min(2 * self._steps_per_read, most)
        self._phase = "between steps"

    def _count(self, records: list[Record], numbers: list[list[float]]) -> str | None:
        """Add one step to the counters. Gives what was not finite, if anything."""
        counters, square = self.state.counters, 0.0
        terms: list[tuple[str, float]] = []
        logged: list[tuple[str, float]] = []
        for record, values in zip(records, numbers, strict=True):
            own, (own_square, *others) = values[: len(record.terms)], values[len(record.terms) :]
            if not all(map(math.isfinite, [*own, own_square])):
                # The update of an earlier stage stands.
                counters.updates += bool(terms)
                return "gradient" if all(map(math.isfinite, own)) else "loss"
            terms += zip(record.terms, own, strict=True)
            logged += [*zip(record.logged, others, strict=True), *record.plain.items()]
            square += own_square
        counters.updates += 1
        self.state.loss_scale.succeed()
        loss = sum(self._step.weights[name] * term for name, term in terms)
        _add(counters.terms, terms)
        _add(counters.logged, [("loss", loss), ("grad_norm", math.sqrt(square))] if terms else [])
        _add(
            counters.logged,
            [(f"train_{name.removeprefix('train_')}", value) for name, value in terms + logged],
        )
        return None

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
        if nan.policy == "rollback":
            self.state.roll_back()
        else:
            positions = self._stream_positions()
            self.state.reinitialise()
            self._open_loader(positions)

    def _has_output(self, step: int) -> bool:
        settings = self.config.train
        return _every(settings.checkpoint_every_steps, step) or _every(settings.figures_every_steps, step)

    def _evaluation_is_due(self) -> bool:
        counters = self.state.counters
        return self.schedule.evaluates_at(counters.step) and counters.evaluated_step < counters.step

    def _evaluate(self, cost_to_beat: float, result: WorkerResult) -> None:
        state, counters = self.state, self.state.counters
        objective = objective_of(self.config, state.family)
        if not counters.evaluated_step and len(state.stages) == 1:
            warn_of_idle_models(self.config, state.params)
        while True:
            scores = self.score_weight_sets()
            costs = {name: objective.cost(objective.read(metrics)) for name, metrics in scores.items()}
            best = min(costs, key=costs.__getitem__)
            if math.isfinite(costs[best]):
                break
            self._apply_nan_policy("objective")
        training = {
            "lr": self.config.optim.lr,
            "effective_lr": self.lr(counters.step - 1),
            "updates": counters.updates,
            **{f"train_{name}": mean for name, mean in _means(counters.terms).items()},
        }
        counters.evaluated_step, counters.terms = counters.step, {}
        if self._factors.needs_costs:
            counters.costs.append(costs[RAW])
        number = self.schedule.evaluation_number(counters.step)
        finite = {name: finite_or_none(metrics) for name, metrics in scores.items()}
        value = scores[best][objective.metric]
        result.evaluation = Evaluation(counters.step, number, finite, best, value, finite_or_none(training))
        result.cost = costs[best]
        with self.meter.timing("checkpoint"):
            if math.isfinite(costs[RAW]):
                state.mark_good()
            if costs[best] < cost_to_beat and self.distributed.rank == 0:
                with state.using(best):
                    result.weights = self.saver.weights(state)

    def score_weight_sets(self) -> dict[str, Metrics]:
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
            distinct, own = list(dict.fromkeys(stands_for.values())), {}
            for name in distinct[distributed.rank :: distributed.size]:
                with state.using(name):
                    own[name] = score(state.family, self.data["val"])
            scores = {name: metrics for part in distributed.gather(own) for name, metrics in part.items()}
            return {name: scores[scored] for name, scored in stands_for.items()}

    def save(self, result: WorkerResult) -> None:
        started = time.monotonic()
        with self.meter.timing("checkpoint"):
            streams = self._stream_positions()
            if self.distributed.rank == 0:
                result.checkpoint = self.saver.checkpoint(self.state, streams)
        now = time.monotonic()
        self._next_save = now + max(_CHECKPOINT_EVERY_SECONDS, _CHECKPOINT_TIME_RATIO * (now - started))

    def recover(self) -> bool:
        """After an exception: go back to the end of the last step. False if the state is not sound."""
        if self._phase == "half updated" or self.loader.stream or self._step.halted.item():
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
            checkpoint, self._phase = self.state.save(streams=self._stream_positions()), "half updated"
            # A GPU may have no room for two.
            self.state.release()
            del self.loader, self._step, self._factors
            self._build(self.state.counters.step, checkpoint)
            self.saver.forget_good()

    def _build(self, step: int, checkpoint: Checkpoint | None) -> None:
        """Take the values that are in force after `step` steps."""
        free_memory(self.distributed.device)
        self.config = config = config_at(self._first_config, step)
        self._later_changes = {change.step for change in config.train.changes if change.step > step}
        self.schedule = schedule = BatchSchedule(config, self.data["train"], self._eval_share)
        lengths = set(self.distributed.gather(schedule.total_steps))
        require(len(lengths) == 1, "the workers' data differ in length, so count the run in train.steps")
        self._log_every_steps = config.train.log_every_steps or math.ceil(
            schedule.total_steps / _DEFAULT_LOG_POINTS
        )
        state = TrainingState(config, self.data["train"], self.distributed)
        if checkpoint:
            state.load(checkpoint)
        self._factors = RateFactors(config, state.family, schedule)
        self.state, self._step = state, Step(config, state, self.distributed)
        self._open_loader(checkpoint and unpack(checkpoint.metadata.get("streams"), checkpoint.tensors))
        self._phase = "between steps"

    def _stream_positions(self) -> list[Any] | None:
        return self.distributed.gather(self.loader.stream.position()) if self.loader.stream else None

    def _open_loader(self, positions: Any) -> None:
        """After the family is built, whose constructor may have read from a stream and so moved it."""
        draw = own_draw(self.state.family)
        self.loader = BatchLoader(self.config, draw, self.data["train"], self.schedule, self.distributed)
        if positions and self.loader.stream:
            self.loader.stream.seek(positions)


def _every(interval: int | None, step: int) -> bool:
    return interval is not None and step % interval == 0


def _add(sums: Sums, values: list[tuple[str, float]]) -> None:
    for name, value in values:
        total, count = sums.get(name, (0.0, 0))
        sums[name] = [total + value, count + 1]


def _means(sums: Sums) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items()}
