"""The one training loop. It knows nothing of Ray, of the search or of any particular family."""

import math
import time
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from raytrain.config.schema import Config
from raytrain.data.batch_loader import BatchLoader
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.data.datasets import Batch, Data
from raytrain.errors import InputError, require
from raytrain.formatting import counted
from raytrain.model.build import term_weights
from raytrain.model.config import config_at
from raytrain.model.family import Family
from raytrain.model.scoring import Metrics, add_figures, objective_of, score
from raytrain.state.messages import TrainRequest, WorkerResult
from raytrain.state.trial import RAW, Evaluation, finite_or_none
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.distributed import Deadline, DistributedContext
from raytrain.training.lr_schedules import lr_factor
from raytrain.training.meter import Meter, free_memory
from raytrain.training.saver import Saver
from raytrain.training.state import Counters, TrainingState

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Between evaluations, a checkpoint is taken this often, unless that would take over a twentieth of the time.
_CHECKPOINT_EVERY_SECONDS, _CHECKPOINT_TIME_RATIO = 60, 20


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
    ) -> None:
        self._term_weights: dict[str, float] = {}
        self._first_config, self.data = config, data
        self.distributed, self.meter = distributed or DistributedContext(), meter or Meter()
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
        save_is_due = time.monotonic() > self._next_save
        intervals = settings.checkpoint_every_steps, settings.figures_every_steps
        step = self.state.counters.step

        while not self._evaluation_is_due():
            require(step < total_steps, f"the run has done its {total_steps} steps")
            if step in self._later_changes:
                self._apply_changes()
            self.step()
            step += 1
            if any(_every(interval, step) for interval in intervals) or deadline.has_passed():
                break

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
        """Train on one batch: forward, backward, the NaN check, the optimizers and the EMAs."""
        state, counters, started = self.state, self.state.counters, time.perf_counter()
        pieces = self.loader.micro_batches(counters.step)
        loaded = time.perf_counter()
        # A forward pass that fails or gives NaN has already changed BatchNorm's statistics.
        buffers = {name: buffer.clone() for name, buffer in state.params.buffers().items()}
        try:
            terms, norms = self._backward(pieces)
        except BaseException:
            state.params.write_buffers(buffers)
            raise
        self.can_save = False
        self.meter.items += self.schedule.indices(counters.step).numel()
        if math.isfinite(sum(terms)) and math.isfinite(sum(norms)):
            self._update(terms, norms)
            counters.step += 1
        else:
            state.params.write_buffers(buffers)
            counters.step += 1
            if not math.isfinite(sum(terms)):
                self._apply_nan_policy("loss")
            # Under fp16, gradients that overflow only ask for a smaller scale.
            elif not state.scaler.back_off():
                self._apply_nan_policy("gradient")
        self.can_save = True
        self.meter.seconds["data"] += loaded - started
        self.meter.seconds["compute"] += time.perf_counter() - loaded

    def _backward(self, pieces: list[tuple[Batch, float]]) -> tuple[list[float], list[float]]:
        """Gives the global batch's unweighted terms and each model's gradient norm, alike on every rank."""
        state, device, size = self.state, self.distributed.device, self.distributed.size
        dtype, means = _AUTOCAST_TYPES.get(self.config.train.precision), []
        for flat in state.params.flats.values():
            flat.gradients.zero_()
        for number, (batch, share) in enumerate(pieces, 1):
            # Ranks exchange gradients once, after the last piece.
            with state.module.no_sync() if size > 1 and number < len(pieces) else nullcontext():
                with torch.autocast(device.type, dtype) if dtype else nullcontext():
                    terms = state.forward(batch)
                # DDP averages over ranks, whose shares may differ.
                self._loss(terms, share * size * state.scaler.value).backward()
            # A term that is a constant may lie on the CPU.
            own = [terms[name].detach().to(device, torch.float32) for name in self._term_weights]
            means.append([_scaled(term, share) for term in own])
        totals = means[0] if len(means) == 1 else [torch.stack(t).sum() for t in zip(*means, strict=True)]
        if size > 1:
            totals = list(self.distributed.sum(torch.stack(totals)))
        squares = [optimizer.squared_gradient_norm() for optimizer in state.optimizers.values()]
        # The step's only wait for the device.
        numbers = torch.stack(totals + squares).tolist()
        return numbers[: len(totals)], [math.sqrt(square) for square in numbers[len(totals) :]]

    def _loss(self, terms: Any, factor: float) -> Tensor:
        """The weighted sum of the terms, times `factor`."""
        self._term_weights = self._term_weights or term_weights(self.config, self.state.family, terms)
        if terms.keys() != self._term_weights.keys():
            raise InputError(
                f"forward must always return {list(self._term_weights)}, but returned {list(terms)}"
            )
        first, *rest = (_scaled(terms[name], weight * factor) for name, weight in self._term_weights.items())
        return sum(rest, first)

    def _update(self, terms: list[float], norms: list[float]) -> None:
        state, counters = self.state, self.state.counters
        for (name, optimizer), norm in zip(state.optimizers.items(), norms, strict=True):
            optimizer.step(self.lr(name, counters.step), norm, state.scaler.value)
        state.scaler.succeed()
        counters.updates += 1
        if state.ema.is_due(counters.updates):
            state.ema.update(state.params.averaged_values(), counters.updates)
        for name, term in zip(self._term_weights, terms, strict=True):
            counters.term_sums[name] = counters.term_sums.get(name, 0.0) + term
        counters.term_steps += 1

    def lr(self, model: str, step: int) -> float:
        """The learning rate of the update that follows `step` finished steps."""
        optim, scaling = self.state.optimizers[model].config, self.config.scaling
        workers = scaling.workers if scaling.scale_lr and scaling.reduction == "mean" else 1
        start, per_epoch = self.state.counters.schedule_start, self.schedule.steps_per_epoch
        factor = lr_factor(optim.schedule, max(step - start, 0), self.schedule.total_steps - start, per_epoch)
        return optim.lr * workers * factor

    def _apply_nan_policy(self, cause: str) -> None:
        """Models, optimizers, EMAs and buffers recover together."""
        counters, nan = self.state.counters, self.config.nan
        # Skipping changes no weight, so the same evaluation would follow.
        is_futile = nan.policy == "skip" and cause == "objective"
        if nan.policy == "stop" or is_futile or len(counters.reset_steps) >= nan.max_resets:
            after = f" after {counted(len(counters.reset_steps), 'reset')}" if counters.reset_steps else ""
            raise Diverged(f"the {cause} is not finite at step {counters.step}{after}")
        counters.reset_steps.append(counters.step)
        if nan.policy == "skip":
            return
        counters.term_sums, counters.term_steps = {}, 0
        self.state.scaler.restart()
        if nan.policy == "rollback":
            self.state.roll_back()
        else:
            self.state.reinitialise()

    def _evaluation_is_due(self) -> bool:
        counters = self.state.counters
        return self.schedule.evaluates_at(counters.step) and counters.evaluated_step < counters.step

    def _evaluate(self, cost_to_beat: float, result: WorkerResult) -> None:
        state, counters = self.state, self.state.counters
        objective = objective_of(self.config, state.family)
        while True:
            scores = self.score_weight_sets()
            costs = {name: objective.cost(objective.read(metrics)) for name, metrics in scores.items()}
            best = min(costs, key=costs.__getitem__)
            if math.isfinite(costs[best]):
                break
            self._apply_nan_policy("objective")
        training = {
            "lr": self.config.optim.lr,
            "effective_lr": self.lr(next(iter(state.optimizers)), counters.step - 1),
            "updates": counters.updates,
            **{f"train_{name}": total / counters.term_steps for name, total in counters.term_sums.items()},
        }
        counters.evaluated_step, counters.term_sums, counters.term_steps = counters.step, {}, 0
        number = math.ceil(counters.step / self.schedule.eval_every_steps)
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
            distributed.copy_from_first([*state.params.buffers().values(), *averaged])
            stands_for = {RAW: RAW} | state.ema.representatives(state.counters.updates)
            distinct, own = list(dict.fromkeys(stands_for.values())), {}
            for name in distinct[distributed.rank :: distributed.size]:
                with state.using(name):
                    own[name] = score(state.family, self.data["val"])
            scores = {name: metrics for part in distributed.gather(own) for name, metrics in part.items()}
            return {name: scores[scored] for name, scored in stands_for.items()}

    def save(self, result: WorkerResult) -> None:
        if self.distributed.rank == 0:
            started = time.monotonic()
            with self.meter.timing("checkpoint"):
                result.checkpoint = self.saver.checkpoint(self.state)
            now = time.monotonic()
            self._next_save = now + max(_CHECKPOINT_EVERY_SECONDS, _CHECKPOINT_TIME_RATIO * (now - started))

    def _apply_changes(self) -> None:
        """Rebuilding from a checkpoint makes a value that changes here act as it does after a resume."""
        with self.meter.timing("setup"):
            checkpoint, self.can_save = self.state.save(), False
            # A GPU may have no room for two.
            self.state.release()
            del self.loader
            self._build(self.state.counters.step, checkpoint)
            self.saver.forget_good()

    def _build(self, step: int, checkpoint: Checkpoint | None) -> None:
        """Take the values that are in force after `step` steps."""
        free_memory(self.distributed.device)
        self.config = config = config_at(self._first_config, step)
        self._later_changes = {change.step for change in config.train.changes if change.step > step}
        self.schedule = BatchSchedule(config, self.data["train"])
        state = TrainingState(config, self.data["train"], self.distributed)
        if checkpoint:
            state.load(checkpoint)
        draw = None if type(state.family).draw is Family.draw else state.family.draw
        self.loader = BatchLoader(config, draw, self.data["train"], self.schedule, self.distributed)
        self.state, self._term_weights = state, {}
        # False while an update is half applied.
        self.can_save = True


def _every(interval: int | None, step: int) -> bool:
    return interval is not None and step % interval == 0


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor
