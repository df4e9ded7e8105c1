import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from raytrain.families.diffusion.process import CLEAN, Process

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())


def process_of(inputs):
    return Process(inputs["num_steps"], inputs["beta_min"], inputs["beta_max"])


def assert_golden(entry, **found):
    for name, expected in entry["expected"].items():
        np.testing.assert_allclose(found[name], expected, rtol=entry["rtol"], atol=entry["atol"])


@pytest.mark.parametrize("name", ["ddpm_marginal_published", "ddpm_marginal_short"])
def test_marginals_match_the_published_code(name):
    inputs = GOLDEN[name]["inputs"]
    mean_coef, std = process_of(inputs).scales()[inputs["t"]].T
    assert_golden(GOLDEN[name], mean_coef=mean_coef, std=std)


def test_ddim_step_matches_the_published_code():
    inputs = GOLDEN["ddim_step"]["inputs"]
    noisy, predicted, fresh = (torch.tensor(inputs[name]) for name in ("x_t", "eps_hat", "noise"))
    clean, previous = (
        process_of(inputs).ddim_step(noisy, predicted, inputs["t"], time, inputs["eta"], fresh)
        for time in (CLEAN, inputs["t_prev"])
    )
    assert_golden(GOLDEN["ddim_step"], x0_hat=clean, x_prev=previous)


@pytest.mark.parametrize("time", [0, 1, 500, 999])
def test_ddim_with_eta_one_is_the_ancestral_step(time):
    process = Process()
    noisy, predicted, fresh = torch.tensor([0.3, -1.1, 0.7], dtype=torch.float64)
    now, then = process.abar[time], process.abar[time - 1]
    alpha = now / then
    mean = (noisy - (1 - alpha) * predicted / math.sqrt(1 - now)) / math.sqrt(alpha)
    std = math.sqrt((1 - then) / (1 - now) * (1 - alpha))
    found = process.ddim_step(noisy, predicted, time, time - 1, 1.0, fresh)
    torch.testing.assert_close(found, mean + std * fresh)


@pytest.mark.parametrize("steps", [2, 50, 400, 999, 1000])
def test_sampling_covers_every_level_of_noise_and_ends_clean(steps):
    times = Process().sampling_times(steps)
    assert (times[0], times[-2:], len(times)) == (999, [0, CLEAN], steps + 1)
    assert (np.diff(times) < 0).all()


@pytest.mark.parametrize(("steps", "eta"), [(400, 0.0), (400, 0.95), (1000, 1.0)])
def test_the_exact_denoiser_of_a_gaussian_samples_that_gaussian(steps, eta):
    process, mean, std = Process(), 1.5, 0.5
    rng = torch.Generator().manual_seed(0)

    def exact_noise(noisy, times):
        abar = process.abar[times[0]]
        return math.sqrt(1 - abar) * (noisy - math.sqrt(abar) * mean) / (abar * std**2 + 1 - abar)

    samples = process.sample(exact_noise, lambda: torch.randn(4, 1000, generator=rng), steps, eta)
    assert (samples.mean(), samples.std()) == pytest.approx((mean, std), abs=0.03)
