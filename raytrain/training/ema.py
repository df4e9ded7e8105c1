"""Several exponential moving averages of one run's weights, keyed by decay."""

from collections.abc import Mapping

import torch
from torch import Tensor

from raytrain.config.schema import EmaConfig
from raytrain.model.tensor_files import Tensors
from raytrain.state.trial import set_name


def ema_warnings(config: EmaConfig, total_steps: int, first_decision_step: int) -> list[str]:
    """What would make the scores of these decays misleading."""
    warnings = []
    reached = config.decay_in_force(1.0, total_steps)
    hidden = [decay for decay in config.decays if decay >= reached]
    if config.decays and reached == 0:
        warnings.append(f"ema.start_step and ema.every_steps leave no averaging within {total_steps} steps")
    elif len(hidden) > 1:
        warnings.append(
            f"the EMA warm-up only reaches {reached:.5f} in {total_steps} steps, "
            f"so the decays {', '.join(map(str, hidden))} give the same weights"
        )
    averaged_steps = first_decision_step - config.start_step
    slow = [decay for decay in config.decays if config.every_steps / (1 - decay) > averaged_steps > 0]
    if slow and not config.warmup:
        start = f"the weights of step {config.start_step}" if config.start_step else "the initial weights"
        warnings.append(
            f"without ema.warmup, the averages of {', '.join(map(str, slow))} are still mostly "
            f"{start} at step {first_decision_step}"
        )
    return warnings


class EMA:
    """An average for each decay, of the flat tensors that `FlatParams.averaged_values` gives."""

    def __init__(self, config: EmaConfig, values: Mapping[str, Tensor]) -> None:
        self._config = config
        # Each decay has a row, so that one operation moves them all.
        self._rows = {
            name: value.to("cpu" if config.on_cpu else value.device).repeat(len(config.decays), 1)
            for name, value in values.items()
        }
        self._shares = {value.dtype: value.new_zeros(len(config.decays), 1) for value in values.values()}
        self._prepared: list[list[float]] = []
        self.by_decay: dict[float, Tensors] = {
            decay: {name: rows[number] for name, rows in self._rows.items()}
            for number, decay in enumerate(config.decays)
        }

    def is_due(self, updates: int) -> bool:
        return bool(self.by_decay) and updates % self._config.every_steps == 0

    def prepare(self, updates: int) -> None:
        """Set the shares that the next `update` moves by."""
        shares = [[1 - self._config.decay_in_force(decay, updates)] for decay in self.by_decay]
        # After the warm-up the shares are constant, and need no upload.
        for own in self._shares.values() if shares != self._prepared else ():
            own.copy_(torch.tensor(shares, dtype=own.dtype), non_blocking=True)
        self._prepared = shares

    def update(self, values: Mapping[str, Tensor], halted: Tensor) -> None:
        """Changes nothing if `halted` is 1."""
        for name, value in values.items():
            rows = self._rows[name]
            if name.startswith("buffers/"):
                # A halted step may have left NaN in a buffer, which a share of 0 would let through.
                value = value.masked_fill(halted.bool(), 0)
            shares = self._shares[rows.dtype]
            rows.lerp_(value.to(rows.device), shares.addcmul(shares, halted, value=-1).to(rows.device))

    def restart(self, values: Mapping[str, Tensor]) -> None:
        for average in self.by_decay.values():
            for name, value in values.items():
                average[name].copy_(value)

    def state(self) -> Tensors:
        return {
            f"{set_name(decay)}/{name}": tensor
            for decay, average in self.by_decay.items()
            for name, tensor in average.items()
        }

    def representatives(self, updates: int) -> dict[str, str]:
        """For each average, the first one that has been through the same decays and so needs scoring."""
        first: dict[float, str] = {}
        return {
            set_name(decay): first.setdefault(self._config.decay_in_force(decay, updates), set_name(decay))
            for decay in self.by_decay
        }
