"""The three models of the proxies' benchmark, each with its baseline, its ranges and its proxies.

The digits are scikit-learn's copy of the UCI set (Alpaydin and Kaynak 1998, CC BY 4.0), and the brain scan is
the one that comes with the diffusion family.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ray import tune
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import raytrain
from benchmarks.mlp import Mlp
from examples.gpt.family import Gpt
from raytrain import Family

_ASCII = 128


class Text(Gpt):
    """The example's character GPT, cut down for a training of seconds: ASCII, and a head of its own."""

    def __init__(self, config: Any, train: Any) -> None:
        super().__init__(config, train)
        self.tokens = nn.Embedding(_ASCII, config.model.width)
        self.head = nn.Linear(config.model.width, _ASCII)
        nn.init.normal_(self.positions.weight)

    @staticmethod
    def load_data(config: Any) -> dict[str, Tensor]:
        splits = Gpt.load_data(config)
        return {
            "train": splits["train"].clamp(max=_ASCII - 1),
            "val": splits["val"][::8].clamp(max=_ASCII - 1),
        }


class Digits(Family):
    """A convolutional classifier that overfits its 600 images unless it is regularised."""

    @dataclass
    class Config:
        width: int = 64
        dropout: float = 0.1
        input_noise: float = 0.02

    objective = ("cross_entropy", "min")

    def __init__(self, config: Any, train: Any) -> None:
        super().__init__()
        width, self.input_noise = config.model.width, config.model.input_noise
        self.network = nn.Sequential(
            *(nn.Conv2d(1, width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(2 * width, 2 * width, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Dropout(config.model.dropout), nn.Linear(32 * width, 10)),
        )

    @staticmethod
    def load_data(config: Any) -> dict[str, TensorDataset]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        images, labels = torch.from_numpy(digits.images).float()[:, None] / 8 - 1, torch.tensor(digits.target)
        return {
            "train": TensorDataset(images[:600], labels[:600]),
            "val": TensorDataset(images[600::3], labels[600::3]),
        }

    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        images, labels = batch
        if self.training:
            images = images + self.input_noise * torch.randn_like(images)
        return {"cross_entropy": F.cross_entropy(self.network(images), labels)}

    def evaluate(self, data: TensorDataset, rng: torch.Generator) -> dict[str, float]:
        return {"cross_entropy": float(self(data.tensors)["cross_entropy"])}


class Scans(Mlp):
    """A diffusion model's denoiser, on 8x8 patches of a brain scan. Every eighth slice validates."""

    @staticmethod
    def load_data(config: Any = None) -> dict[str, TensorDataset]:
        file = Path(raytrain.__file__).parent / "families/diffusion/data/icbm152_t1.npz"
        slices = torch.from_numpy(np.load(file)["slices"]).float()[:, None]
        slices, is_val = (slices - slices.mean()) / slices.std(), torch.arange(len(slices)) % 8 == 4
        return {
            name: TensorDataset(F.unfold(part, 8, stride=stride).transpose(1, 2).flatten(0, 1))
            for name, part, stride in [("train", slices[~is_val], 3), ("val", slices[is_val], 8)]
        }


@dataclass(frozen=True)
class Task:
    baseline: dict[str, Any]
    space: dict[str, Any]
    proxies: list[dict[str, Any]]


_SCHEDULE = {"optim.schedule": {"name": "cosine", "unit": "fraction", "warmup": 0.02}}
_ADAMW = {"optim.lr": 1e-3, "optim.weight_decay": 0.01, **_SCHEDULE}
_RANGES = {
    "optim.lr": tune.loguniform(1e-5, 1e-1),
    "optim.weight_decay": tune.loguniform(1e-3, 10),
    "optim.betas.0": tune.uniform(0.3, 0.99),
    "optim.schedule.warmup": tune.loguniform(0.005, 0.3),
}
TASKS = {
    "text": Task(
        _ADAMW
        | {
            "family": f"{__name__}:Text",
            "model": {"width": 128, "context": 16, "dropout": 0.0},
            "train": {"steps": 400, "batch_size": 16},
        },
        _RANGES | {"optim.betas.1": tune.uniform(0.8, 0.9999)},
        [
            {"model.width": 32, "model.depth": 1, "train.steps": 100},
            {"model.width": 48, "model.depth": 1, "train.steps": 280},
        ],
    ),
    "digits": Task(
        _ADAMW | {"family": f"{__name__}:Digits", "train": {"steps": 400, "batch_size": 32}},
        _RANGES
        | {
            "optim.lr": tune.loguniform(1e-4, 1),
            "model.dropout": tune.uniform(0, 0.8),
            "model.input_noise": tune.loguniform(0.01, 2),
        },
        [{"model.width": 8, "train.steps": 120}, {"model.width": 16, "train.steps": 240}],
    ),
    "scans": Task(
        _ADAMW
        | {"family": f"{__name__}:Scans", "model": {"width": 384, "depth": 4}}
        | {"train": {"steps": 600, "batch_size": 128}},
        _RANGES | {"optim.betas.1": tune.uniform(0.8, 0.9999)},
        [{"model.width": 48, "train.steps": 200}, {"model.width": 96, "train.steps": 400}],
    ),
}
