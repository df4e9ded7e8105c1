"""Equal trials score the same, whatever has run before them or runs beside them."""

import importlib
import json
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from ray import tune

import raytrain
from raytrain.errors import InputError
from raytrain.reporting.progress import Progress
from tests.support.running import TOY, rows, sweep_here, train_here

COPIES = {"model.copy_number": tune.grid_search([0, 1, 2])}


@pytest.fixture
def project(tmp_path):
    for name in ("toy.py", "leaky.py"):
        shutil.copy(TOY.with_name(name), tmp_path)
    (tmp_path / "config.yaml").write_text(TOY.read_text().replace("toy.py:Toy", "leaky.py:Leaky"))
    return tmp_path


def copies(project, leak, **flags):
    config = project / "config.yaml"
    return sweep_here(project / "out", COPIES, f"model.leak={leak}", config=config, scheduler="fifo", **flags)


@pytest.mark.parametrize(
    "leak",
    [
        "cached module",
        "frozen module",
        "global module",
        "config",
        "tensor",
        "array",
        "setting",
        "environment",
        "torch's function",
        "own function",
        "counter in a global",
        "view",
        "attribute of a package",
        "open file",
        "thread",
        "shared memory",
    ],
)
def test_equal_trials_give_equal_curves(project, leak, capsys):
    state = copies(project, leak, concurrency=1 + (leak == "open file"))
    assert ("Trials start cold" in capsys.readouterr().err) == (leak in ("thread", "shared memory"))
    first, *others = ([e.objective for e in trial.evaluations] for trial in state.trials)
    assert len(first) == 9
    assert others == [first, first]
    # What `load_data` has set holds in every trial, and in the test.
    assert (
        {row["unit"] for row in rows(project / "out", "history")}
        == {state.test_result.test["unit"]}
        == {1000}
    )


def test_a_frozen_cached_backbone_follows_each_trials_seed(project):
    leak, config = "model.leak=frozen module", project / "config.yaml"
    state = sweep_here(
        project / "out", {"seed": tune.randint(0, 2)}, leak, config=config, scheduler="fifo", search="grid"
    )
    shutil.copytree(project, project / "copy", ignore=shutil.ignore_patterns("out"))
    alone = train_here(project / "alone", leak, "seed=1", config=project / "copy/config.yaml")
    assert state.trials[1].objective == alone["objective"]


def test_two_loaded_models_do_not_share_a_cached_backbone(project):
    for name, rate in (("slow", 0.001), ("fast", 0.1)):
        train_here(
            project / name, "model.leak=cached module", f"optim.lr={rate}", config=project / "config.yaml"
        )
    slow, fast = (raytrain.load(project / name / "best") for name in ("slow", "fast"))
    assert not slow.body[0].weight.equal(fast.body[0].weight)


def test_a_module_that_the_caller_has_imported_keeps_its_identity_but_not_its_cache(project, monkeypatch):
    monkeypatch.syspath_prepend(project)
    monkeypatch.delitem(sys.modules, "toy", raising=False)
    (project / "leaky.py").rename(project / "callers_own.py")
    module = importlib.import_module("callers_own")
    settings = ["family=callers_own:Leaky", "model.leak=cached module"]
    state = sweep_here(project / "out", COPIES, *settings, config=project / "config.yaml", scheduler="fifo")
    assert [trial.objective for trial in state.trials] == [state.winner().objective] * 3
    assert sys.modules["callers_own"] is module


def test_a_model_with_a_frozen_cached_backbone_loads_without_its_data(project):
    family = project / "leaky.py"
    family.write_text(family.read_text().replace("config.model.leak, train", "config.model.leak, None"))
    train_here(project / "out", "model.leak=frozen module", config=project / "config.yaml")
    assert json.loads((project / "out/best/summary.json").read_text())["internal"]["stand_in"]


def test_the_export_has_the_config_that_was_asked_for(project):
    copies(project, "config")
    assert raytrain.load(project / "out/best").depth == 2


def test_data_and_code_that_are_edited_meanwhile_reach_no_trial(project, monkeypatch):
    np.save(file := project / "points.npy", points := np.random.default_rng(0).normal(size=(92, 3)))
    (late := project / "late.py").write_text("FACTOR = 1")
    source = project / "leaky.py"
    source.write_text(
        source.read_text().replace(
            "        factor *= getattr",
            "        from late import FACTOR\n\n        factor *= FACTOR * getattr",
        )
    )
    monkeypatch.setattr(
        Progress, "evaluated", lambda *_: (np.save(file, 2 * points), late.write_text("FACTOR = 50"))
    )
    state = sweep_here(
        project / "out", COPIES, f"data.path={file}", config=project / "config.yaml", scheduler="fifo"
    )
    assert [trial.objective for trial in state.trials] == [pytest.approx(state.test_result.val["mse"])] * 3


def test_a_cold_trial_refuses_data_that_was_rewritten_meanwhile(project, monkeypatch, capsys):
    np.save(file := project / "points.npy", points := np.random.default_rng(0).normal(size=(92, 3)))
    monkeypatch.setattr(Progress, "evaluated", lambda *given: np.save(file, 2 * points))
    settings = f"data.path={file}", "model.leak=thread"
    assert train_here(project / "out", *settings, config=project / "config.yaml")["test"] is None
    assert "the winner could not be tested.\nload_data returned different data" in capsys.readouterr().err


@pytest.mark.parametrize(("leak", "is_doubted"), [("none", False), ("attribute", True)])
def test_a_winner_whose_export_scores_otherwise_is_not_believed(project, capsys, leak, is_doubted):
    state = copies(project, leak)
    assert state.test_result.val["mse"] == pytest.approx(
        state.winner().objective * (100 if is_doubted else 1)
    )
    assert ("Do not trust this score" in capsys.readouterr().out) == is_doubted


def test_each_model_folder_is_loaded_with_its_own_code(project):
    """The edit is in the module beside the family's file, and leaves the weights' shapes alone."""
    config, helper, x = project / "config.yaml", project / "toy.py", torch.ones(1, 3)
    train_here(project / "first", config=config)
    helper.write_text(helper.read_text().replace("nn.Tanh()", "nn.ReLU()"))
    train_here(project / "second", config=config)
    for name, activation in [("first", "Tanh"), ("second", "ReLU"), ("first", "Tanh")]:
        model = raytrain.load(project / name / "best")
        assert type(model.body[2]).__name__ == activation
        assert model.head(model.body(x)).isfinite()
    train_here(project / "third", config=config)
    assert type(raytrain.load(project / "third/best").body[2]).__name__ == "ReLU"


def test_a_family_from_a_notebook_is_refused_with_the_way_out(tmp_path, monkeypatch):
    notebook = types.ModuleType("notebook_cells")
    notebook.Mine = type("Mine", (raytrain.Family,), {"__module__": notebook.__name__})
    monkeypatch.setitem(sys.modules, notebook.__name__, notebook)
    with pytest.raises(InputError, match=r"defined in a notebook.*move it into a file"):
        train_here(tmp_path, "family=notebook_cells:Mine")
