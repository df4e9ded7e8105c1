"""The one training loop. It can step, evaluate, save and load, and knows nothing of Ray or any family."""

import math
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from raytrain.config.reading import optim_for
from raytrain.config.schema import Config
from raytrain.errors import InputError, require
from raytrain.families.datasets import Batch, Data
from raytrain.training.building import build_family, term_weights
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.ema import RAW, Averages, set_decay, set_name
from raytrain.training.feed import Feed
from raytrain.training.meter import Meter
from raytrain.training.optimizers import LossScale, Optimizer
from raytrain.training.plan import Plan
from raytrain.training.ranks import Ranks
from raytrain.training.schedules import rate_factor
from raytrain.training.scoring import Metrics, score
from raytrain.training.weights import Tensors, Weights, cpu_copies

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Diverged(Exception):
    """Training is not finite, and the NaN policy has no reset left."""


@dataclass
class Counters:
    # A step spends one batch, whether or not its update is kept. Only `updates` goes back on a reset.
    step: int = 0
    updates: int = 0
    # Of the state that a rollback returns to.
    good_updates: int = 0
    # The step of the last `reinit`.
    schedule_start: int = 0
    reset_steps: list[int] = field(default_factory=list)
    evaluated_step: int = 0
    # Since the last evaluation.
    term_sums: dict[str, float] = field(default_factory=dict)
    term_steps: int = 0


class Loop:
    """One rank's training state.

    The caller repeats `step`. When `plan` has an evaluation, it calls `evaluate` and `close_interval`,
    and `mark_good` if the raw weights' objective is finite.
    """

    def __init__(
        self, config: Config, data: Mapping[str, Data], ranks: Ranks | None = None, meter: Meter | None = None
    ) -> None:
        self.config, self.data = config, data
        self.ranks, self.meter = ranks or Ranks(), meter or Meter()
        self.plan = Plan(config, data["train"])
        self.family = build_family(config, data["train"]).to(self.ranks.device)
        self.weights = Weights(self.family)
        self.parameter_count = sum(parameter.numel() for parameter in self.family.parameters())
        self._module: Any = self.ranks.wrap(self.family, config.scaling)
        # DDP has copied the first rank's weights.
        self.weights.adopt()
        self._forward = torch.compile(self._module) if config.train.compile else self._module
        self.optimizers = {
            name: Optimizer(optim_for(config, name), blocks) for name, blocks in self.weights.models.items()
        }
        self.averages = Averages(config.ema, self.weights.averaged_values())
        self.feed = Feed(config, self.family, data["train"], self.plan, self.ranks)
        self.counters = Counters()
        # False while an update is half applied, when the state must not be saved.
        self.is_whole = True
        self._loss_scale = LossScale(config.train.precision == "fp16")
        self._term_weights: dict[str, float] = {}
        self._good: Tensors = {}
        self.mark_good()

    def step(self) -> None:
        """Train on one batch. Raises `Diverged`."""
        started = time.perf_counter()
        pieces = self.feed.micro_batches(self.counters.step)
        loaded = time.perf_counter()
        # A forward pass that fails or gives NaN has already changed BatchNorm's statistics.
        buffers = {name: buffer.clone() for name, buffer in self.weights.buffers().items()}
        try:
            terms, norms = self._backward(pieces)
        except BaseException:
            self.weights.write_buffers(buffers)
            raise
        self.is_whole = False
        self.meter.items += self.plan.indices(self.counters.step).numel()
        if math.isfinite(sum(terms)) and math.isfinite(sum(norms)):
            self._update(terms, norms)
            self.counters.step += 1
        else:
            self.weights.write_buffers(buffers)
            self.counters.step += 1
            if not math.isfinite(sum(terms)):
                self.reset("loss")
            # Under fp16, gradients that overflow only ask for a smaller scale.
            elif not self._loss_scale.back_off():
                self.reset("gradient")
        self.is_whole = True
        self.meter.seconds["data"] += loaded - started
        self.meter.seconds["compute"] += time.perf_counter() - loaded

    def _backward(self, pieces: list[tuple[Batch, float]]) -> tuple[list[float], list[float]]:
        """The global batch's unweighted terms and each model's gradient norm, the same on every rank."""
        for block in self.weights.blocks.values():
            block.gradients.zero_()
        means = []
        for number, (batch, share) in enumerate(pieces, 1):
            # Ranks exchange gradients once, after the last piece.
            with self._module.no_sync() if self.ranks.size > 1 and number < len(pieces) else nullcontext():
                with self._autocast():
                    terms = self._forward(batch)
                # DDP averages over ranks, whose shares may differ.
                self._loss(terms, share * self.ranks.size * self._loss_scale.value).backward()
            means.append([_scaled(terms[name].detach().float(), share) for name in self._term_weights])
        totals = self._totals(means)
        squares = [optimizer.squared_gradient_norm() for optimizer in self.optimizers.values()]
        # The step's only wait for the device.
        numbers = torch.stack(totals + squares).tolist()
        return numbers[: len(totals)], [math.sqrt(square) for square in numbers[len(totals) :]]

    def _loss(self, terms: Any, factor: float) -> Tensor:
        """The weighted sum of the terms, times `factor`."""
        if not self._term_weights:
            self._term_weights = term_weights(self.config, self.family, terms)
        if terms.keys() != self._term_weights.keys():
            raise InputError(
                f"forward must always return {list(self._term_weights)}, but returned {list(terms)}"
            )
        first, *rest = (_scaled(terms[name], weight * factor) for name, weight in self._term_weights.items())
        return sum(rest, first)

    def _totals(self, means: list[list[Tensor]]) -> list[Tensor]:
        """Each term's sum over pieces and ranks. `means` has a list of terms for each piece."""
        if self.ranks.device.type != "cpu":
            # A term that is a constant may lie on the CPU.
            means = [[mean.to(self.ranks.device) for mean in piece] for piece in means]
        totals = means[0] if len(means) == 1 else [torch.stack(t).sum() for t in zip(*means, strict=True)]
        return list(self.ranks.sum(torch.stack(totals))) if self.ranks.size > 1 else totals

    def _autocast(self) -> AbstractContextManager:
        dtype = _AUTOCAST_TYPES.get(self.config.train.precision)
        return torch.autocast(self.ranks.device.type, dtype) if dtype else nullcontext()

    def _update(self, terms: list[float], norms: list[float]) -> None:
        counters = self.counters
        for (name, optimizer), norm in zip(self.optimizers.items(), norms, strict=True):
            optimizer.step(self.rate(name, counters.step), norm, self._loss_scale.value)
        self._loss_scale.succeed()
        counters.updates += 1
        if self.averages.is_due(counters.updates):
            self.averages.update(self.weights.averaged_values(), counters.updates)
        for name, term in zip(self._term_weights, terms, strict=True):
            counters.term_sums[name] = counters.term_sums.get(name, 0.0) + term
        counters.term_steps += 1

    def rate(self, model: str, step: int) -> float:
        """The learning rate of the update that follows `step` finished steps."""
        optim, scaling = self.optimizers[model].config, self.config.scaling
        workers = scaling.workers if scaling.scale_lr and scaling.reduction == "mean" else 1
        start, plan = self.counters.schedule_start, self.plan
        factor = rate_factor(
            optim.schedule, max(step - start, 0), plan.total_steps - start, plan.steps_per_epoch
        )
        return optim.lr * workers * factor

    def reset(self, cause: str) -> None:
        """Apply the NaN policy. Models, optimizers, averages and buffers recover together."""
        counters, nan = self.counters, self.config.nan
        # Skipping changes no weight, so the same evaluation would follow.
        is_futile = nan.policy == "skip" and cause == "objective"
        if nan.policy == "stop" or is_futile or len(counters.reset_steps) >= nan.max_resets:
            count = len(counters.reset_steps)
            after = f" after {count} reset{'s' * (count > 1)}" if count else ""
            raise Diverged(f"the {cause} is not finite at step {counters.step}{after}")
        counters.reset_steps.append(counters.step)
        if nan.policy == "skip":
            return
        counters.term_sums, counters.term_steps = {}, 0
        self._loss_scale.restart()
        if nan.policy == "rollback":
            self._write_state(self._good)
            counters.updates = counters.good_updates
        else:
            self._reinitialise()

    def _reinitialise(self) -> None:
        fresh = build_family(self.config, self.data["train"], attempt=len(self.counters.reset_steps))
        self.family.load_state_dict(fresh.state_dict())
        self.ranks.copy_from_first(list(self.family.state_dict().values()))
        self.weights.adopt()
        for optimizer in self.optimizers.values():
            for tensor in optimizer.state().values():
                tensor.zero_()
        self.averages.restart(self.weights.averaged_values())
        self.counters.updates, self.counters.schedule_start = 0, self.counters.step

    def mark_good(self) -> None:
        """Make the present state the one that a rollback returns to."""
        if self.config.nan.policy == "rollback":
            state = self._state()
            self._good = self._good or {name: torch.empty_like(t, device="cpu") for name, t in state.items()}
            for name, tensor in state.items():
                self._good[name].copy_(tensor)
            self.counters.good_updates = self.counters.updates

    def using(self, weights: str) -> AbstractContextManager:
        """A context in which `self.family` holds the named weight set."""
        decay = set_decay(weights)
        return self.weights.replaced_by(None if decay is None else self.averages.by_decay[decay])

    def evaluate(self) -> dict[str, Metrics]:
        """Validation metrics of the raw weights and each average.

        Ranks share out the weight sets, not the items, so every item is scored once and metrics that
        are fitted on a whole split stay right.
        """
        with self.meter.phase("evaluation"):
            # BatchNorm sees other items on each rank; the first rank's statistics are the model's.
            averaged = [tensor for name, tensor in self.averages.state().items() if "/buffers/" in name]
            self.ranks.copy_from_first([*self.weights.buffers().values(), *averaged])
            stands_for = {RAW: RAW} | self.averages.representatives(self.counters.updates)
            distinct, own = list(dict.fromkeys(stands_for.values())), {}
            for name in distinct[self.ranks.rank :: self.ranks.size]:
                with self.using(name):
                    own[name] = score(self.family, self.data["val"])
            scores = {name: metrics for part in self.ranks.gather(own) for name, metrics in part.items()}
            return {name: scores[scored] for name, scored in stands_for.items()}

    def close_interval(self) -> dict[str, float]:
        """How training has gone since the last evaluation. Call once after each."""
        counters = self.counters
        means = {name: total / counters.term_steps for name, total in counters.term_sums.items()}
        counters.evaluated_step, counters.term_sums, counters.term_steps = counters.step, {}, 0
        return {
            "lr": self.config.optim.lr,
            "effective_lr": self.rate(next(iter(self.optimizers)), counters.step - 1),
            "updates": counters.updates,
            **{f"train_{name}": mean for name, mean in means.items()},
        }

    def save(self) -> Checkpoint:
        tensors = self._state()
        # Just after `mark_good` or a rollback, the good state is the present one and is stored once.
        if self.counters.good_updates != self.counters.updates:
            tensors |= {f"good/{name}": tensor for name, tensor in self._good.items()}
        facts = {
            "counters": asdict(self.counters),
            "decays": self.config.ema.decays,
            "layout": self.weights.layout(),
            "loss_scale": [self._loss_scale.value, self._loss_scale.calm_steps],
        }
        return Checkpoint(cpu_copies(tensors), facts)

    def load(self, checkpoint: Checkpoint) -> None:
        """Take over a saved state. Rates, decays and loss weights stay those of this loop's config."""
        tensors = self._fitting_tensors(checkpoint)
        self._write_state(tensors)
        for name, tensor in self._good.items():
            tensor.copy_(tensors.get(f"good/{name}", tensors[name]))
        self.counters = Counters(**deepcopy(checkpoint.facts["counters"]))
        self._loss_scale.value, self._loss_scale.calm_steps = checkpoint.facts["loss_scale"]

    def _fitting_tensors(self, checkpoint: Checkpoint) -> Tensors:
        """A checkpoint's tensors under this loop's names. Refuses those of another model or other decays."""
        facts, tensors = checkpoint.facts, checkpoint.tensors
        require(
            list(facts["layout"].items()) == list(self.weights.layout().items())
            and {f"weights/{name}" for name in self.weights.state()}
            == {name for name in tensors if name.startswith("weights/")},
            "the checkpoint belongs to a model with other tensors or shapes, or other frozen ones",
        )
        saved, wanted = facts["decays"], self.config.ema.decays
        if len(saved) == len(wanted) == 1:
            # A lone decay that changed in mid-run carries its average on.
            old, new = f"{set_name(saved[0])}/", f"{set_name(wanted[0])}/"
            return {name.replace(old, new): tensor for name, tensor in tensors.items()}
        require(set(wanted) <= set(saved), f"the checkpoint has averages for {saved}, not for {wanted}")
        return tensors

    def _state(self) -> Tensors:
        state = {f"weights/{name}": tensor for name, tensor in self.weights.state().items()}
        for optimizer in self.optimizers.values():
            state |= {f"optimizer/{name}": tensor for name, tensor in optimizer.state().items()}
        return state | self.averages.state()

    def _write_state(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in self._state().items():
            tensor.copy_(values[name])
        self.weights.publish()


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor
