import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from ray import tune

import raytrain
from raytrain.errors import InputError
from raytrain.model.folder import open_model
from raytrain.model.inference import evaluate
from raytrain.model.user_code import user_code
from tests.model.shortcuts import model_folder
from tests.support.driving import configured
from tests.support.running import TOY, sweep_here, train_here

SCALED = """
from pathlib import Path
import torch
from parts.toy import Toy

class Scaled(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.spread = float(torch.stack([train[i][0] for i in range(len(train))]).std())

    def forward(self, batch):
        return super().forward((batch[0] / self.spread, batch[1]))
"""


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "parts").mkdir(parents=True)
    shutil.copy(TOY.with_suffix(".py"), folder / "parts")
    shutil.copy(TOY.with_suffix(".py"), folder)
    (folder / "scaled.py").write_text(SCALED)
    (folder / "toy.yaml").write_text(
        TOY.read_text().replace("steps: 36", "steps: 4") + "data: {path: x.npy}\n"
    )
    np.save(folder / "x.npy", np.random.default_rng(0).normal(0, 3, size=(92, 3)))
    yield folder
    for name in ("parts", "parts.toy"):
        sys.modules.pop(name, None)


def test_a_model_loads_elsewhere_without_its_code_its_data_or_ray(project, tmp_path):
    train_here(project / "out", config=project / "toy.yaml")
    expected = raytrain.load(project / "out/best").head.weight.sum().item()
    shutil.move(project / "out/best", tmp_path / "shipped")
    shutil.rmtree(project)
    script = """
import sys, raytrain
model = raytrain.load("shipped")
assert "ray" not in sys.modules and not model.training
print(model.head.weight.sum().item())
"""
    printed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert float(printed.stdout or "nan") == expected, printed.stderr


@pytest.mark.in_process
def test_a_family_that_keeps_a_statistic_outside_its_buffers_is_built_from_its_real_data(project):
    summary = train_here(project / "out", f"family={project}/scaled.py:Scaled", config=project / "toy.yaml")
    assert json.loads((project / "out/best/summary.json").read_text())["internal"]["stand_in"] is None
    assert raytrain.load(project / "out/best").spread == pytest.approx(3, rel=0.2)
    assert evaluate(project / "out/best", [], "val")["objective"] == summary["objective"]


def test_a_familys_own_code_is_what_it_imports_from_beside_it(project):
    assert set(user_code(f"{project}/scaled.py:Scaled").files) == {"scaled.py", "parts/toy.py"}
    assert not user_code("diffusion").files


def test_code_that_was_edited_after_training_does_not_change_the_model(project):
    model_folder(project / "out/best", configured(config=project / "toy.yaml"))
    summary = evaluate(project / "out/best", [], "val")
    (project / "toy.py").write_text("raise SystemExit('the edited code ran')")
    model = raytrain.load(project / "out/best")
    assert sys.modules[type(model).__module__].__file__.endswith("best/code/toy.py")
    assert evaluate(project / "out/best", [], "val")["objective"] == summary["objective"]


@pytest.mark.in_process
def test_other_data_can_be_scored_and_changed_data_is_pointed_out(project, capsys):
    summary = train_here(project / "out", config=project / "toy.yaml")
    np.save(project / "x.npy", np.ones((92, 3)))
    assert (
        evaluate(project / "out/best", [f"data.path={project}/x.npy"], "val")["objective"]
        != summary["objective"]
    )
    assert "data has changed" not in capsys.readouterr().err
    evaluate(project / "out/best", [], "val")
    assert "data has changed" in capsys.readouterr().err


def test_loading_leaves_the_callers_random_state_alone(tmp_path):
    model_folder(tmp_path / "best", configured())
    torch.manual_seed(5)
    expected = torch.rand(1)
    torch.manual_seed(5)
    raytrain.load(tmp_path / "best")
    assert torch.rand(1) == expected


def test_text_that_looks_like_a_number_or_an_interpolation_survives_export(tmp_path):
    for number, text in enumerate(["1e-4", "${seed}", "on"]):
        escaped = text.replace("$", r"\$")
        model_folder(tmp_path / f"{number}/best", configured(f"model.only_while='{escaped}'"))
        assert raytrain.load(tmp_path / f"{number}/best").settings.only_while == text


def test_damaged_weights_and_a_newer_format_are_refused(tmp_path):
    model_folder(tmp_path / "best", configured())
    weights, summary = tmp_path / "best/weights.safetensors", tmp_path / "best/summary.json"
    weights.write_bytes(weights.read_bytes()[:-1] + b"?")
    with pytest.raises(InputError, match=r"weights\.safetensors is damaged"):
        raytrain.load(tmp_path / "best")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="needs a newer raytrain"):
        raytrain.load(tmp_path / "best")


@pytest.mark.in_process
def test_a_winner_that_needs_its_data_gets_it_although_the_baseline_does_not(project):
    code = SCALED.replace(".std())", ".std()) if config.model.width > 8 else 1.0")
    (project / "scaled.py").write_text(code)
    space, family = {"model.width": tune.choice([32])}, f"family={project}/scaled.py:Scaled"
    state = sweep_here(
        project / "out",
        space,
        family,
        config=project / "toy.yaml",
        scheduler="fifo",
        objective=("size", "min"),
    )
    assert state.spec.input_spec
    assert not state.winner().is_baseline
    assert evaluate(project / "out/best", [], "val")["objective"] == state.winner().objective


@pytest.mark.in_process
def test_a_model_has_the_changes_that_were_in_force_at_its_best_step(tmp_path):
    changes = "[{step: 4, values: {model.dropout: 0.01}}, {step: 36, values: {model.dropout: 0.9}}]"
    train_here(tmp_path, f"train.changes={changes}")
    assert raytrain.load(tmp_path / "best").settings.dropout == 0.01
    assert open_model(tmp_path / "best", {"model.dropout": 0.5}).family.settings.dropout == 0.5
