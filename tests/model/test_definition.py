import re
import sys

import pytest
import torch

from raytrain import Family
from raytrain.errors import InputError
from raytrain.model.lookup import anchored, find_family
from raytrain.model.scoring import render_figures, score

HEAD = "import dataclasses, torch, raytrain\nclass Mine(raytrain.Family):\n    "
CONFIG = "@dataclasses.dataclass\n    class Config:\n        "


def found(folder, body):
    (folder / "mine.py").write_text(HEAD + body)
    return find_family(anchored("mine.py:Mine", folder))


@pytest.fixture(autouse=True)
def own_search_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def load_data(self, config): ...", "Mine.load_data must be a @staticmethod that takes (config)"),
        ("def __init__(self, config): ...", "must take (self, config, train), but takes (self, config)"),
        ("def __init__(self, width=4, depth=2): ...", "but takes (self, width, depth)"),
        ("def forward(self, x, y): ...", "Mine.forward must take (self, batch)"),
        ("def evaluate(self, data): ...", "Mine.evaluate must take (self, data, rng)"),
        (CONFIG + "width = 4", "Mine.Config.width needs a type"),
        ("x = (", "mine.py, line 3: '(' was never closed"),
        ("from .flats import block", "name the family as package.module:CLASS"),
    ],
)
def test_a_mistake_in_the_class_is_one_line(tmp_path, body, message):
    with pytest.raises(InputError, match=re.escape(message)):
        found(tmp_path, body)


@pytest.mark.parametrize(
    "body",
    [
        "@classmethod\n    def load_data(cls, config): ...",
        "def __init__(self, cfg, train=None, width=4): ...",
        "@torch.no_grad()\n    def evaluate(self, data, rng): ...",
        "@staticmethod\n    def draw(batch, rng): ...",
        CONFIG + "width: int = 4\n        @property\n        def half(self): ...",
    ],
)
def test_other_ways_to_write_it_pass(tmp_path, body):
    assert found(tmp_path, body).__name__ == "Mine"


def test_a_package_beside_the_config_is_found_from_elsewhere(tmp_path):
    (tmp_path / "beside_config").mkdir()
    (tmp_path / "beside_config/nets.py").write_text(HEAD + "pass")
    assert find_family(anchored("beside_config.nets:Mine", tmp_path)).__module__ == "beside_config.nets"


def test_a_family_may_keep_a_device_of_its_own():
    family = Family()
    family.net, family.forward = torch.nn.Linear(1, 1), lambda batch: {"mean": batch.mean()}
    family.device = family._device = torch.device("cpu")
    assert score(family, torch.full((3, 1), 2.0)) == {"mean": 2}


@pytest.mark.parametrize("figures", [None, {"mask": "axes"}])
def test_what_is_no_figure_is_named(figures):
    family = Family()
    family.net, family.figures = torch.nn.Linear(1, 1), lambda data, rng: figures
    with pytest.raises(InputError, match="figures must return a dict of Matplotlib figures"):
        render_figures(family, [])
