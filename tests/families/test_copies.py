"""A user can copy a built-in family, and can use every member that the built-ins do."""

import shutil
from dataclasses import dataclass

import pytest
import torch

import raytrain
from raytrain.model.lookup import BUILT_IN
from tests.model.shortcuts import model_folder, preflight
from tests.support.driving import configured, finish, trained
from tests.support.running import ROOT
from tests.support.toy import Toy


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.slow
def test_a_copy_trains_as_the_built_in_does_and_its_model_loads(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    shutil.copytree(ROOT / "raytrain/families" / name, f"my_{name}")
    short, config = "train={steps: 2, eval_every_steps: 2}", ROOT / f"tests/families/{name}/tiny.yaml"
    copied = configured(short, f"family=my_{name}.family:{name.capitalize()}", config=config)
    run = finish(copied)
    assert run.history == finish(configured(short, config=config)).history
    assert (
        type(raytrain.load(model_folder("copy", copied, run.last.weights))).__module__ == f"my_{name}.family"
    )
    # The checks of a user's family are skipped for a built-in one.
    preflight(short, f"family={copied.family}", config=config)


class WithDataKeys(Toy):
    @dataclass
    class DataConfig(raytrain.DataConfig):
        scale: float = 1.0


def test_a_family_adds_data_keys():
    assert configured("data.scale=3", "data.loader_workers=1", family=WithDataKeys).data.scale == 3


class OwnNames(raytrain.Family):
    """Written before these names had a meaning."""

    Config, objective, load_data = Toy.Config, Toy.objective, staticmethod(Toy.load_data)

    @dataclass
    class DataConfig:
        columns: int = 3

    def __init__(self, config, train):
        super().__init__()
        self.net = torch.nn.Linear(self.DataConfig().columns, 1)
        self.register_buffer("default_loss_weights", torch.ones(1))

    def forward(self, batch):
        return {"mse": ((self.net(batch[0]) - batch[1]) * self.default_loss_weights).square().mean()}


def test_a_family_may_use_those_names_for_something_else():
    first, *_, last = finish(configured(family=OwnNames)).evaluations
    assert last.objective < first.objective


@pytest.mark.parametrize("weight", [-1, "1e-3"])
def test_a_default_loss_weight_is_checked_as_the_configs_are(monkeypatch, weight):
    monkeypatch.setattr(Toy, "default_loss_weights", {"size": weight})
    with pytest.raises(ValueError, match=f"default_loss_weights.*{weight}"):
        trained(configured(family=Toy))
