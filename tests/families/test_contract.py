"""What every family must do, the built-in ones and the one that `raytrain init` writes."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch

import raytrain
import raytrain.init
from raytrain.errors import InputError
from raytrain.model import inference
from raytrain.model.family import loss_weights
from raytrain.model.lookup import BUILT_IN, find_family
from tests.support.driving import assert_identical, configured, finish, on_ranks, trained
from tests.support.running import rows, state_in, train_here

SHORT = "train={steps: 6, eval_every_steps: 3, checkpoint_every_steps: 2}"


@dataclass
class Subject:
    name: str
    file: Path
    out: Path

    def config(self, *overrides):
        return configured(*overrides, config=self.file)


@pytest.fixture(scope="module", params=[*BUILT_IN, "scaffold"])
def subject(request, tmp_path_factory):
    """A family's small config, and the folder of one run of it."""
    folder, name = tmp_path_factory.mktemp(request.param), request.param
    file = Path(__file__).with_name(name) / "tiny.yaml"
    if name == "scaffold":
        assert raytrain.init.main([str(folder)]) == 0
        file = folder / "config.yaml"
    train_here(folder / "out", "train={steps: 40, eval_every_steps: 10}", config=file)
    return Subject(name, file, folder / "out")


def test_the_loss_falls(subject):
    config = subject.config()
    weights = loss_weights(find_family(config.family), config)
    losses = [
        sum(
            weights.get(name.removeprefix("train_"), 1) * value
            for name, value in row.items()
            if name.startswith("train_")
        )
        for row in rows(subject.out, "history")
        if row["weights"] == "raw"
    ]
    # A difference, since a loss may be negative.
    assert losses[0] - losses[-1] > 0.1 * abs(losses[0])


def test_a_resume_is_exact(subject):
    config = subject.config(SHORT)
    undisturbed, resumed = finish(config), finish(config, finish(config, until=2).last.checkpoint)
    assert (resumed.history, resumed.last.checkpoint) == (undisturbed.history, undisturbed.last.checkpoint)


def test_two_ranks_stay_equal(subject):
    config = subject.config("train={steps: 4, eval_every_steps: 4}")
    first, second = on_ranks(2, finish, config)
    assert_identical(second.state, first.state)
    assert second.history == first.history and first.evaluations[-1].training["updates"] == 4


def test_an_injected_nan_is_rolled_back(subject):
    trainer = trained(subject.config(), steps=2)
    trainer.state.mark_good()
    good = trainer.state.save().tensors
    trainer.step()
    with torch.no_grad():
        for block in trainer.state.params.flats.values():
            block.master.fill_(torch.nan)
    trainer.step()
    assert trainer.state.counters.reset_steps == [4]
    assert_identical(trainer.state.save().tensors, good)
    trainer.step()
    assert trainer.state.counters.updates == 3
    assert all(
        math.isfinite(metrics[trainer.state.family.objective[0]])
        for metrics in trainer.score_weight_sets().values()
    )


def test_the_exported_weights_reproduce_the_best_score(subject):
    summary = json.loads((subject.out / "best/summary.json").read_text())
    best = {"min": min, "max": max}[summary["mode"]](row["objective"] for row in rows(subject.out, "history"))
    assert inference.evaluate(subject.out / "best", [], "val") == summary["val"] | {"objective": best}
    assert summary["objective"] == best
    assert inference.evaluate(subject.out / "best", [], "test").items() >= summary["test"].items()


def test_the_model_loads_without_its_data(subject, monkeypatch):
    family = find_family(subject.config().family)
    monkeypatch.setattr(family, "load_data", lambda config: pytest.fail("the data was read"))
    model = raytrain.load(subject.out / "best")
    assert type(model) is family and not model.training
    assert_identical(
        model.state_dict(), safetensors.torch.load_file(subject.out / "best/weights.safetensors")
    )


def test_predict_writes_files_or_says_that_there_is_none(subject, tmp_path):
    if subject.name == "scaffold":
        with pytest.raises(InputError, match="defines no predict"):
            inference.predict(subject.out / "best", [], tmp_path)
    else:
        inference.predict(subject.out / "best", [], tmp_path)
        sizes = [file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()]
        assert sizes and min(sizes) > 0


def test_the_winners_figures_are_drawn(subject):
    figures = state_in(subject.out).test_result.figures
    assert bool(figures) == (subject.name != "scaffold")
    assert all((subject.out / name).read_bytes().startswith(b"\x89PNG") for name in figures.values())
