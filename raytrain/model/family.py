"""The interface between a model and the training loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from raytrain.config import schema
from raytrain.config.typed import is_number
from raytrain.data.containers import to_device
from raytrain.data.datasets import Batch, Data, in_order
from raytrain.errors import InputError, require
from raytrain.model.terms import Draw, device_of, term_means

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass
class _NoSettings:
    pass


class Family(nn.Module):
    """A model, its data, its loss terms and its metrics.

    Each direct child with trainable parameters is a named model, with its own optimizer and schedule.
    Every `rng` is a seeded CPU generator: draw with it on the CPU, then move the result.

    A family may also define `configure_optimizers`, `lr_factor`, `stages`, `loss_counts`,
    `default_loss_weights`, `load_predict_data`, `predict_reads_data`, `import_checkpoint` and
    `export_checkpoint`. They are absent here, as they would clash with a child or a buffer of the same name.
    """

    Config: ClassVar[type] = _NoSettings
    """A dataclass: the schema of the config's `model` section."""

    DataConfig: ClassVar[type] = schema.DataConfig
    """The schema of the `data` section. A subclass of it adds keys."""

    objective: tuple[str, str]
    """A key of `evaluate()`, and "min" or "max"."""

    def __init__(self, config: schema.Config | None = None, train: Data = None) -> None:
        """Build the networks from `config.model`. Keep statistics of `train` in buffers."""
        super().__init__()

    @staticmethod
    def load_data(config: schema.Config) -> dict[str, Data]:
        """The splits `train` and `val`, and optionally `test` and `predict`."""
        raise InputError("a family must define load_data(config)")

    def draw(self, batch: Batch, rng: torch.Generator) -> Batch:
        """Add noise, times or other random inputs to a batch on the CPU, one row per item."""
        return batch

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Unweighted scalar loss terms, each a mean over the batch. It may also take `stage` and `step`."""
        raise InputError(f"{type(self).__name__} must define forward(batch)")

    def evaluate(self, data: Data, rng: torch.Generator) -> dict[str, float]:
        """Metrics on a whole split. By default, the mean of each loss term and logged value."""
        return term_means(self, own_draw(self), data, rng)

    def figures(self, data: Data, rng: torch.Generator) -> dict[str, Figure]:
        """Matplotlib figures by name, for the report and W&B."""
        return {}

    def predict(self, data: Data, rng: torch.Generator, out: Path) -> None:
        """Write the model's outputs into the folder `out`."""
        raise InputError(f"{type(self).__name__} defines no predict(data, rng, out)")

    def batches(self, data: Data, batch_size: int, rng: torch.Generator | None = None) -> Iterator[Any]:
        """Every item once, on this model's device. With an `rng`, batches pass through `draw` first."""
        for _, batch in in_order(data, batch_size):
            yield to_device(batch if rng is None else self.draw(batch, rng), device_of(self))


def own_draw(family: Family) -> Draw | None:
    return None if getattr(family.draw, "__func__", None) is Family.draw else family.draw


def data_schema(family: type[Family]) -> type[schema.DataConfig]:
    own = family.DataConfig
    return own if isinstance(own, type) and issubclass(own, schema.DataConfig) else schema.DataConfig


def loss_weights(family: type[Family], config: schema.Config) -> dict[str, float]:
    """The config's, on top of the family's defaults. Other terms weigh 1."""
    defaults = getattr(family, "default_loss_weights", None)
    defaults = defaults if isinstance(defaults, dict) else {}
    is_valid = all(is_number(weight) and weight >= 0 for weight in defaults.values())
    require(is_valid, f"{family.__name__}.default_loss_weights must be numbers of 0 or more, got {defaults}")
    return defaults | config.loss_weights
