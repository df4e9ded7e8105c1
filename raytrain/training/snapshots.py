"""A snapshot holds every weight set of a run at one step. From several, other averages are rebuilt."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

import torch

from raytrain.config.schema import Config, EmaConfig
from raytrain.config.trees import flatten, within
from raytrain.errors import require
from raytrain.model import tensor_files
from raytrain.model.tensor_files import Tensors, cpu_copies
from raytrain.state.trial import RAW, SnapshotRef, set_name
from raytrain.storage.files import File
from raytrain.training.posthoc import Profiles, fit, width_of
from raytrain.training.state import TrainingState

# A snapshot maps each weight set's name to its tensors.
Snapshot = dict[str, Tensors]


def snapshot_of(state: TrainingState, without: Collection[str] = ()) -> Snapshot:
    snapshot = {}
    for weight_set in [RAW, *map(set_name, state.decays)]:
        with state.using(weight_set):
            tensors = state.family.state_dict()
            snapshot[weight_set] = cpu_copies({name: t for name, t in tensors.items() if name not in without})
    return snapshot


def to_bytes(snapshot: Snapshot) -> bytes:
    tensors = {f"{own}/{name}": t for own, tensors in snapshot.items() for name, t in tensors.items()}
    return tensor_files.to_bytes(tensors, {"format": "pt"})


def from_file(file: File) -> Snapshot:
    """The snapshot includes the frozen tensors if the files that it needs are loaded."""
    frozen = [tensor_files.from_bytes(needed.content) for needed in file.needs.values() if needed.content]
    snapshot: Snapshot = {}
    for key, tensor in tensor_files.from_bytes(file.content or b"").items():
        weight_set, _, name = key.partition("/")
        snapshot.setdefault(weight_set, dict(*frozen))[name] = tensor
    return snapshot


@dataclass(frozen=True)
class Average:
    tensors: Tensors
    width: float
    # The residual is 0 for an average that the run has tracked.
    residual: float


class History:
    """A run up to the last of `kept`. `ema` has the start in steps, and `read` gives one snapshot."""

    def __init__(
        self, config: Config, ema: EmaConfig, kept: list[SnapshotRef], read: Callable[[SnapshotRef], Snapshot]
    ) -> None:
        self._config, self._read, self._last, self.tracked = config, read, kept[-1], read(kept[-1])
        # Snapshots from before a NaN reset are left out, since the run has left their path.
        self._kept = [each for each in kept if each.resets == self._last.resets]
        raw = self.tracked[RAW]
        # A tensor that is equal in all weight sets, such as a counter, is not averaged.
        self._averaged = [
            name
            for name, tensor in raw.items()
            if tensor.layout == torch.strided
            and not all(tensor.equal(own[name]) for own in self.tracked.values())
        ]
        self._profiles = Profiles(ema, self._last.updates)

    def average(self, weight_set: str) -> Average:
        wanted = self._profiles.of(weight_set, self._last.updates)
        if weight_set in self.tracked:
            return Average(self.tracked[weight_set], width_of(wanted), 0.0)
        changed = [key for change in self._config.train.changes for key in flatten(change.values)]
        require(
            not any(within(key, "ema") for key in changed),
            f"{weight_set} cannot be rebuilt, since the run's EMA changed on the way",
        )
        require(
            self._averaged,
            f"{weight_set} cannot be rebuilt, since the run has no average at step {self._last.step}: "
            "it needs an ema.decay, and must be past the EMA's start",
        )
        terms = [(kept, own) for kept in self._kept for own in self.tracked]
        found = fit(wanted, (self._profiles.of(own, kept.updates) for kept, own in terms))
        return Average(self._combined(iter(found.coefficients)), width_of(wanted), found.residual)

    def _combined(self, coefficients: Iterator[float]) -> Tensors:
        raw = self.tracked[RAW]
        sums: Tensors = {}
        for kept in self._kept:
            snapshot = self.tracked if kept is self._last else self._read(kept)
            for weight_set in self.tracked:
                coefficient = next(coefficients)
                for name in self._averaged:
                    # Differences are small, so large coefficients lose few digits on them.
                    wide = torch.promote_types(raw[name].dtype, torch.float32)
                    difference = snapshot[weight_set][name].to(wide) - raw[name]
                    sums[name] = sums.get(name, 0) + coefficient * difference
        return raw | {name: (raw[name] + total).to(raw[name].dtype) for name, total in sums.items()}
