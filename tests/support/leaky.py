"""The toy with the habits by which one trial can change the next."""

import colorsys
import os
import threading
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset
from toy import Toy, ToyConfig


@dataclass
class LeakyConfig(ToyConfig):
    leak: str = "none"
    hidden: list[int] = field(default_factory=lambda: [4])
    # Swept to make trials differ in name only.
    copy_number: int = 0


@cache
def backbone():
    return nn.Linear(3, 8)


@cache
def activation():
    return nn.LeakyReLU()


@lru_cache(maxsize=1)
def generator():
    return torch.Generator()


GLOBAL_FACTOR = torch.ones(())
GLOBAL_BACKBONE, STATISTICS = nn.Linear(3, 8), {"unit": 1.0}
COPY = STEPS = 0
HELD = {}


class Arrays(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return torch.as_tensor(self.x[index]), torch.as_tensor(self.y[index])


def scale():
    return 1.0


class Leaky(Toy):
    Config = LeakyConfig

    def __init__(self, config, train):
        super().__init__(config, train)
        self.leak, self.train_data = config.model.leak, train
        if self.leak in ("cached module", "frozen module", "global module"):
            self.body[0] = GLOBAL_BACKBONE if self.leak == "global module" else backbone()
            self.body[0].requires_grad_(self.leak != "frozen module")
            # Drawn after the backbone, if that was drawn at all.
            self.head = nn.Linear(8, 1)
        if self.leak == "config":
            config.model.hidden.insert(0, 3)
        if self.leak == "cached setting":
            self.body[2] = activation()
            self.body[2].negative_slope = 0.3 * config.model.copy_number
        if self.leak == "cached generator":
            generator().manual_seed(config.model.copy_number)
        if self.leak == "module that one trial trains":
            self.body[0] = backbone().requires_grad_(config.model.copy_number == 1)
        if self.leak == "global tensor":
            GLOBAL_FACTOR.fill_(1 + config.model.copy_number)
        if self.leak == "global in the constructor":
            globals()["COPY"] = config.model.copy_number
        if self.leak.startswith("setting in") and ("each" in self.leak or config.model.copy_number == 1):
            torch.use_deterministic_algorithms(True)
        self.depth = len(config.model.hidden)

    @staticmethod
    def load_data(config):
        STATISTICS["unit"] = 1000.0
        match config.model.leak:
            case "open file":
                HELD["file"] = Path(__file__).open("rb", buffering=0)  # noqa: SIM115
            case "thread":
                threading.Thread(target=threading.Event().wait, daemon=True).start()
            case "shared memory":
                GLOBAL_FACTOR.share_memory_()
        convert = torch.Tensor.numpy if config.model.leak == "array" else torch.clone
        return {name: Arrays(*map(convert, data.tensors)) for name, data in Toy.load_data(config).items()}

    def forward(self, batch, step):
        factor = (
            GLOBAL_FACTOR.item() * scale() * float(os.environ.get("LEAKY_SCALE", 1)) * (self.depth + COPY)
        )
        factor *= float(functional.softplus(torch.tensor(1.0))) + torch.are_deterministic_algorithms_enabled()
        factor *= getattr(colorsys, "factor", 1.0)
        if self.training and self.leak == "counter in a global":
            globals()["STEPS"] += 1
            factor *= min(1, STEPS / 100)
        if self.training and self.leak == "open file":
            factor *= HELD["file"].read(1)[0]
        if self.training and step == 19:
            self.misbehave()
        # Not in the state dict, so the export lacks it.
        factor *= getattr(self, "discount", 1.0)
        return {name: term * factor for name, term in super().forward(batch).items()}

    def evaluate(self, data, rng):
        return super().evaluate(data, rng) | {"unit": STATISTICS["unit"]}

    def misbehave(self):
        match self.leak:
            case "tensor" | "array":
                self.train_data.y *= 0.5
            case "view":
                self.train_data.y.data.view(-1).numpy()[:] *= 0.5
            case "attribute of a package":
                colorsys.factor = 0.5
            case "shared memory":
                GLOBAL_FACTOR.mul_(0.5)
            case "setting":
                torch.use_deterministic_algorithms(True)
            case "environment":
                os.environ["LEAKY_SCALE"] = "0.5"
            case "torch's function":
                functional.softplus = functional.relu
            case "own function":
                globals()["scale"] = lambda: 0.5
            case "attribute":
                self.discount = 0.01
