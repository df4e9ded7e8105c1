import shutil

import numpy as np
import pytest
from ray import tune

from raytrain import train
from raytrain.model.inference import evaluate
from raytrain.state.state_file import write_state
from raytrain.storage.folder import Folder
from tests.support.running import TOY, contents, state_in, sweep_here, train_here

pytestmark = pytest.mark.in_process

SPACE = {"optim.lr": tune.loguniform(0.02, 0.1)}
SETTINGS = ["optim.schedule.name=constant", "model.dropout=0.2", "train.eval_every_steps=6"]


def further(sweep, out, *arguments):
    return train.main([str(sweep), *arguments, "--out", str(out), "--no-ray"])


def curve(trial):
    return [(evaluation.step, evaluation.scores) for evaluation in trial.evaluations]


@pytest.fixture
def sweep(tmp_path, project):
    sweep_here(tmp_path / "sweep", SPACE, *SETTINGS, config=project / "toy.yaml", trials=4)
    return tmp_path / "sweep"


def test_the_winner_goes_on_as_if_it_had_been_given_the_longer_run(tmp_path, sweep):
    before, winner = contents(sweep), state_in(sweep).winner()
    assert not winner.is_baseline
    assert further(sweep, tmp_path / "longer", "train.steps=60") == 0
    lr = winner.segments[0].params["optim.lr"]
    train_here(
        tmp_path / "whole",
        *SETTINGS,
        f"optim.lr={lr}",
        "train.steps=60",
        config=tmp_path / "project/toy.yaml",
    )
    (longer,), (whole,) = (state_in(tmp_path / name).trials for name in ("longer", "whole"))
    assert curve(longer) == curve(whole) and longer.step == 60
    assert longer.evaluations[:6] == winner.evaluations
    assert contents(sweep) == before

    assert further(sweep, tmp_path / "longer", "train.steps=72") == 0
    assert curve(state_in(tmp_path / "longer").trials[0])[:10] == curve(whole)
    shutil.rmtree(sweep)
    assert further(tmp_path / "longer", tmp_path / "longest", "train.steps=78") == 0
    assert further(tmp_path / "longest", tmp_path / "longest", "train.steps=84") == 0
    assert state_in(tmp_path / "longest").trials[0].step == 84
    best = state_in(tmp_path / "longest").trials[0].objective
    assert evaluate(tmp_path / "longest/best", [], "val")["objective"] == best


@pytest.mark.parametrize(
    ("scheduler", "space"),
    [("pbt", SPACE), ("fifo", SPACE | {"model.items": tune.choice([40, 45])})],
    ids=["a clone", "other data"],
)
def test_a_winner_that_differs_more_from_the_baseline_goes_on_too(tmp_path, scheduler, space, capsys):
    (config := tmp_path / "slow.yaml").write_text(f"extends: {TOY}\noptim: {{lr: 0.0001}}\n")
    state = sweep_here(tmp_path / "sweep", space, *SETTINGS, config=config, trials=6, scheduler=scheduler)
    winner = state.winner()
    assert further(tmp_path / "sweep", tmp_path / "longer", "train.steps=42") == 0
    longer = state_in(tmp_path / "longer")
    assert ("would go unnoticed" in capsys.readouterr().err) == ("model.items" in space)
    assert longer.trials[0].evaluations[:-1] == winner.evaluations
    assert [longer.config_of(segment)["optim"] for segment in longer.trials[0].segments] == [
        state.config_of(segment)["optim"] for segment in winner.segments
    ]


def test_a_folder_without_results_does_not_cost_the_winner_its_history(tmp_path, sweep):
    assert further(tmp_path / "project/toy.yaml", tmp_path / "longer", "model.raise_at=1") == 1
    assert further(sweep, tmp_path / "longer", "train.steps=42") == 0
    assert state_in(tmp_path / "longer").trials[0].evaluations[:-1] == state_in(sweep).winner().evaluations


def test_a_built_ins_name_is_not_taken_for_a_folder(tmp_path, sweep, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sweep.rename("pdmp")
    assert further("pdmp", "out", "model.items=3") == 2
    assert "model.items" in capsys.readouterr().err
    assert further("./pdmp", "out", "train.steps=42") == 0


def test_what_would_not_be_the_same_run_is_refused(tmp_path, sweep, capsys):
    def refusal(*arguments, out=tmp_path / "longer"):
        assert further(sweep, out, *arguments) == 2
        return capsys.readouterr().err

    assert "has completed its 36 steps: set train.steps to" in refusal()
    assert "choose another --out" in refusal("train.steps=60", out=sweep)
    assert f"train.init_from={sweep}/best" in refusal("train.steps=60", "optim.lr=0.5")
    np.save(tmp_path / "project/x.npy", np.ones((92, 3)))
    assert "the data has changed" in refusal("train.steps=60")
    (sweep / state_in(sweep).winner().checkpoints[-1]).write_bytes(b"damaged")
    assert "is missing or damaged" in refusal("train.steps=60", "--accept-changes")


def test_a_winner_without_a_checkpoint_is_refused(tmp_path, sweep, capsys):
    state = state_in(sweep)
    state.winner().checkpoints = []
    write_state(Folder(sweep), state)
    assert further(sweep, tmp_path / "longer", "train.steps=60") == 2
    assert "has kept no checkpoint" in capsys.readouterr().err
