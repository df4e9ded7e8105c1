"""A proxy's values reach real scripts, and the winner's command is an ordinary one."""

import json

import pytest
from ray import tune

from raytrain.errors import InputError
from raytrain.tune import main
from tests.support.running import state_in

SPACE = {"x": tune.uniform(0, 1)}
CONSTANT = """
WIDTH = 100
open("group", "w").write(os.environ["WANDB_RUN_GROUP"])
raytrain.log({"loss": float(sys.argv[1]) + WIDTH})
"""


def sizes(state):
    return {(trial.proxy, int(trial.objective)) for trial in state.trials}


def test_a_constant_is_the_full_size_and_each_size_has_a_wandb_group(sweep, tmp_path):
    state = sweep(CONSTANT, "{x}", SPACE, proxies=[{"WIDTH": 10}], trials=4)
    assert sizes(state) == {(0, 10), (None, 100)}
    assert (tmp_path / "out/best/train.py").read_text() == (tmp_path / "train.py").read_text()
    own = (tmp_path / f"out/trials/{state.at_size(0)[0].id}/files/group").read_text()
    assert own == (tmp_path / "out/best/files/group").read_text() + "-proxy0"


def test_a_key_that_never_arrives_ends_the_sweep(sweep):
    with pytest.raises(InputError, match="depth is set by a proxy, but never reaches the script"):
        sweep(CONSTANT, "{x}", SPACE, proxies=[{"depth": 1}], baseline={"x": 1, "depth": 9})


def test_a_wandb_file_takes_proxies_and_keeps_only_the_best_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import json, sys\nvalues = json.loads(sys.argv[1])\nopen('model', 'w')\n"
        "print(values['x'] + values['model']['width'])"
    )
    (tmp_path / "sweep.yaml").write_text(
        "method: bayes\nrun_cap: 4\ncommand: [python, train.py, '${args_json}']\nmetric: {name: loss}\n"
        "parameters: {x: {min: 0.0, max: 0.9}, model: {parameters: {width: {value: 100}}}}"
    )
    flags = ["--proxy=model.width=10", "--pattern=(.+)", "--keep-files=best", "--no-ray", "--out=out"]
    assert main(["sweep.yaml", *flags]) == 0
    assert sizes(state := state_in(tmp_path / "out")) == {(0, 10), (None, 100)}
    assert json.loads((tmp_path / "out/best/params.json").read_text())["model"] == {"width": 100}
    kept = {path.parts[-3] for path in tmp_path.glob("out/trials/*/files/model")}
    assert state.winner().id in kept and kept <= {trial.id for trial in state.at_size()}
