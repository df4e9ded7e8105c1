"""What one rank changes as it trains, and how that is saved, loaded, rolled back and begun anew."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from raytrain.config.loader import optim_for
from raytrain.config.schema import Config
from raytrain.data.datasets import Data
from raytrain.errors import require
from raytrain.model.build import Tensors, build_family, cpu_copies
from raytrain.state.trial import set_decay, set_name
from raytrain.training.checkpoints import GOOD_PREFIX, Checkpoint
from raytrain.training.distributed import DistributedContext
from raytrain.training.ema import EMA
from raytrain.training.flat_params import FlatParams
from raytrain.training.optimizers import GradScaler, Optimizer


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


class TrainingState:
    """The model, its optimizers, its EMAs and the counters. A checkpoint holds all of it."""

    def __init__(self, config: Config, train: Data, distributed: DistributedContext) -> None:
        self._config, self._train, self._distributed = config, train, distributed
        self.decays = config.ema.decays
        self.family = build_family(config, train).to(distributed.device)
        self.params = FlatParams(self.family)
        self.parameter_count = sum(parameter.numel() for parameter in self.family.parameters())
        self.module: Any = distributed.wrap(self.family, config.scaling)
        # DDP has copied the first rank's weights.
        self.params.copy_from_model()
        if config.train.compile:
            _reset_compiler(repr(config.model))
        self.forward = torch.compile(self.module) if config.train.compile else self.module
        self.optimizers = {
            name: Optimizer(optim_for(config, name), flats) for name, flats in self.params.models.items()
        }
        self.ema = EMA(config.ema, self.params.averaged_values())
        self.scaler = GradScaler(config.train.precision == "fp16")
        self.counters = Counters()
        self._good: Tensors = {}
        self.mark_good()
        # The state of step 0 is never stored, since building the family gives it again.
        self._good_is_start = bool(self._good)

    def release(self) -> None:
        """Drop every tensor. The counters stay."""
        del self.family, self.params, self.module, self.forward, self.optimizers, self.ema, self._good

    def using(self, weight_set: str) -> AbstractContextManager:
        """A context in which `self.family` holds the named weight set."""
        decay = set_decay(weight_set)
        return self.params.replaced_by(None if decay is None else self.ema.by_decay[decay])

    def mark_good(self) -> None:
        """Make the present state the one that a rollback returns to."""
        if self._config.nan.policy == "rollback":
            live = self._tensors()
            self._good = self._good or {name: torch.empty_like(t, device="cpu") for name, t in live.items()}
            for name, tensor in live.items():
                self._good[name].copy_(tensor)
            self.counters.good_updates, self._good_is_start = self.counters.updates, False

    def roll_back(self) -> None:
        self._write(self._good)
        self.counters.updates = self.counters.good_updates

    def reinitialise(self) -> None:
        fresh = build_family(self._config, self._train, attempt=len(self.counters.reset_steps))
        self.family.load_state_dict(fresh.state_dict())
        self._distributed.copy_from_first(list(self.family.state_dict().values()))
        self.params.copy_from_model()
        for optimizer in self.optimizers.values():
            for tensor in optimizer.state().values():
                tensor.zero_()
        self.ema.restart(self.params.averaged_values())
        self.counters.updates, self.counters.schedule_start = 0, self.counters.step

    @property
    def has_other_good(self) -> bool:
        """Whether a checkpoint needs a second state, for a rollback. After `mark_good` they are one."""
        has_moved_on = self.counters.good_updates != self.counters.updates
        return bool(self._good) and has_moved_on and not self._good_is_start

    def save(self, without: Collection[str] = (), with_good: bool = True) -> Checkpoint:
        tensors = {name: tensor for name, tensor in self._tensors().items() if name not in without}
        if with_good and self.has_other_good:
            tensors |= {GOOD_PREFIX + name: tensor for name, tensor in self._good.items()}
        metadata = {
            "good_is_start": self._good_is_start,
            "counters": asdict(self.counters),
            "decays": self.decays,
            "layout": self.params.layout(),
            "loss_scale": [self.scaler.value, self.scaler.steps_since_overflow],
        }
        return Checkpoint(cpu_copies(tensors), metadata)

    def load(self, checkpoint: Checkpoint) -> None:
        """Take over a saved state. Learning rates, decays and loss weights stay those of the config."""
        tensors = self._fitting_tensors(checkpoint)
        self._write(tensors)
        self._good_is_start &= checkpoint.metadata.get("good_is_start", False)
        for name, tensor in {} if self._good_is_start else self._good.items():
            tensor.copy_(tensors.get(GOOD_PREFIX + name, tensors[name]))
        self.counters = Counters(**deepcopy(checkpoint.metadata["counters"]))
        self.scaler.value, self.scaler.steps_since_overflow = checkpoint.metadata["loss_scale"]

    def _fitting_tensors(self, checkpoint: Checkpoint) -> Tensors:
        """A checkpoint's tensors under this state's names. Refuses those of another model or other decays."""
        metadata, tensors = checkpoint.metadata, checkpoint.tensors
        require(
            list(metadata["layout"].items()) == list(self.params.layout().items())
            and {f"weights/{name}" for name in self.params.state()}
            == {name for name in tensors if name.startswith("weights/")},
            "the checkpoint belongs to a model with other tensors or shapes, or other frozen ones",
        )
        saved, wanted = metadata["decays"], self.decays
        if len(saved) == len(wanted) == 1:
            # A lone decay that changed in mid-run carries its average on.
            old, new = f"{set_name(saved[0])}/", f"{set_name(wanted[0])}/"
            return {name.replace(old, new): tensor for name, tensor in tensors.items()}
        require(set(wanted) <= set(saved), f"the checkpoint has averages for {saved}, not for {wanted}")
        return tensors

    def _tensors(self) -> Tensors:
        tensors = {f"weights/{name}": tensor for name, tensor in self.params.state().items()}
        for optimizer in self.optimizers.values():
            tensors |= {f"optimizer/{name}": tensor for name, tensor in optimizer.state().items()}
        return tensors | self.ema.state()

    def _write(self, values: Mapping[str, Tensor]) -> None:
        for name, tensor in self._tensors().items():
            tensor.copy_(values[name])
        self.params.copy_to_model()


@lru_cache(maxsize=1)
def _reset_compiler(model_settings: str) -> None:
    """Acts when the settings change: torch compiles only a few variants of a function."""
    torch.compiler.reset()
