import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.linalg import expm
from scipy.stats import kstest

from raytrain.families.pdmp import processes, samplers
from raytrain.families.pdmp.losses import density_terms, normal_log_density, zigzag_terms
from raytrain.families.pdmp.mmd import mean_squared_distance, mmd
from raytrain.families.pdmp.networks import ConditionalFlow, VelocityVae
from raytrain.families.pdmp.settings import FlowConfig, VaeConfig

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
POINTS = 20_000
SMALL_FLOW = FlowConfig(transforms=2, layers=1, width=16)


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return torch.Generator().manual_seed(1)


def golden_inputs(name):
    return [torch.tensor(value) for value in GOLDEN[name]["inputs"].values()]


def assert_golden(name, **results):
    entry = GOLDEN[name]
    for key, expected in entry["expected"].items():
        np.testing.assert_allclose(results[key], expected, rtol=entry["rtol"], atol=entry["atol"])


def assert_standard_normal(x):
    for coordinate in x.T:
        assert kstest(coordinate.numpy(), "norm").statistic < 0.015


@pytest.mark.parametrize("name", ["mmd_near", "mmd_far"])
def test_golden_mmd(name):
    x, y = golden_inputs(name)
    assert_golden(name, mmd=mmd(x, y, mean_squared_distance(torch.cat([x, y]))))


def test_golden_time_grid():
    assert_golden("pdmp_time_grid", times=samplers.time_grid(10, 5))


def test_golden_event_time():
    a, b, u = golden_inputs("pdmp_event_time")
    assert_golden("pdmp_event_time", time=processes.event_time(a, b, -(1 - u).log()))


def test_golden_zigzag_losses():
    assert_golden("zigzag_losses", **zigzag_terms(*golden_inputs("zigzag_losses")))


def test_mmd_in_chunks_of_unequal_sets_equals_the_definition(rng):
    x, y = torch.randn(700, 3, generator=rng), torch.randn(450, 3, generator=rng) + 0.3

    def mean_kernel(a, b):
        distances = torch.cdist(a.double(), b.double()).square()
        return sum((-distances / (1.7 * 2.0**j)).exp() for j in range(-2, 3)).mean()

    expected = mean_kernel(x, x) + mean_kernel(y, y) - 2 * mean_kernel(x, y)
    assert mmd(x, y, 1.7) == pytest.approx(float(expected), rel=1e-4)


def test_zigzag_terms_are_least_at_the_true_ratios():
    v = torch.tensor([[1.0], [1.0], [1.0], [-1.0]])
    ratios = torch.tensor([[3.0], [1 / 3]], requires_grad=True)
    for term in zigzag_terms(ratios.expand(4, 2, 1), v).values():
        assert torch.autograd.grad(term, ratios, retain_graph=True)[0].abs().max() < 1e-6


def test_density_terms_are_least_at_the_true_density(rng):
    fresh = torch.randn(200_000, 1, generator=rng)
    v = torch.randn(200_000, 1, generator=rng) + 0.5
    below, true, above = (
        density_terms(v, normal_log_density(v - mean), fresh, normal_log_density(fresh - mean))
        for mean in (0.35, 0.5, 0.65)
    )
    assert all(true[name] < min(below[name], above[name]) for name in true)
    assert true["ml"] == pytest.approx(0.5 * math.log(2 * math.pi * math.e), abs=0.01)
    assert true["square"] == pytest.approx(-math.exp(0.25), abs=0.02)
    assert true["kl"] == pytest.approx(1 - 0.125, abs=0.01)


def test_unused_density_terms_stay_finite_where_the_density_vanishes():
    v, log_q = torch.zeros(2, 1), torch.tensor([-500.0, 0.0])
    assert all(term.isfinite() for term in density_terms(v, log_q, v, log_q).values())


@pytest.mark.parametrize("process", processes.FORWARD)
def test_forward_process_keeps_the_standard_normal(process, rng):
    start = torch.randn(POINTS, 2, generator=rng)
    x, _ = processes.FORWARD[process](start, torch.full((POINTS,), 2.0), 1.0, rng)
    assert_standard_normal(x)


@pytest.mark.parametrize("process", processes.FORWARD)
def test_forward_process_forgets_its_start(process, rng):
    x, _ = processes.FORWARD[process](torch.ones(POINTS, 2), torch.full((POINTS,), 20.0), 1.0, rng)
    assert_standard_normal(x)


def test_rhmc_mean_is_a_damped_oscillator(rng):
    x, v = processes.rhmc(torch.full((POINTS, 1), 3.0), torch.full((POINTS,), 2.0), 0.7, rng)
    expected = expm(2.0 * np.array([[0, 1], [-1, -0.7]])) @ [3, 0]
    np.testing.assert_allclose([x.mean(), v.mean()], expected, atol=0.04)


def test_zigzag_goes_straight_as_often_as_its_rate_says(rng):
    x, _ = processes.zigzag(torch.zeros(POINTS, 1), torch.ones(POINTS), 0.5, rng)
    # The rate after time s is s + 0.5, which integrates to 1.
    assert (x.abs() == 1).float().mean() == pytest.approx(math.exp(-1), abs=0.01)


def test_reflection_flips_the_part_along_x_and_spares_the_origin():
    x, v = torch.tensor([[2.0, 0.0], [0.0, 0.0]]), torch.tensor([[1.0, 3.0], [1.0, 3.0]])
    assert processes.reflect(x, v).tolist() == [[-1, 3], [1, 3]]


@pytest.mark.parametrize("process", processes.FORWARD)
def test_sampler_with_the_stationary_model_keeps_the_standard_normal(process, rng):
    law = samplers.VelocityLaw(
        lambda v, x, t: normal_log_density(v), lambda x, t, rng: torch.randn(x.shape, generator=rng)
    )
    model = (lambda x, t: torch.ones(len(x), 2, 2)) if process == "zigzag" else law
    start = torch.randn(POINTS, 2, generator=rng)
    x = getattr(samplers, process)(start, samplers.time_grid(3, 20), 1.0, rng, model)
    assert_standard_normal(x)
    assert (x * start).mean() < 0.5


def test_flow_density_integrates_to_one_and_matches_its_samples(rng):
    flow = ConditionalFlow("NSF", 1, 1, SMALL_FLOW).requires_grad_(False)
    grid, x, t = torch.linspace(-7, 7, POINTS), torch.ones(POINTS, 1), torch.ones(1)
    cumulative = flow.log_density(grid[:, None], x, t).exp().cumsum(0) * 14 / (POINTS - 1)
    assert cumulative[-1] == pytest.approx(1, abs=1e-3)
    samples = flow.sample(x, t, rng)[:, 0].numpy()
    assert kstest(samples, lambda v: np.interp(v, grid.numpy(), cumulative.numpy())).statistic < 0.015


def test_vae_learns_a_velocity_that_depends_on_position(rng):
    vae = VelocityVae(1, VaeConfig(latents=1, width=16), SMALL_FLOW)
    optimizer, t = torch.optim.Adam(vae.parameters(), 1e-2), torch.ones(1)
    for _ in range(150):
        x, scatter, noise = torch.randn(3, 128, 1, generator=rng)
        loss = vae.negative_elbo(x + 0.3 * scatter, x, t, noise).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss.item() == pytest.approx(0.5 * math.log(2 * math.pi * math.e * 0.3**2), abs=0.2)
    samples = vae.sample(torch.ones(2000, 1), t, rng).detach()
    assert [float(samples.mean()), float(samples.std())] == pytest.approx([1, 0.3], abs=0.15)
