"""Turns a trial's state into files, and stores no tensor that one of its earlier files holds."""

from typing import Any

import torch

from raytrain.model.build import dump_tensors, dump_weights
from raytrain.model.tensor_files import Tensors
from raytrain.storage.files import FROZEN, GOOD, File
from raytrain.training import snapshots
from raytrain.training.checkpoints import UNTRAINED_PREFIX, Checkpoint
from raytrain.training.checksums import checksums, is_large
from raytrain.training.state import TrainingState


class Saver:
    """A tensor counts as frozen if no optimizer has it, and its checksum is still that of the start."""

    def __init__(self, state: TrainingState, checkpoint: Checkpoint | None) -> None:
        source = checkpoint and checkpoint.source
        self._frozen_file = source.needs.get(FROZEN) if source else None
        frozen = checkpoint.frozen if checkpoint and self._frozen_file else _untrained(state)
        self._checksums = checksums(frozen) if is_large(frozen) else {}
        # A rollback returns to the state in this checkpoint, which has had this many updates.
        self._good: tuple[File, int] | None = None
        if checkpoint and source and checkpoint.metadata["decays"] == state.decays:
            counters = state.counters
            if good := source if counters.good_updates == counters.updates else source.needs.get(GOOD):
                self._good = good, counters.good_updates

    def weights(self, state: TrainingState) -> File:
        frozen, needs = self._frozen(state)
        return File(dump_weights(state.family, without=frozen), needs)

    def snapshot(self, state: TrainingState) -> File:
        frozen, needs = self._frozen(state)
        return File(snapshots.to_bytes(snapshots.snapshot_of(state, without=frozen)), needs)

    def checkpoint(self, state: TrainingState, of_ranks: dict[str, Any] | None = None) -> File:
        (frozen, needs), counters = self._frozen(state), state.counters
        if self._good and self._good[1] == counters.good_updates and state.has_other_good:
            needs[GOOD] = self._good[0]
        # A tied tensor has several names in the state dict, and one in a checkpoint.
        left_out = sorted(frozen & state.params.untrained().keys())
        checkpoint = state.save({UNTRAINED_PREFIX + name for name in left_out}, GOOD not in needs, of_ranks)
        checkpoint.metadata[FROZEN] = left_out
        file = File(checkpoint.to_bytes(), needs)
        if counters.good_updates == counters.updates:
            self._good = file, counters.updates
        return file

    def forget_good(self) -> None:
        """After a change of settings, the stored state may name its averages otherwise."""
        self._good = None

    def _frozen(self, state: TrainingState) -> tuple[set[str], dict[str, File]]:
        """The names of the tensors that still equal those in the file of frozen tensors, and that file."""
        live = {n: t for n, t in _untrained(state).items() if n in self._checksums} if self._checksums else {}
        same = {name: live[name] for name, now in checksums(live).items() if now == self._checksums[name]}
        if not self._frozen_file:
            if is_large(same):
                self._frozen_file = File(dump_tensors(same))
            self._checksums = {name: self._checksums[name] for name in same} if self._frozen_file else {}
        return (set(same), {FROZEN: self._frozen_file}) if self._frozen_file else (set(), {})


def _untrained(state: TrainingState) -> Tensors:
    tensors = state.family.state_dict(keep_vars=True)
    return {
        name: t.detach() for name, t in tensors.items() if not t.requires_grad and t.layout == torch.strided
    }
