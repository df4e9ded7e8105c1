import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain.families.keypoints.metrics import (
    FITS,
    pair_errors,
    reconstruction_loss,
    tracking_metrics,
    velocity_loss,
)
from raytrain.families.keypoints.networks import gaussian_maps, soft_argmax

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())
COMPUTE = {
    "soft_argmax_unit": lambda *inputs: {"points": soft_argmax(*inputs)},
    "soft_argmax_sharp": lambda *inputs: {"points": soft_argmax(*inputs)},
    "gaussian_maps": lambda *inputs: {"maps": gaussian_maps(*inputs)},
    "velocity_loss": lambda points: {"loss": velocity_loss(points)},
    "reconstruction_loss": lambda *inputs: {"loss": reconstruction_loss(*inputs)},
    "tracking_errors": lambda *inputs: {fit: pair_errors(*inputs, fit).amin(1) for fit in FITS},
}


def positions(count, seed, frames=30):
    return torch.rand(frames, count, 2, generator=torch.Generator().manual_seed(seed)) * 2 - 1


@pytest.mark.parametrize("name", GOLDEN)
def test_reference_values(name):
    entry = GOLDEN[name]
    inputs = [torch.tensor(value) if isinstance(value, list) else value for value in entry["inputs"].values()]
    found = COMPUTE[name](*inputs)
    for key, expected in entry["expected"].items():
        np.testing.assert_allclose(found[key], expected, rtol=entry["rtol"], atol=entry["atol"])


def test_a_sharp_peak_gives_its_pixel_as_y_then_x():
    maps = torch.zeros(1, 1, 5, 9)
    maps[0, 0, 4, 2] = 100
    assert soft_argmax(maps)[0, 0].tolist() == pytest.approx([1.0, -0.5])


def test_the_expected_position_of_a_heat_map_is_its_point():
    points = positions(3, seed=0) / 2
    recovered = soft_argmax(gaussian_maps(points, 40, 56, 0.15).log())
    torch.testing.assert_close(recovered, points, atol=1e-4, rtol=0)


def test_the_velocity_loss_measures_acceleration_only():
    time = torch.arange(3.0).view(1, 3, 1, 1)
    steady = positions(4, seed=0)[:, None] + time * positions(4, seed=1)[:, None]
    assert velocity_loss(steady) == pytest.approx(0, abs=1e-10)
    assert velocity_loss(steady + 0.3 * time**2 / 2) == pytest.approx(0.3**2, rel=1e-4)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(seed=st.integers(0, 10**6), frames=st.integers(4, 40), spread=st.sampled_from([1.0, 1e-3]))
def test_fits_agree_with_numpy_least_squares(seed, frames, spread):
    points, sites = positions(1, seed, frames) * spread + 0.5, positions(1, seed + 1, frames)
    p, q = points[:, 0].double().numpy(), sites[:, 0].double().numpy()

    def residual(inputs, outputs):
        return np.linalg.lstsq(np.column_stack([inputs, np.ones(frames)]), outputs)[1].sum() / frames

    per_axis = residual(p[:, 0], q[:, 0]) + residual(p[:, 1], q[:, 1])
    assert pair_errors(points, sites, "affine").item() == pytest.approx(residual(p, q), abs=1e-8)
    assert pair_errors(points, sites, "scale_translate").item() == pytest.approx(per_axis, abs=1e-8)


def test_a_constant_keypoint_scores_the_constant_error():
    sites = positions(2, seed=0)
    metrics = tracking_metrics(torch.full((30, 3, 2), 0.1), sites)
    variances = sites.numpy().var(0).sum(-1)
    for name in ("affine_error", "scale_translate_error", "constant_error"):
        assert metrics[name] == pytest.approx(variances.mean())
    assert metrics["constant_error_site1"] == pytest.approx(variances[1])


def test_a_keypoint_that_moves_along_one_axis_explains_that_axis():
    sites = positions(1, seed=0)
    points = sites * torch.tensor([1.0, 0.0])
    assert pair_errors(points, sites, "scale_translate").item() == pytest.approx(sites[:, 0, 1].numpy().var())


def test_keypoints_that_are_not_finite_score_nan():
    points = positions(2, seed=0)
    points[3, 0, 0] = torch.nan
    assert np.isnan(tracking_metrics(points, positions(2, seed=1))["affine_error"])
