"""The scripts of examples/scripts, none of which knows of raytrain."""

import json
import os
import re
import shutil
import subprocess

import pytest

from raytrain.trainables.script.environment import search_path
from raytrain.tune import main
from tests.support.running import ROOT, rows, state_in


@pytest.fixture
def tune(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/scripts", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)

    def tune(*words):
        assert main(["--no-ray", "--out", "out", *words]) == 0
        assert {trial.status for trial in state_in("out").trials} == {"completed"}
        return json.loads((tmp_path / "out/best/summary.json").read_text())

    return tune


def test_none_of_the_scripts_names_raytrain():
    scripts = [file for file in (ROOT / "examples/scripts").glob("*.*") if file.name != "svm_space.py"]
    assert len(scripts) >= 5 and not [file for file in scripts if "raytrain" in file.read_text()]


def test_argparse_and_prints(tune, tmp_path):
    flags = (
        "--space",
        "lr=grid_search([0.01,0.0001])",
        "--baseline",
        "lr=0.001",
        "--objective",
        "val_loss:min",
    )
    pattern = r"epoch (?P<step>\d+): val loss (?P<val_loss>\S+)"
    best = tune(
        *flags,
        "--pattern",
        pattern,
        "--scheduler=fifo",
        "--",
        "python printing.py --lr={lr} --out_dir={trial_dir}",
    )
    assert best["params"] == {"lr": 0.01} and best["objective"] < 0.5 < best["baseline_objective"]
    subprocess.run(["sh", "out/best/command.sh"], check=True, env=os.environ | {"PATH": search_path()})
    assert (tmp_path / "rerun-t001/weights.npy").read_bytes() == (
        tmp_path / "out/best/files/weights.npy"
    ).read_bytes()


def test_hydra(tune, tmp_path):
    pytest.importorskip("hydra")
    space = "--space", "optimizer.lr=grid_search([0.1,0.4])", "--space", "title=grid_search(['a, (b) $c'])"
    script = "python", "with_hydra.py", "{overrides}", "hydra.run.dir={trial_dir}"
    best = tune(
        *space, "--objective", "loss:min", "--pattern", r"step (?P<step>\d+): loss=(\S+)", "--", *script
    )
    assert best["objective"] == pytest.approx(0.2**10)
    assert "a, (b) $c, step 5" in (tmp_path / "out/best/files/with_hydra.log").read_text()


def test_a_script_for_wandb_agent(tune, tmp_path):
    best = tune("with_wandb.yaml", "--concurrency=2", "wandb.mode=offline")
    assert (best["params"], best["objective"]) == ({"lr": 0.4}, pytest.approx(0.2**10))
    (saved,) = tmp_path.glob("out/best/files/wandb/offline-run-*/files/position.txt")
    assert float(saved.read_text()) == pytest.approx(0.2**5)
    # The sweep's own tracking.
    assert len(list(tmp_path.glob("out/wandb/offline-run-*"))) == 2


def test_a_wandb_script_cannot_overwrite_the_swept_values_and_may_only_fill_its_summary(tune, tmp_path):
    (tmp_path / "own.py").write_text(
        "import wandb\nwandb.login()\nrun = wandb.init(mode='online')\nwandb.config.lr = 5\n"
        "run.summary['score'] = wandb.config.lr * 2"
    )
    assert (
        tune("--space", "lr=grid_search([1e-05])", "--objective", "score:max", "--", "python", "own.py")[
            "objective"
        ]
        == 2e-05
    )


@pytest.mark.slow
def test_lightning(tune, tmp_path):
    flags = "--space", "lr=grid_search([0.001,0.1])", "--objective", "val_loss:min"
    best = tune(*flags, "--", "python", "with_lightning.py", "{args}", "--out_dir={trial_dir}")
    assert best["params"] == {"lr": 0.1} and list(tmp_path.glob("out/best/files/**/*.ckpt"))
    assert [row["step"] for row in rows("out", "history")] == [3, 7, 11] * 2


@pytest.mark.slow
def test_the_trainer_of_hugging_face(tune, tmp_path):
    flags = "--space", "learning_rate=grid_search([1e-6,1e-2])", "--objective", "eval_loss:min"
    script = "python with_transformers.py {args} --eval_strategy=epoch --output_dir={trial_dir}"
    best = tune(*flags, "--pattern", r"'eval_loss': (\S+)", "--", script)
    assert best["params"] == {"learning_rate": 0.01} and len(rows("out", "history")) == 6
    assert (tmp_path / "out/best/files/model.safetensors").exists()


def test_a_function_with_scikit_learn(tune):
    best = tune("svm_space.py", "--trials=3", "--concurrency=2")
    assert best["objective"] >= best["baseline_objective"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "command"),
    [
        (r"--objective=loss:min --pattern=loss.(\S+)", "printing.py --lr={lr} --out_dir={trial_dir}"),
        (r"--objective=loss:min --pattern=loss=(\S+)", "with_hydra.py optimizer.lr={lr}"),
        ("--objective=val_loss:min", "with_lightning.py {args} --out_dir={trial_dir}"),
        (
            r"--objective=loss:min --pattern='eval_loss':.(\S+)",
            "with_transformers.py --learning_rate={lr} --eval_strategy=epoch --output_dir={trial_dir}",
        ),
        ("with_wandb.yaml", None),
        ("svm_space.py --trials=3 --search=random", None),
    ],
)
def test_each_example_gives_the_same_scores_and_weights_warm_and_cold(tune, tmp_path, capfd, flags, command):
    if "hydra" in str(command):
        pytest.importorskip("hydra")
    script = ["--space=lr=grid_search([0.001,0.01])", "--", "python", *command.split()] if command else []
    outcomes = []
    for is_warm in (True, False):
        tune(*flags.split(), f"scaling.reuse_workers={is_warm}", "--scheduler=fifo", *script)
        notes = re.findall("Trials start cold|Each trial imports", capfd.readouterr().err)
        assert notes == ([] if is_warm else ["Trials start cold"])
        files = [f for f in tmp_path.glob("out/trials/*/files/*") if f.suffix in (".npy", ".safetensors")]
        scores = [(row["trial_id"], row["objective"]) for row in rows("out", "history")]
        outcomes.append((sorted(scores), {file: file.read_bytes() for file in files}))
        shutil.rmtree(tmp_path / "out")
    assert outcomes[0] == outcomes[1] and len({score for _, score in scores}) > 1
