from pathlib import Path

import pytest

from raytrain.families.diffusion.family import Diffusion
from tests.support.running import load_config

TINY = Path(__file__).with_name("tiny.yaml")


@pytest.fixture
def tiny():
    """The tiny config under overrides, and its splits."""

    def build(*overrides):
        config = load_config(TINY, overrides)
        return config, Diffusion.load_data(config)

    return build


@pytest.fixture
def load(tiny):
    """The splits of a user's path, at full size."""
    return lambda path, *overrides: tiny(f"data.path={path}", "data.max_side_pixels=null", *overrides)[1]


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "mes données"
    path.mkdir()
    return path
