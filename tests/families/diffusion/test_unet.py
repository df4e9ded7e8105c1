import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raytrain.families.diffusion.family import Diffusion
from raytrain.families.diffusion.settings import DiffusionConfig
from raytrain.families.diffusion.unet import UNet, pad_to, time_features
from tests.support.running import load_config


def test_the_published_network_has_its_size_and_takes_odd_shapes():
    config = load_config("diffusion_published")
    unet = Diffusion(config, Diffusion.load_data(config)["train"]).unet
    sizes = [parameter.numel() for parameter in unet.parameters()]
    assert (sum(sizes), len(sizes)) == (4_097_666, 498)
    with torch.no_grad():
        assert torch.equal(unet(torch.ones(1, 2, 21, 30), torch.tensor([5])), torch.zeros(1, 2, 21, 30))


def test_time_features_are_cosines_then_sines():
    angles = [7 * 10000 ** (-j / 16) for j in range(16)]
    expected = [*map(math.cos, angles), *map(math.sin, angles)]
    assert time_features(torch.tensor([7]), 32)[0].tolist() == pytest.approx(expected, abs=1e-5)


def test_padding_puts_the_odd_pixel_last():
    assert pad_to(torch.ones(1, 1, 1, 1), (2, 4))[0, 0].tolist() == [[0, 1, 0, 0], [0, 0, 0, 0]]


@settings(derandomize=True, max_examples=12, deadline=None)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 5), st.integers(0, 5))
def test_any_allowed_size_comes_back_and_reaches_every_parameter(channels, levels, patch, rows, columns):
    config = DiffusionConfig(
        width=4,
        multipliers=[1, 2, 1][:levels],
        blocks_per_level=1,
        norm_groups=1,
        patch_pixels=patch,
        position_map=True,
    )
    unet = UNet((channels, 12, 12), config)
    images = torch.ones(2, channels, config.min_side_pixels + rows, config.min_side_pixels + columns)
    output = unet(images, torch.tensor([1, 900]))
    output.sum().backward()
    assert output.shape == images.shape
    assert all(parameter.grad is not None for parameter in unet.parameters())
