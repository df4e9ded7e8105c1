"""A user's family that trains in milliseconds and misbehaves on request."""

import os
import signal
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from raytrain import Family


@dataclass
class ToyConfig:
    width: int = 8
    dropout: float = 0.0
    batch_norm: bool = False
    items: int = 50
    # Trouble, on the forward calls with these numbers, counted from 1 in each new model.
    nan_loss_at: list[int] = field(default_factory=list)
    inf_loss_at: list[int] = field(default_factory=list)
    nan_gradient_at: list[int] = field(default_factory=list)
    trouble_rank: int | None = None
    raise_at: int | None = None
    # If set, `raise_at` and `crash_at` only act while this file exists.
    only_while: str | None = None
    crash_at: int | None = None
    nan_metric: bool = False
    step_seconds: float = 0.0
    ballast_mb: int = 0
    vocabularies: list[Path] = field(default_factory=list)


class Toy(Family):
    Config = ToyConfig
    objective = ("mse", "min")
    default_loss_weights = {"size": 0.0}

    def __init__(self, config, train):
        super().__init__()
        self.settings = settings = config.model
        norm = nn.BatchNorm1d(settings.width) if settings.batch_norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(3, settings.width), norm, nn.Tanh(), nn.Dropout(settings.dropout))
        self.head = nn.Linear(settings.width, 1)
        if settings.ballast_mb:
            self.register_buffer("ballast", torch.zeros(settings.ballast_mb * 2**20, dtype=torch.uint8))
        # Checkpoints leave such a name out, so trouble can come at the same call of each process.
        self._raytrain_calls = 0

    @property
    def calls(self):
        return self._raytrain_calls

    @staticmethod
    def load_data(config):
        count = config.model.items
        if config.data.path:
            x = torch.from_numpy(np.load(config.data.path)).float()
        else:
            x = torch.randn(count + 42, 3, generator=torch.Generator().manual_seed(0))
        y = x[:, :1].sin() + x[:, 1:2] * 0.5
        parts = {"train": slice(count), "val": slice(count, count + 21), "test": slice(count + 21, None)}
        return {name: TensorDataset(x[part], y[part]) for name, part in parts.items()}

    def draw(self, batch, rng):
        x, y = batch
        return x + 0.05 * torch.randn(x.shape, generator=rng), y

    def forward(self, batch):
        x, y = batch
        trouble = self._count_call()
        if trouble(self.settings.nan_loss_at):
            x = x * torch.nan
        prediction = self.head(self.body(x))
        mse = (prediction - y).square().mean()
        if trouble(self.settings.inf_loss_at):
            mse = mse + torch.inf
        if trouble(self.settings.nan_gradient_at):
            mse = mse + (self.head.bias * 0).sqrt().sum()
        return {"mse": mse, "size": prediction.square().mean()}

    def _count_call(self):
        settings = self.settings
        rank = dist.get_rank() if dist.is_initialized() else 0
        if not self.training:
            return lambda calls: False
        self._raytrain_calls += 1
        if settings.step_seconds and "TOY_NEVER_SLEEPS" not in os.environ:
            time.sleep(settings.step_seconds)
        acts = settings.trouble_rank in (None, rank) and Path(settings.only_while or "/").exists()
        if acts and self.calls == settings.raise_at:
            raise ZeroDivisionError("the toy broke")
        if acts and self.calls == settings.crash_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return lambda calls: acts and self.calls in calls

    def evaluate(self, data, rng):
        metrics = super().evaluate(data, rng) | {"items": len(data)}
        return metrics | {"mse": float("nan")} if self.settings.nan_metric else metrics
