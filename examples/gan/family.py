"""A GAN for a ring of eight Gaussians. Each step updates the discriminator, and then the generator."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrizations import spectral_norm

import raytrain
from raytrain import Family

LATENT, WIDTH = 8, 64


def mlp(inputs, outputs, wrap=lambda layer: layer):
    first, second = wrap(nn.Linear(inputs, WIDTH)), wrap(nn.Linear(WIDTH, WIDTH))
    return nn.Sequential(first, nn.LeakyReLU(0.2), second, nn.LeakyReLU(0.2), nn.Linear(WIDTH, outputs))


class Gan(Family):
    # A GAN's losses say nothing of its samples, so the objective is a distance to held-out points.
    objective = ("nearest_distance", "min")
    stages = {"critic": ["discriminator"], "generator": ["generator"]}

    def __init__(self, config, train):
        super().__init__()
        self.generator, self.discriminator = mlp(LATENT, 2), mlp(2, 1, spectral_norm)

    @staticmethod
    def load_data(config):
        angles = torch.randint(8, (5000,)) * torch.pi / 4
        points = 2 * torch.stack([angles.cos(), angles.sin()], dim=1) + 0.1 * torch.randn(5000, 2)
        return {"train": points[:4096], "val": points[4096:]}

    def draw(self, batch, rng):
        return batch, torch.randn(len(batch), LATENT, generator=rng)

    def forward(self, batch, stage):
        real, noise = batch
        # The other stage's model is frozen meanwhile, so nothing needs to be detached.
        on_fake = self.discriminator(self.generator(noise))
        if stage == "generator":
            return {"generator": F.softplus(-on_fake).mean()}
        on_real = self.discriminator(real)
        raytrain.log({"real_accepted": (on_real > 0).float().mean()})
        return {"critic": F.softplus(-on_real).mean() + F.softplus(on_fake).mean()}

    def evaluate(self, data, rng):
        ((real, noise),) = self.batches(data, len(data), rng)
        distances = torch.cdist(real, self.generator(noise))
        # One direction sees a mode that is missing, and the other sees samples between the modes.
        return {"nearest_distance": distances.amin(0).mean() + distances.amin(1).mean()}
