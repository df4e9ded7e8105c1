"""Piecewise deterministic generative models (Bertazzi et al. 2024) on points of any dimension."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Generator, Tensor

from raytrain import Family, toolkit
from raytrain.toolkit import Arrays, Batch, Data, RunError, read_points, require, take

from . import diffusion, published, samplers
from .losses import density_terms, zigzag_terms
from .metrics import distances
from .mmd import mean_squared_distance, mmd
from .networks import ConditionalFlow, RatioNetwork, ResidualMlp, VelocityVae
from .processes import FORWARD
from .settings import PdmpConfig, PdmpDataConfig

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_AIRPORTS = Path(__file__).parent / "data" / "airports.npz"
_SAMPLING_BATCH_SIZE = 4096
_MAX_DEVIATIONS = 6.0
_MIN_POINTS = 20
_ANIMATED_POINTS, _FRAMES = 2000, 25
_HELD_OUT_SHARE = 0.2
# The MMD's cost grows with the square of the held-out points.
_MAX_HELD_OUT = 10_000


class Pdmp(Family):
    """Learns to reverse a process that moves points along lines or circles and turns at random times."""

    Config = PdmpConfig
    objective = ("cross_entropy", "min")
    default_loss_weights = {"kl": 0.0, "square": 0.0, "logistic": 0.0}
    DataConfig = PdmpDataConfig
    predict_reads_data = False

    mean: Tensor
    std: Tensor
    max_deviations: Tensor

    def __init__(self, config: toolkit.Config, train: Data) -> None:
        super().__init__()
        self.settings: PdmpConfig = config.model
        # Reading the buffers in each `draw` would wait for the GPU. Loaded weights bring their own.
        self._scaling_on_cpu: tuple[Tensor, Tensor] | None = None
        self.register_load_state_dict_post_hook(_forget_scaling)
        points = _all_points(train).double()
        # The statistics are in float64, since map coordinates and timestamps vary little beside their size.
        is_standardized = self.settings.standardize
        self.register_buffer("mean", points.mean(0) if is_standardized else torch.zeros_like(points[0]))
        self.register_buffer("std", points.std(0) if is_standardized else torch.ones_like(points[0]))
        # The published limit on samples is widened where it would cut off real points.
        farthest = self._standardised(points).abs().amax(0)
        self.register_buffer("max_deviations", farthest.clamp(min=_MAX_DEVIATIONS))
        dim = points.shape[1]
        if self.settings.process == "zigzag":
            self.ratios = RatioNetwork(dim, self.settings.ratios)
        elif self.settings.process == "diffusion":
            self.denoiser = ResidualMlp(dim, dim, self.settings.ratios)
        else:
            self.flow = ConditionalFlow("NSF", dim, dim, self.settings.flow)
        if self.settings.vae.enabled:
            self.vae = VelocityVae(dim, self.settings.vae, self.settings.flow)

    @staticmethod
    def load_data(config: toolkit.Config) -> dict[str, Data]:
        path = config.data.path or _AIRPORTS
        splits = split_points(
            path, read_points(path, config.data.columns, config.data.decimal, config.data.drop_missing)
        )
        return {name: Arrays(point=torch.from_numpy(points)) for name, points in splits.items()}

    def draw(self, batch: Batch, rng: Generator) -> Batch:
        if self._scaling_on_cpu is None:
            self._scaling_on_cpu = self.mean.cpu(), self.std.cpu()
        settings, start = self.settings, _standardised(batch["point"], *self._scaling_on_cpu)
        drawn = {"t": settings.horizon * torch.rand(len(start), generator=rng).square()}
        if settings.process in ("rhmc", "bps"):
            drawn["fresh_v"] = torch.randn(start.shape, generator=rng)
        if settings.vae.enabled:
            drawn["latent_noise"] = torch.randn(len(start), settings.vae.latents, generator=rng)
        # The process runs last, because how much it draws depends on the other rows.
        drawn["x"], drawn["v"] = self._forward_process(start, drawn["t"], rng)
        return drawn

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        x, v, t = batch["x"], batch["v"], batch["t"]
        if self.settings.process == "zigzag":
            return zigzag_terms(self.ratios(x, t), v)
        if self.settings.process == "diffusion":
            return {"noise": (self.denoiser(x, t) - v).square().mean()}
        # Spline knots collide in half precision.
        with torch.autocast(x.device.type, enabled=False):
            log_q, log_q_fresh = self.flow.log_density(torch.stack([v, batch["fresh_v"]]), x, t)
            terms = density_terms(v, log_q, batch["fresh_v"], log_q_fresh)
            if self.settings.vae.enabled:
                terms["vae"] = self.vae.negative_elbo(v, x, t, batch["latent_noise"]).mean()
        return terms

    @torch.no_grad()
    def sample(self, count: int, rng: Generator) -> Tensor:
        """New points in the data's units: float64, of shape (count, dim)."""
        noise = torch.randn(count, len(self.mean), generator=rng).to(self.mean.device)
        points = torch.cat([self._reverse(part, rng) for part in noise.split(_SAMPLING_BATCH_SIZE)])
        return self.mean + self.std * points.clamp(-self.max_deviations, self.max_deviations)

    def mmd_to(self, points: Tensor, data: Data) -> float:
        """The MMD from any points to a split. The kernel depends on the split alone, so trials compare."""
        real = self._standardised(_all_points(data).to(points.device))
        return mmd(self._standardised(points), real, mean_squared_distance(real))

    def evaluate(self, data: Data, rng: Generator) -> dict[str, float]:
        points = self.sample(self.settings.eval_samples, rng)
        standardised = self._standardised(points), self._standardised(_all_points(data))
        return {"mmd": self.mmd_to(points, data), **distances(*standardised)}

    def figures(self, data: Data, rng: Generator) -> dict[str, Figure]:
        from .figures import marginals, scatter

        generated = self.sample(self.settings.eval_samples, rng).cpu().numpy()
        real = _all_points(data).numpy()
        figures = {"marginals": marginals({"held out": real, "generated": generated})}
        if real.shape[1] > 1:
            # Both sets get as many points, so that they look equally dense.
            count = min(len(real), len(generated))
            figures["samples"] = scatter({"held out": real[:count], "generated": generated[:count]})
        return figures

    def predict(self, data: Data, rng: Generator, out: Path) -> None:
        points = self.sample(self.settings.sampler.count, rng).cpu().numpy()
        if not np.isfinite(points).all():
            raise RunError("the model generates NaN: its training diverged")
        np.save(out / "samples.npy", points)
        np.savetxt(out / "samples.csv", points, fmt="%s", delimiter=",")
        self._animate(torch.from_numpy(points[:_ANIMATED_POINTS]), rng, out / "process.gif")

    def import_checkpoint(self, path: Path, weights: str, config: toolkit.Config) -> dict[str, Any]:
        self.settings.standardize = config.model.standardize = False
        self.mean.zero_()
        self.std.fill_(1)
        self.max_deviations.fill_(_MAX_DEVIATIONS)
        return published.load(next(self.children()), path, weights, config)

    def export_checkpoint(self, out: Path, notes: dict[str, Any], config: toolkit.Config) -> None:
        published.write(next(self.children()), out, notes, config)
        require(
            (self.std == 1).all() and not self.mean.any(),
            "the published program needs a model that was trained with model.standardize=false",
        )

    @torch.no_grad()
    def _animate(self, points: Tensor, rng: Generator, path: Path) -> None:
        """Generated points on their way to noise, and other noise on its way to points."""
        from .figures import write_animation

        start, times = (
            self._standardised(points),
            samplers.time_grid(self.settings.horizon, self.settings.sampler.steps),
        )
        backward = [torch.randn(start.shape, generator=rng).to(self.mean.device)]
        self._reverse(backward[0], rng, backward.append)
        shown = torch.linspace(0, len(times) - 1, min(len(times), _FRAMES)).round().long().tolist()
        # With the same draws, each point follows one path.
        forward = [
            self._forward_process(start, times[-1 - n].expand(len(start)), Generator().manual_seed(0))[0]
            for n in shown
        ]
        panels = {
            "forward, from the samples": forward,
            "backward, from noise": [backward[n].cpu() for n in shown],
        }
        mean, std = self.mean.cpu(), self.std.cpu()
        write_animation(
            path,
            {name: (mean + std * torch.stack(x)).numpy() for name, x in panels.items()},
            [times.flip(0)[shown].tolist(), times[shown].tolist()],
        )

    def _forward_process(self, start: Tensor, t: Tensor, rng: Generator) -> tuple[Tensor, Tensor]:
        """The positions at time t, and the velocities, or for `diffusion` the noise."""
        if self.settings.process == "diffusion":
            return diffusion.noised(start, t, self.settings.horizon, rng)
        return FORWARD[self.settings.process](start, t, self.settings.refresh_rate, rng)

    def _standardised(self, points: Tensor) -> Tensor:
        return _standardised(points, self.mean.to(points.device), self.std.to(points.device))

    def _reverse(self, noise: Tensor, rng: Generator, trace: samplers.Trace = samplers.untraced) -> Tensor:
        settings = self.settings
        times = samplers.time_grid(settings.horizon, settings.sampler.steps).to(noise)
        if settings.process == "zigzag":
            return samplers.zigzag(noise, times, settings.refresh_rate, rng, self.ratios, trace)
        if settings.process == "diffusion":
            return diffusion.sample(noise, times, rng, self.denoiser, self.max_deviations, trace)
        sampler = samplers.rhmc if settings.process == "rhmc" else samplers.bps
        redraw = self.vae.sample if settings.vae.enabled else self.flow.sample
        law = samplers.VelocityLaw(self.flow.log_density, redraw)
        return sampler(noise, times, settings.refresh_rate, rng, law, trace)


def _forget_scaling(family: Pdmp, _: Any) -> None:
    family._scaling_on_cpu = None


def _standardised(points: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    require(
        points.shape[1] == len(mean),
        f"data.path: expected points of {len(mean)} coordinates like the model's, found {points.shape[1]}",
    )
    return ((points - mean) / std.where(std > 0, 1)).float()


def split_points(path: Path, points: np.ndarray) -> dict[str, np.ndarray]:
    """val and test have one size, because the MMD's floor depends on it."""
    count, dim = points.shape
    hint = " (transpose the data if each column is a point)" if dim > count else ""
    require(
        count >= max(_MIN_POINTS, dim),
        f"{path}: expected at least {max(_MIN_POINTS, dim)} points, one a row, "
        f"found {count} of {dim} coordinates{hint}",
    )
    size = min(round(count * _HELD_OUT_SHARE), _MAX_HELD_OUT)
    # Unlike default_rng, RandomState promises the same stream in every NumPy release.
    shuffled = points[np.random.RandomState(0).permutation(count)]
    splits = {"train": shuffled[2 * size :], "val": shuffled[:size], "test": shuffled[size : 2 * size]}
    for name, part in splits.items():
        require(np.ptp(part, axis=0).any(), f"{path}: expected points that differ, found all of {name} equal")
    return splits


def _all_points(data: Data) -> Tensor:
    return take(data, torch.arange(len(data)))["point"]
