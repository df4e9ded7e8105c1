"""A toy whose step can be captured, since it keeps no count in Python."""

import numpy as np
import torch

import raytrain
from tests.support.toy import Toy


class Steady(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.register_buffer("bad_steps", torch.tensor([-1, *config.model.nan_loss_at]), persistent=False)
        self.rng, self.seen = np.random.default_rng(0), []

    def forward(self, batch, step):
        x, y = batch
        x = x + (self.bad_steps == step + 1).any().logical_not().float().log() if self.training else x
        mse = (self.head(self.body(x.mul_(2))) - y).square().mean()
        raytrain.log({"done": step})
        return {"mse": self.habit(mse) if self.training else mse}

    def habit(self, mse):
        return mse
