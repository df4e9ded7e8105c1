import runpy
import shutil
import sys

import numpy as np
import pytest
from ray import tune

from raytrain.reporting.advice.next_space import next_space
from raytrain.reporting.advice.rules import Advice
from raytrain.reporting.report_files import write_report
from raytrain.storage.folder import Folder
from raytrain.tune import main
from tests.reporting.recorded import RATES, bowl, recorded
from tests.support.curves import job_for, play
from tests.support.running import TOY, job_of, state_in, sweep_here

pytestmark = pytest.mark.in_process
LONGER = [Advice("still improving", "train.steps", "Still\nimproving.", "Train longer.", "40")]


def following(state, advice, folder):
    folder.mkdir(exist_ok=True)
    (folder / "next_space.py").write_text(next_space(state, advice))
    return job_of(runpy.run_path(str(folder / "next_space.py"))["sweep"])


def at_edge(rate=1.0):
    return recorded(RATES, lambda values: bowl(values["optim.lr"], rate))


@pytest.mark.slow
def test_a_real_sweeps_next_space_runs_and_no_longer_diverges(tmp_path, capsys):
    space = {"optim.lr": tune.loguniform(1e-3, 1e5)}
    settings = ["optim.name=sgd", "train.eval_every_steps=36"]
    first = sweep_here(tmp_path / "first", space, *settings, trials=12, scheduler="fifo")
    assert "Advice: Divergence starts at" in capsys.readouterr().out
    assert not main([f"{tmp_path}/first/next_space.py", "--no-ray", f"--out={tmp_path}/second"])
    second = state_in(tmp_path / "second")
    assert second.spec.config == first.spec.config
    assert [trial.status for trial in second.trials] == ["completed"] * 12


def test_all_that_the_advice_does_not_touch_is_kept_from_any_directory(tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    for name in ("toy.py", "toy.yaml"):
        shutil.copy(TOY.with_name(name), project)
    for name in ("a", "b", "c"):
        np.save(project / f"{name}.npy", np.random.default_rng(0).normal(size=(92, 3)))
    (project / "space.py").write_text("""
from ray import tune
from raytrain import Sweep
space = {
    "optim": {"lr": tune.loguniform(1e-3, 0.1), "name": tune.choice(["adam", "sgd"]), "eps": "${optim.lr}"},
    "optim.momentum": tune.uniform(0.1, 0.9),
    "optim.betas": tune.choice([(0.9, 0.99), (0.5, 0.9)]),
    "data.path": tune.choice(["a.npy", "b.npy", "c.npy"]),
    "ema.decay": tune.uniform(0.5, 0.99),
    "model.width": 4,
}
sweep = Sweep("toy.yaml", space, trials=2, scheduler="median", search="tpe", objective=("size", "max"),
              only_if={"optim.momentum": {"optim.name": "sgd"}}, track_decays=False)
""")
    monkeypatch.chdir(tmp_path)
    assert not main([f"{project}/space.py", "data.cache=cache", "seed=3", "--no-ray", "--out=out"])
    monkeypatch.chdir("/")
    state = state_in(tmp_path / "out")
    old, new = state.spec, following(state, LONGER, tmp_path / "elsewhere").spec
    assert new.space.pop("data.path").options == [str(project / f"{name}.npy") for name in "abc"]
    del old.space["data.path"]
    assert (new.space, new.decays, new.objective) == (old.space, None, old.objective)
    assert (new.trials, new.scheduler, new.search) == (2, "median", "tpe")
    assert new.overrides["optim.eps"] == "${optim.lr}"
    assert new.config == old.config | {"train": old.config["train"] | {"steps": 40}}


def test_a_family_in_a_module_beside_the_space_is_still_found(tmp_path, monkeypatch):
    shutil.copy(TOY.with_name("toy.py"), tmp_path / "module_beside_the_space.py")
    state = at_edge()
    state.spec.space_file = str(tmp_path / "space.py")
    state.spec.config["family"] = state.spec.overrides["family"] = "module_beside_the_space:Toy"
    monkeypatch.setattr("sys.path", sys.path.copy())
    assert following(state, LONGER, tmp_path / "out").spec.config["family"] == "module_beside_the_space:Toy"


def test_functions_and_objects_are_named_and_the_file_still_runs(tmp_path):
    space = RATES | {"optim.eps": tune.sample_from(lambda config: config["optim.lr"] / 100)}
    state = sweep_here(
        tmp_path / "out", space, trials=3, scheduler=tune.schedulers.MedianStoppingRule("step")
    )
    job = following(state, LONGER, tmp_path)
    assert job.spec.config["optim"]["eps"] == state.winner().segments[0].params["optim.eps"]
    text = (tmp_path / "next_space.py").read_text()
    assert "# This was a function" in text and "# The scheduler was MedianStoppingRule" in text


def test_a_grid_grows_with_its_options(tmp_path):
    state = play(job_for({"optim.lr": tune.grid_search([0.01, 0.02])}))
    wider = Advice("edge", "optim.lr", "", "", "tune.choice([0.01, 0.02, 0.04])")
    spec = following(state, [wider], tmp_path).spec
    assert (spec.search, spec.trials) == ("grid", 3)


def test_our_file_follows_the_advice_and_goes_with_it(tmp_path):
    file = tmp_path / "next_space.py"
    for rate, expected in ((1.0, "(0.001, 1.0)"), (1e-5, "(1e-05, 0.01)")):
        assert str(file) in write_report(at_edge(rate), Folder(tmp_path))[-1]
        assert expected in file.read_text()
    assert write_report(at_edge(3e-3), Folder(tmp_path)) == []
    assert not file.exists()


@pytest.mark.parametrize("is_edited", [True, False], ids=["edited", "in use"])
def test_a_file_that_the_user_relies_on_is_left_alone(tmp_path, is_edited):
    file = tmp_path / "next_space.py"
    write_report(at_edge(), Folder(tmp_path))
    if is_edited:
        file.write_text(file.read_text().replace("trials=16", "trials=64"))
    before = file.read_text()
    for rate in (3e-3, 1e-5):
        state = at_edge(rate)
        state.spec.space_file = None if is_edited else str(file)
        lines = write_report(state, Folder(tmp_path))
        assert file.read_text() == before
    assert "left alone" in lines[-1]
    assert "tune.loguniform(1e-05, 0.01)" in (tmp_path / "report.html").read_text()
