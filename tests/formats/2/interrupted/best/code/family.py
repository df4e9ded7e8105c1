from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

from raytrain import Family


class MyFamily(Family):
    @dataclass
    class Config:  # the keys under `model` in config.yaml
        width: int = 64

    objective = ("mse", "min")  # by default, the metrics are the terms' means on `val`

    def __init__(self, config, train):
        super().__init__()
        width = config.model.width
        self.net = nn.Sequential(nn.Linear(4, width), nn.SiLU(), nn.Linear(width, 1))

    @staticmethod
    def load_data(config):  # `config.data.path` is your file or folder
        x = torch.randn(1500, 4)
        y = (x[:, :1] * x[:, 1:2]).sin() + 0.1 * torch.randn(1500, 1)
        train, val, test = random_split(TensorDataset(x, y), [0.6, 0.2, 0.2])
        return {"train": train, "val": val, "test": test}

    def forward(self, batch):  # unweighted terms; `loss_weights` mixes them
        x, y = batch
        error = self.net(x) - y
        return {"mse": error.square().mean(), "mae": error.abs().mean()}
