"""The model that the benchmarks train, and a training loop for it as people write one by hand.

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak 1998, CC BY 4.0).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from raytrain import Family
from raytrain.config.schema import Config
from raytrain.model.config import config_from

BATCH_SIZE = 128
CLIP_NORM = 1.0
WEIGHT_DECAY = 0.01
_PIXELS = 64
_TRAIN_ITEMS = 12 * BATCH_SIZE


@dataclass
class MlpConfig:
    """The defaults give 165,312 parameters in 22 tensors."""

    width: int = 128
    depth: int = 9


class Network(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.first = nn.Linear(_PIXELS + 1, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.last = nn.Linear(width, _PIXELS)

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = hidden + block(F.silu(hidden))
        return self.last(hidden)


class Mlp(Family):
    """Recovers 8x8 digits from a mix with noise, given the noise's share."""

    Config = MlpConfig
    objective = ("mse", "min")

    def __init__(self, config: Any, train: Any = None) -> None:
        super().__init__()
        self.network = Network(config.model.width, config.model.depth)

    @staticmethod
    def load_data(config: Any = None) -> dict[str, TensorDataset]:
        from sklearn.datasets import load_digits

        images = torch.from_numpy(load_digits().data).float() / 8 - 1
        return {"train": TensorDataset(images[:_TRAIN_ITEMS]), "val": TensorDataset(images[_TRAIN_ITEMS:])}

    def draw(self, batch: Sequence[Tensor], rng: torch.Generator | None) -> tuple[Tensor, Tensor, Tensor]:
        (images,) = batch
        return images, torch.rand(len(images), 1, generator=rng), torch.randn(images.shape, generator=rng)

    def forward(self, batch: Sequence[Tensor]) -> dict[str, Tensor]:
        images, share, noise = batch
        inputs = torch.cat([images.lerp(noise, share), share], dim=1)
        return {"mse": F.mse_loss(self.network(inputs), images)}

    def evaluate(self, data: TensorDataset, rng: torch.Generator) -> dict[str, float]:
        (batch,) = self.batches(data, len(data), rng)
        return {"mse": float(self(batch)["mse"])}


def mlp_config(values: dict[str, Any] | None = None) -> Config:
    """The settings under which raytrain does the work of `PlainLoop`, with dotted `values` on top."""
    settings = {
        "family": f"{Path(__file__).resolve()}:Mlp",
        "train": {"steps": 1000, "batch_size": BATCH_SIZE},
        "optim": {"clip_norm": CLIP_NORM, "weight_decay": WEIGHT_DECAY},
    }
    return config_from(settings, values)


class PlainLoop:
    """A `DataLoader`, default AdamW, clipping, a Python loop per average, and `loss.item()`."""

    def __init__(self, model: Mlp, train: TensorDataset, lr: float, decays: Iterable[float]) -> None:
        self.model, self.steps = model, 0
        self.optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=WEIGHT_DECAY)
        self.averages = {decay: [p.detach().clone() for p in model.parameters()] for decay in decays}
        self._batches: Iterator = chain.from_iterable(repeat(DataLoader(train, BATCH_SIZE, shuffle=True)))

    def step(self) -> float:
        loss = self.model(self.model.draw(next(self._batches), None))["mse"]
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), CLIP_NORM)
        self.optimizer.step()
        self.steps += 1
        with torch.no_grad():
            for decay, averages in self.averages.items():
                ramped = min(decay, (1 + self.steps) / (10 + self.steps))
                for average, parameter in zip(averages, self.model.parameters(), strict=True):
                    average.mul_(ramped).add_(parameter, alpha=1 - ramped)
        return loss.item()

    @torch.no_grad()
    def evaluate(self, val: TensorDataset, decay: float | None = None) -> float:
        """The error of one average, or of the raw weights, on the same draws every time."""
        parameters = list(self.model.parameters())
        raw = [parameter.clone() for parameter in parameters]
        torch._foreach_copy_(parameters, raw if decay is None else self.averages[decay])
        error = self.model.evaluate(val, torch.Generator().manual_seed(0))["mse"]
        torch._foreach_copy_(parameters, raw)
        return error
