"""Variants of the toy, with the habits of people's own models and datasets."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, default_collate

from raytrain import Family
from tests.support.toy import Toy


class Augmented(Dataset):
    """Makes items one by one, with draws from each global generator."""

    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        x, y = self.source[index]
        return x + 0.01 * (torch.rand(3) + random.random() + np.random.rand()), y


class AugmentedBatches(Augmented):
    def __getitem__(self, index):
        return [rows[0] for rows in self.get_batch(torch.tensor([index]))]

    def get_batch(self, indices):
        x, y = self.source[indices]
        return x + 0.01 * torch.rand(x.shape), y


class Lazy(Toy):
    @staticmethod
    def load_data(config):
        return {name: Augmented(data) for name, data in Toy.load_data(config).items()}


class LazyBatches(Toy):
    @staticmethod
    def load_data(config):
        return {name: AugmentedBatches(data) for name, data in Toy.load_data(config).items()}


class Sequences(Dataset):
    """Three lengths, in groups of 11, 9 and 1 items."""

    lengths = [2] * 11 + [3] * 9 + [4]

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.full((self.lengths[index], 1), index / 10)

    def item_shapes(self):
        return self.lengths


class MixedShapes(Family):
    objective = ("error", "min")

    def __init__(self, config, train):
        super().__init__()
        self.net = nn.GRU(1, 2, batch_first=True)

    @staticmethod
    def load_data(config):
        return {"train": Sequences(), "val": Sequences()}

    def forward(self, batch):
        return {"error": (self.net(batch)[0] - batch).square().mean()}


class RaggedSequences(Sequences):
    def item_shapes(self):
        return None

    def collate(self, items):
        return {"sequences": items, "lengths": default_collate([len(item) for item in items])}


class Ragged(MixedShapes):
    """Batches are lists, as in object detection."""

    @staticmethod
    def load_data(config):
        return {"train": RaggedSequences(), "val": RaggedSequences()}

    def forward(self, batch):
        assert [len(sequence) for sequence in batch["sequences"]] == batch["lengths"].tolist()
        errors = [MixedShapes.forward(self, sequence[None])["error"] for sequence in batch["sequences"]]
        return {"error": torch.stack(errors).mean()}


class Tangled(Toy):
    """Tied, frozen and unused weights, one on the family itself, and buffers of every kind."""

    def __init__(self, config, train):
        super().__init__(config, train)
        self.first, self.second, self.frozen, self.unused = (nn.Linear(3, 3) for _ in range(4))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(()))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))
        self.register_buffer("level", torch.zeros(()))

    def forward(self, batch):
        x, y = batch
        if self.training:
            self.seen += 1
            self.level = 0.9 * self.level + 0.1
        return super().forward((x + self.gain * self.frozen(self.second(self.first(x))), y))


class Bfloat(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.bfloat16()

    def forward(self, batch):
        return super().forward([tensor.bfloat16() for tensor in batch])
