"""The denoising MLP. Attribute names and positions give the published checkpoints' keys: keep them."""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import Tensor, nn

from .settings import PolicyConfig

_ACTIVATIONS = {"relu": nn.ReLU, "mish": nn.Mish}


class DenoisingMlp(nn.Module):
    """A residual MLP that denoises an action chunk, given the time and the observation history."""

    def __init__(self, settings: PolicyConfig, history_size: int, chunk_size: int) -> None:
        """The sizes count the numbers in one flattened observation history and one chunk."""
        super().__init__()
        features = settings.time_features
        self.time_embedding = nn.Sequential(
            Sinusoids(features),
            nn.Linear(features, 2 * features),
            nn.Mish(),
            nn.Linear(2 * features, features),
        )
        widths = [history_size, *settings.observation_widths]
        self.cond_mlp = _ObservationMlp(widths, settings.activation)
        layers = nn.Sequential(
            nn.Linear(chunk_size + features + widths[-1], settings.width),
            *(_Block(settings) for _ in range(settings.blocks)),
            nn.Linear(settings.width, chunk_size),
        )
        self.mlp_mean = nn.Sequential(OrderedDict(layers=layers))

    def forward(self, noisy: Tensor, times: Tensor, observations: Tensor) -> Tensor:
        """(B, chunk, action), (B,) and (B, history, observation) to (B, chunk, action)."""
        return self.denoise(noisy, self.time_embedding(times), self.cond_mlp(observations))

    def denoise(self, noisy: Tensor, time_code: Tensor, observation_code: Tensor) -> Tensor:
        """The part of `forward` that a sampler must repeat at every step."""
        return self.mlp_mean(torch.cat([noisy.flatten(1), time_code, observation_code], 1)).view_as(noisy)


class Sinusoids(nn.Module):
    def __init__(self, features: int) -> None:
        super().__init__()
        self.pairs = features // 2

    def forward(self, times: Tensor) -> Tensor:
        angles = times[:, None] * torch.logspace(0, -4, self.pairs, device=times.device)
        return torch.cat([angles.sin(), angles.cos()], 1)


class _ObservationMlp(nn.Module):
    def __init__(self, widths: list[int], activation: str) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[activation]()
        self.moduleList = nn.ModuleList(
            nn.Sequential(OrderedDict(linear_1=nn.Linear(*sizes))) for sizes in pairwise(widths)
        )

    def forward(self, observations: Tensor) -> Tensor:
        code = observations.flatten(1)
        for position, layer in enumerate(self.moduleList):
            code = layer(self.activation(code) if position else code)
        return code


class _Block(nn.Module):
    def __init__(self, settings: PolicyConfig) -> None:
        super().__init__()
        width = settings.width
        self.activation = _ACTIVATIONS[settings.activation]()
        self.l1, self.l2 = nn.Linear(width, width), nn.Linear(width, width)
        self.norm1, self.norm2 = (
            nn.LayerNorm(width, eps=1e-6) if settings.layer_norm else nn.Identity() for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.l1(self.activation(self.norm1(x)))
        return x + self.l2(self.activation(self.norm2(hidden)))
