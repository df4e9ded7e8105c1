import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset

from raytrain import Family


def items(count):
    x = torch.randn(count, 4)
    return x, x[:, :1] - x[:, 1:2].sin()


class Plain(Family):
    objective = ("mse", "min")

    def __init__(self, config, train):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 1))

    @staticmethod
    def load_data(config):
        return {split: TensorDataset(*items(64)) for split in ("train", "val", "test")}

    def forward(self, batch):
        x, y = batch
        guess = self.net(x)
        # The size grows as the error falls, so a Pareto front has several trials.
        return {"mse": (guess - y).square().mean(), "size": guess.square().mean()}


class Frozen(Plain):
    def __init__(self, config, train):
        super().__init__(config, train)
        # This is the 1 MiB from which frozen tensors get a file, in a pattern that compresses well.
        self.table = nn.Parameter(torch.arange(4.0).repeat(2**16, 1) / 4, requires_grad=False)

    def forward(self, batch):
        x, y = batch
        return super().forward((x + self.table[-1], y))


class Stream(IterableDataset):
    def __init__(self):
        self.x, self.y = items(80)

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


class StatefulStream(Stream):
    position = 0

    def __iter__(self):
        while self.position < len(self.x):
            self.position += 1
            yield self.x[self.position - 1], self.y[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Streamed(Plain):
    @staticmethod
    def load_data(config):
        return Plain.load_data(config) | {"train": Stream()}


class StatefullyStreamed(Plain):
    @staticmethod
    def load_data(config):
        return Plain.load_data(config) | {"train": StatefulStream()}
