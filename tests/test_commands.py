import bdb
import json
import subprocess
import sys
from importlib import import_module

import pytest
import ray

from raytrain.__main__ import COMMANDS
from raytrain.driver.request import Request
from raytrain.errors import InputError
from raytrain.model.lookup import BUILT_IN
from tests.support.running import TOY, TOY_SPACE, command, state_in
from tests.support.toy import Toy


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs a command in this process and in an empty folder, where it cannot start Ray."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ray, "init", lambda *arguments, **options: pytest.fail("Ray was started"))

    def run(name, *arguments):
        status = import_module(f"raytrain.{name}").main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


def test_help_needs_neither_torch_nor_ray():
    script = """
import sys
from raytrain.__main__ import COMMANDS, main
for command in ["--help", *COMMANDS]:
    sys.argv = ["raytrain", command, "--help"]
    try:
        main()
    except SystemExit as exit:
        assert exit.code == 0
assert not {"torch", "ray"} & sys.modules.keys()
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout
    assert all(f"usage: raytrain {name}" in printed for name in COMMANDS)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tune", TOY_SPACE, "optim.lrr=1"], "unknown key 'optim.lrr': did you mean 'optim.lr'?"),
        (["tune", TOY_SPACE, "train.steps=-1"], "train.steps must be above 0"),
        (["tune", TOY_SPACE, "data.path=./data"], "data.path: no such file or folder: /"),
        (["tune", TOY_SPACE, "loss_weights.sise=1"], "did you mean 'loss_weights.size'"),
        (["tune", TOY_SPACE, "--trials", "many"], "--trials: invalid int value"),
        (["tune", TOY_SPACE, "--trails", "3"], "unrecognized arguments"),
        (["tune", TOY_SPACE, "--time-budget", "2"], "needs a unit"),
        (["tune", TOY_SPACE, "--confirm", "1"], "2 or more seeds"),
        (["tune", TOY_SPACE, "--concurrency", "0"], "1 or more"),
        (["tune", TOY_SPACE, "--search", "bayes"], "unknown search 'bayes'"),
        (["tune", TOY_SPACE, "--config", "other.yaml"], "no such file"),
        (["tune", "difusion"], "did you mean 'diffusion'?"),
        (["tune", "missing.py"], "no such file"),
        (["train", TOY, "--out", TOY], "is a file"),
        (["train", TOY, "--out", "/proc/nowhere"], "cannot write to"),
        (["train", TOY, "--out", "sftp://host/folder"], "cannot open"),
        (["train", TOY, "--no-ray", "scaling.workers=2"], "--no-ray has one worker"),
        (["train", TOY, "family=toys.py:Toy"], "no such file"),
        (["train", TOY, "train.changes=[{step: 4, values: {model.width: 3}}]"], "changes the model's shapes"),
        (["evaluate", "."], "is not a model folder"),
        (["predict", "."], "--out"),
    ],
)
def test_bad_input_gets_one_line_and_status_2_before_anything_is_written(run, tmp_path, arguments, cause):
    status, stdout, stderr = run(*arguments)
    assert (status, stdout) == (2, "")
    (line,) = stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert not list(tmp_path.iterdir())


def test_train_writes_under_runs_and_evaluate_prints_only_json(run, tmp_path):
    status, stdout, stderr = run("train", TOY, "--no-ray")
    (out,) = (tmp_path / "runs").iterdir()
    assert status == 0
    assert "step 36/36" in stderr
    assert f"{out}/best" in stdout
    summary = json.loads((out / "best/summary.json").read_text())
    assert json.loads(run("evaluate", out / "best")[1])["objective"] == summary["objective"]
    assert (
        json.loads(run("evaluate", out / "best", "--split", "test")[1])["objective"] == summary["test"]["mse"]
    )
    assert f"did you mean {out}/best?" in run("evaluate", out)[2]
    assert "defines no predict" in run("predict", out / "best", "--out", "new")[2]
    assert "not an empty folder" in run("predict", out / "best", "--out", out)[2]


def test_a_diverged_run_exits_with_1_and_keeps_its_best_weights(run, tmp_path):
    status, _, stderr = run(
        "train", TOY, "--no-ray", "--out", "out", "model.nan_loss_at=[30]", "nan.policy=stop"
    )
    assert status == 1
    assert stderr.splitlines()[-1].startswith(
        "error: the run diverged: the loss is not finite at step 30. Its best"
    )
    summary = json.loads((tmp_path / "out/best/summary.json").read_text())
    assert (summary["status"], summary["step"]) == ("diverged", 28)


def test_an_error_in_a_users_code_shows_their_traceback_once(run, tmp_path):
    run("init", ".")
    family = tmp_path / "family.py"
    family.write_text(family.read_text().replace("x = torch.randn(1500, 4)", "x = {}['images']"))
    status, _, stderr = run("train", "config.yaml", "--no-ray")
    assert status == 1
    assert stderr.count('File "') == stderr.count("Traceback") == 1
    assert stderr.endswith("KeyError: 'images'\n")


def test_init_writes_under_sixty_lines_and_overwrites_nothing(run, tmp_path):
    assert run("init", "a folder")[0] == 0
    files = list((tmp_path / "a folder").iterdir())
    assert len(files) == 3
    assert sum(len(file.read_text().splitlines()) for file in files) < 60
    assert run("init", "a folder")[0] == 2


# The published networks take minutes to measure on a CPU.
@pytest.mark.parametrize("space", [*BUILT_IN, "diffusion_pbt"])
def test_a_dry_run_of_each_shipped_space_gives_a_quote_and_writes_nothing(run, tmp_path, monkeypatch, space):
    monkeypatch.setattr("raytrain.trainables.family.measure._TIMED_SECONDS", 0)
    status, stdout, stderr = run("tune", space, "--dry-run")
    assert (status, stderr) == (0, "")
    assert all(
        word in stdout for word in ("optim.lr: ", "ema.decay: ", "at steps", "Time:", "Memory:", "Disk:")
    )
    assert not list(tmp_path.iterdir())


def test_a_dry_run_quotes_the_time_that_the_steps_take(run):
    stdout = run(
        "tune",
        TOY_SPACE,
        "--dry-run",
        "--scheduler=fifo",
        "--concurrency=1",
        "model.step_seconds=0.5",
        "train.steps=900",
    )[1]
    assert "about 60." in stdout or "about 61." in stdout
    assert "8.0 full trainings" in stdout


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("2h", 7200), ("1h30m", 5400), ("1.5 min", 90), (45, 45)]
)
def test_time_budgets(text, seconds):
    assert Request(time_budget=text).budget_seconds == seconds


@pytest.mark.parametrize("text", ["", "h", "-1h", "0s", "2 hours ago"])
def test_a_time_budget_that_is_not_one_is_refused(text):
    with pytest.raises(InputError, match="--time-budget"):
        Request(time_budget=text)


def test_a_file_that_would_start_a_sweep_in_every_process_that_imports_it_is_refused(run, tmp_path):
    run("init", ".")
    with (tmp_path / "family.py").open("a") as file:
        file.write("import raytrain\nraytrain.Sweep('config.yaml', {}).run()\n")
    status, _, stderr = run("tune", "space.py")
    assert status == 2
    assert "family.py calls run() on import" in stderr


def test_tune_without_ray_sweeps_in_this_process(run, tmp_path):
    status, stdout, stderr = run("tune", TOY_SPACE, "--no-ray", "--confirm", 2, "--out", "out")
    assert (status, "Ray" in stderr) == (0, False)
    assert all(words in stdout for words in ("8 trials", "Winner: t00", "fresh seeds", "Report:"))
    assert not (tmp_path / "out/ray.log").exists()


@pytest.mark.parametrize(
    ("argument", "expected"),
    [("--address=auto", "exclude each other"), ("scaling.workers=2", "--no-ray has one worker")],
)
def test_tune_without_ray_refuses_what_needs_ray(run, tmp_path, argument, expected):
    status, _, stderr = run("tune", TOY_SPACE, "--no-ray", argument)
    assert (status, expected in stderr, list(tmp_path.iterdir())) == (2, True, [])


def test_a_dry_run_refuses_a_resume_that_would_be_refused(run, tmp_path):
    sweep = ["tune", TOY_SPACE, "--no-ray", "--trials", 2, "--out", "out"]
    run(*sweep)
    before = (tmp_path / "out/sweep.json").read_bytes()
    assert run(*sweep, "--dry-run")[0] == 0
    status, _, stderr = run(*sweep, "model.width=9", "--dry-run")
    assert (status, "model.width was 8, now 9" in stderr) == (2, True)
    assert (tmp_path / "out/sweep.json").read_bytes() == before


def test_a_forward_that_fails_on_the_driver_is_named_before_any_worker_starts(run, children):
    children.setattr(Toy, "forward", lambda self, batch: 1 / 0)
    stderr = run("tune", TOY_SPACE, "--no-ray", "family=tests.support.toy:Toy")[2]
    assert stderr.startswith(
        "Warning: forward fails in a check on the CPU, and may in training: ZeroDivisionError"
    )


def test_quitting_the_debugger_ends_the_command_and_fails_no_trial(run, tmp_path, children):
    def quit_in_training(forward, self, batch):
        if self.training:
            raise bdb.BdbQuit
        return forward(self, batch)

    children.wrap(Toy, "forward", quit_in_training)
    assert run("tune", TOY_SPACE, "--no-ray", "family=tests.support.toy:Toy", "--out", "out")[0] == 130
    assert [trial.status for trial in state_in(tmp_path / "out").trials] == ["running"]


def test_a_typed_sweep_of_a_script_without_ray_imports_neither_ray_nor_torch(tmp_path):
    (tmp_path / "train.py").write_text("import sys\nprint('loss', sys.argv[1])")
    words = ["--space", "x=uniform(0,1)", "--objective", "loss:min", "--pattern", r"loss (\S+)", "--no-ray"]
    words += ["--trials", "2", "--", sys.executable, "train.py", "{x}"]
    program = f"import sys, raytrain.tune\nassert not raytrain.tune.main({words})\nprint(*sys.modules)"
    ended = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "Winner" in ended.stdout, ended.stderr
    assert not {"ray", "torch"} & set(ended.stdout.splitlines()[-1].split())


NOISY_SPACE = """
import atexit, os
from ray import tune
from raytrain import Sweep
print("on import"), os.write(1, b"to the descriptor"), atexit.register(print, "on exit")
sweep = Sweep(command="echo {x}", space={"x": tune.uniform(0, 1)}, objective=("y", "min"), pattern="(.+)")
"""


def test_with_json_stdout_holds_only_the_summary(tmp_path):
    (tmp_path / "space.py").write_text(NOISY_SPACE)
    done = command("tune", "space.py", "--json", "--no-ray", "--trials=2", "--out=out", cwd=tmp_path)
    summary = json.loads((tmp_path / "out/best/summary.json").read_text())
    del summary["internal"]
    assert json.loads(done.stdout) == summary | {"out": str(tmp_path / "out")}
    assert all(words in done.stderr for words in ("on import", "to the descriptor", "on exit", "Winner: "))


@pytest.mark.in_process
def test_train_and_a_dry_run_print_json_too(run, monkeypatch):
    monkeypatch.setattr("raytrain.trainables.family.measure._TIMED_SECONDS", 0)
    status, out, err = run("train", TOY, "--json", "--no-ray")
    assert (status, json.loads(out)["step"]) == (0, 36) and "Best: " in err
    status, out, err = run("tune", TOY_SPACE, "--json", "--dry-run")
    assert (status, json.loads(out)) == (0, {}) and "Time: " in err
