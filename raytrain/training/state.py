"""What one rank changes as it trains, and how that is saved, loaded, rolled back and reinitialised."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from raytrain.config.schema import Config
from raytrain.data.datasets import Data
from raytrain.errors import require
from raytrain.model.build import build_for_training
from raytrain.model.full_size import full_shapes
from raytrain.model.members import set_step
from raytrain.model.tensor_files import Tensors, assign, cpu_copies, each_cpu_copy
from raytrain.state.trial import set_decay, set_name
from raytrain.training.checkpoints import GOOD_PREFIX, UNTRAINED_PREFIX, Checkpoint
from raytrain.training.checksums import Checksum, checksums, is_large
from raytrain.training.distributed import DistributedContext
from raytrain.training.ema import EMA
from raytrain.training.flat_params import FlatParams
from raytrain.training.loss_scale import LossScale
from raytrain.training.optimizers import make_optimizers
from raytrain.training.recurrent import use_torchs_dropout
from raytrain.training.staged_norms import staged_norms
from raytrain.training.stages import make_stages
from raytrain.training.state_encoding import decode, encode

# Each name has a running sum and a count of its values.
Sums = dict[str, list[float]]


@dataclass
class Counters:
    # A step spends one batch, whether or not its update is kept. Only `updates` goes back on a reset.
    step: int = 0
    updates: int = 0
    # The "good" state, to which a rollback returns, has had this many updates.
    good_updates: int = 0
    # The learning rate schedule starts again at the step of each `reinit`.
    schedule_start: int = 0
    reset_steps: list[int] = field(default_factory=list)
    evaluated_step: int = 0
    # The terms are summed since the last evaluation, and the logged values since the last log point.
    terms: Sums = field(default_factory=dict)
    logged: Sums = field(default_factory=dict)
    # A `plateau` schedule needs the raw weights' cost at each evaluation, by the objective or by its metric.
    costs: list[float] = field(default_factory=list)
    metric_costs: dict[str, list[float]] = field(default_factory=dict)


class TrainingState:
    """The model, its optimizers, its EMAs and the counters. A checkpoint holds all of it."""

    def __init__(self, config: Config, train: Data, distributed: DistributedContext) -> None:
        self._config, self._train, self._distributed = config, train, distributed
        self.decays = config.ema.decays
        self.family = build_for_training(config, train).to(distributed.device)
        if distributed.device.type != "cpu" and not config.train.compile:
            use_torchs_dropout(self.family)
        self.params = FlatParams(self.family)
        self.parameter_count = sum(parameter.numel() for parameter in self.family.parameters())
        shapes = full_shapes(config, train, self.family)
        self.optimizers = make_optimizers(config, self.family, self.params, shapes)
        self.norms = [] if config.train.legacy else staged_norms(self.family)
        self.stages = make_stages(config, self.family, self.params, self.optimizers, distributed)
        # The master weights are refreshed, since DDP has overwritten the model with the first rank's.
        self.params.copy_from_model()
        self.ema = EMA(config.ema, self.params.averaged_values())
        self.loss_scale = LossScale(config.train.precision == "fp16")
        self.counters = Counters()
        # The policy `reinit` returns the optimizers to their state at the start.
        self._fresh_tensors: Tensors = {}
        self._fresh = self._packed_optimizers(self._fresh_tensors) if config.nan.policy == "reinit" else None
        self._fresh_tensors = cpu_copies(self._fresh_tensors)
        self._good: Tensors = {}
        self._good_optimizers: Any = None
        self._good_checksums: dict[str, Checksum] = {}
        # A checkpoint at the step of `mark_good` shares its copies, which saves a second download.
        self._good_step: int | None = None
        self.mark_good()
        # The state of step 0 is never stored, since building the family gives it again.
        self._good_is_start, self._good_step = bool(self._good), None

    def release(self) -> None:
        """Drop every tensor. The counters stay."""
        del self.family, self.params, self.norms, self.stages, self.optimizers, self.ema, self._good

    @contextmanager
    def using(self, weight_set: str) -> Iterator[None]:
        """A context in which `self.family` holds the named weight set."""
        decay = set_decay(weight_set)
        switching = [each for each in self.optimizers.values() if each.has_modes and decay is None]
        values = None if decay is None else self.ema.by_decay[decay]
        set_step(self.family, self.counters.step)
        with ExitStack() as stack:
            # The weights are restored from a copy, since an optimizer's eval() and train() round them.
            stack.enter_context(
                self.params.replaced_by(self.params.averaged_values() if switching else values)
            )
            for optimizer in switching:
                stack.enter_context(optimizer.evaluating())
                self.params.copy_to_model()
            yield

    def mark_good(self) -> None:
        """Make the present state the one that a rollback returns to."""
        if self._config.nan.policy == "rollback":
            live = self._tensors()
            self._good_optimizers = self._packed_optimizers(live)
            # Tensors are replaced one at a time, so that there are never two whole copies.
            for name in self._good.keys() - live.keys():
                del self._good[name]
            unchanged = self._unchanged_since_good()
            self._good.update(each_cpu_copy({name: t for name, t in live.items() if name not in unchanged}))
            self._good_step = self.counters.step
            self.counters.good_updates, self._good_is_start = self.counters.updates, False

    def _unchanged_since_good(self) -> set[str]:
        """Untrained tensors that need no new copy, since a frozen backbone is slow to leave a GPU."""
        untrained = self.params.untrained().items()
        dense = {UNTRAINED_PREFIX + name: t for name, t in untrained if t.layout == torch.strided}
        before, self._good_checksums = self._good_checksums, checksums(dense) if is_large(dense) else {}
        return {name for name, now in self._good_checksums.items() if now == before.get(name)}

    def roll_back(self) -> None:
        self._write(self._good, self._good_optimizers)
        self.counters.updates = self.counters.good_updates

    def reinitialise(self) -> None:
        fresh = build_for_training(
            self._config, self._train, attempt=len(self.counters.reset_steps)
        ).state_dict()
        for name, tensor in self.family.state_dict(keep_vars=True).items():
            assign(tensor, fresh[name])
        self._distributed.broadcast_tensors(list(self.family.state_dict().values()))
        self.params.copy_from_model()
        self._load_optimizers(self._fresh, self._fresh_tensors)
        self.ema.restart(self.params.averaged_values())
        self.counters.updates, self.counters.schedule_start = 0, self.counters.step
        self.counters.costs, self.counters.metric_costs = [], {}

    @property
    def resets(self) -> int:
        """How often a NaN has set the weights back."""
        return 0 if self._config.nan.policy == "skip" else len(self.counters.reset_steps)

    @property
    def has_other_good(self) -> bool:
        """Whether a checkpoint needs a second state, for a rollback. After `mark_good` it does not."""
        has_moved_on = self.counters.good_updates != self.counters.updates
        return bool(self._good) and has_moved_on and not self._good_is_start

    def save(
        self, without: Collection[str] = (), with_good: bool = True, of_ranks: Mapping[str, Any] | None = None
    ) -> Checkpoint:
        """`of_ranks` names further state, such as stream positions, as lists with an entry for each rank."""
        self.params.buffers.refuse_new()
        tensors = {name: tensor for name, tensor in self._tensors().items() if name not in without}
        metadata = {
            "good_is_start": self._good_is_start,
            "counters": asdict(self.counters),
            "decays": self.decays,
            "layout": self.params.layout,
            "loss_scale": self.loss_scale.state(),
            "optimizers": self._packed_optimizers(tensors),
            **{name: encode(values, name, tensors) for name, values in (of_ranks or {}).items()},
        }
        on_cpu = self._good if self._good_step == self.counters.step else {}
        on_cpu = on_cpu | cpu_copies({name: t for name, t in tensors.items() if name not in on_cpu})
        tensors = {name: on_cpu[name] for name in tensors}
        if with_good and self.has_other_good:
            tensors |= {GOOD_PREFIX + name: tensor for name, tensor in self._good.items()}
            metadata["good_optimizers"] = self._good_optimizers
        return Checkpoint(tensors, metadata)

    def load(self, checkpoint: Checkpoint) -> None:
        """Take over a saved state. Learning rates, decays and loss weights stay those of the config."""
        tensors, metadata = self._fitting_tensors(checkpoint), checkpoint.metadata
        self._good_is_start &= metadata.get("good_is_start", False)
        if self._good and not self._good_is_start:
            good = {n.removeprefix(GOOD_PREFIX): t for n, t in tensors.items() if n.startswith(GOOD_PREFIX)}
            self._write(tensors | good, metadata.get("good_optimizers", metadata["optimizers"]))
            self.mark_good()
        self._write(tensors, metadata["optimizers"])
        self.counters, self._good_step = Counters(**deepcopy(metadata["counters"])), None
        self.loss_scale.load(metadata["loss_scale"])

    def _fitting_tensors(self, checkpoint: Checkpoint) -> Tensors:
        """A checkpoint's tensors under this state's names. Refuses those of another model or other decays."""
        metadata, tensors = checkpoint.metadata, checkpoint.tensors
        require(
            list(metadata["layout"].items()) == list(self.params.layout.items())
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
        """The weights and the EMAs. The optimizers' tensors are left out, since they appear only later."""
        return {f"weights/{name}": tensor for name, tensor in self.params.state().items()} | self.ema.state()

    def _packed_optimizers(self, tensors: Tensors) -> Any:
        return encode({name: each.state() for name, each in self.optimizers.items()}, "optimizer", tensors)

    def _load_optimizers(self, encoded: Any, tensors: Mapping[str, Tensor]) -> None:
        states = decode(encoded, tensors)
        require(states.keys() == self.optimizers.keys(), "the checkpoint belongs to other optimizers")
        for name, optimizer in self.optimizers.items():
            optimizer.load(states[name])

    def _write(self, values: Mapping[str, Tensor], optimizers: Any) -> None:
        for name, tensor in self._tensors().items():
            assign(tensor, values[name])
        self.params.copy_to_model()
        self._load_optimizers(optimizers, values)
