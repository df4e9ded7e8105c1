"""Zig-Zag's ratio network, and the velocity models of RHMC and BPS. Times have shape (points,) or (1,)."""

from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import silu, softplus

from raytrain.toolkit import import_extra

from .losses import normal_log_density
from .settings import FlowConfig, RatioConfig, VaeConfig


def _embedding(inputs: int, width: int, layers: int = 2) -> nn.Module:
    sizes = [inputs, *[width] * (layers - 1)]
    return nn.Sequential(*(layer for size in sizes for layer in (nn.Linear(size, width), nn.SiLU())))


def _normalised_linear(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.LayerNorm(width))


class _Block(nn.Module):
    def __init__(self, width: int, time_features: int) -> None:
        super().__init__()
        self.first = _normalised_linear(width, width)
        self.time = nn.Linear(time_features, width)
        self.second = _normalised_linear(width, width)

    def forward(self, hidden: Tensor, time: Tensor) -> Tensor:
        return silu(hidden + self.second(silu(self.first(hidden)) + silu(self.time(time))))


class ResidualMlp(nn.Module):
    """x (points, dim) and t (points,) or (1,) give (points, outputs), which are 0 before training."""

    def __init__(self, dim: int, outputs: int, config: RatioConfig) -> None:
        super().__init__()
        self.time = _embedding(1, config.time_features)
        self.input = _normalised_linear(dim, config.width)
        self.blocks = nn.ModuleList(_Block(config.width, config.time_features) for _ in range(config.blocks))
        self.output = nn.Linear(config.width, outputs)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        time = self.time(t[:, None])
        hidden = silu(self.input(x))
        for block in self.blocks:
            hidden = block(hidden, time)
        return self.output(hidden).float()


class RatioNetwork(ResidualMlp):
    """Estimates p_t(-v_i | x) / p_t(v_i | x) for both signs of every velocity, as (points, 2, dim)."""

    def __init__(self, dim: int, config: RatioConfig) -> None:
        super().__init__(dim, 2 * dim, config)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        return softplus(super().forward(x, t), beta=0.2).unflatten(1, (2, -1))


class ConditionalFlow(nn.Module):
    """A density given (x, t) that can be evaluated and sampled. `kind` names a flow of zuko."""

    def __init__(self, kind: str, features: int, dim: int, config: FlowConfig) -> None:
        super().__init__()
        self.features = features
        self.position = _embedding(dim, config.embedding_width, config.embedding_layers)
        self.time = _embedding(1, config.embedding_width, config.embedding_layers)
        self.flow = getattr(import_extra("zuko", "zuko").flows, kind)(
            features,
            context=2 * config.embedding_width,
            transforms=config.transforms,
            hidden_features=[config.width] * config.layers,
            **({"slope": config.min_slope} if kind == "NSF" else {}),
        )

    def log_density(self, value: Tensor, x: Tensor, t: Tensor) -> Tensor:
        """`value` has shape (..., points, features)."""
        noise, log_jacobian = self._to_noise(x, t).call_and_ladj(value)
        return normal_log_density(noise) + log_jacobian

    def sample(self, x: Tensor, t: Tensor, rng: Generator) -> Tensor:
        # zuko's own sampling would draw from the global generator.
        return self._to_noise(x, t).inv(torch.randn(len(x), self.features, generator=rng).to(x))

    def context(self, x: Tensor, t: Tensor) -> Tensor:
        return torch.cat([self.position(x), self.time(t[:, None]).expand(len(x), -1)], dim=1)

    def _to_noise(self, x: Tensor, t: Tensor) -> Any:
        return self.flow.transform(self.context(x, t))


class _Gaussian(nn.Module):
    """Gives the mean and the log standard deviation of a diagonal Gaussian."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(_embedding(inputs, width), nn.Linear(width, 2 * outputs))

    def forward(self, value: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        return self.layers(torch.cat([value, context], dim=1)).chunk(2, dim=1)


class VelocityVae(nn.Module):
    """A VAE over v, whose prior is an autoregressive flow given (x, t).

    The encoder and decoder see (x, t) too: through the prior alone, training settles on ignoring them.
    """

    def __init__(self, dim: int, config: VaeConfig, prior: FlowConfig) -> None:
        super().__init__()
        context = 2 * prior.embedding_width
        self.encoder = _Gaussian(dim + context, config.width, config.latents)
        self.decoder = _Gaussian(config.latents + context, config.width, dim)
        self.prior = ConditionalFlow("MAF", config.latents, dim, prior)

    def negative_elbo(self, v: Tensor, x: Tensor, t: Tensor, noise: Tensor) -> Tensor:
        """One estimate per point, from standard normal `noise` of shape (points, latents)."""
        context = self.prior.context(x, t)
        mean, log_std = self.encoder(v, context)
        latent = mean + log_std.exp() * noise
        log_posterior = normal_log_density(noise) - log_std.sum(1)
        mean, log_std = self.decoder(latent, context)
        log_likelihood = normal_log_density((v - mean) / log_std.exp()) - log_std.sum(1)
        return log_posterior - self.prior.log_density(latent, x, t) - log_likelihood

    def sample(self, x: Tensor, t: Tensor, rng: Generator) -> Tensor:
        mean, log_std = self.decoder(self.prior.sample(x, t, rng), self.prior.context(x, t))
        return mean + log_std.exp() * torch.randn(x.shape, generator=rng).to(x)
