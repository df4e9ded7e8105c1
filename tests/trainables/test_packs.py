"""On a CPU, the trials of one worker each have a process, and give what they give alone."""

import os
import shutil
import time
from contextlib import nullcontext

import psutil
import pytest
from ray import tune

from raytrain import Sweep
from raytrain.cluster.pack_limit import PackLimit
from raytrain.errors import InputError
from raytrain.messages import WorkerLost
from raytrain.search.searchers.gp import GpSearch
from raytrain.state.trial import Trial
from raytrain.training.loop import Trainer
from tests.support.in_process import trials_in_this_process
from tests.support.running import TOY, load_config, sweep_here

RATES = {"optim.lr": tune.grid_search([0.003, 0.03, 0.1])}
COPIES = {"model.copy_number": tune.grid_search([0, 1, 2])}
SHORT = "train={steps: 16, eval_every_steps: 4}"


def packed(out, space, *overrides, size=4, **sweep):
    overrides = *overrides, f"scaling.trials_per_worker={size}"
    return sweep_here(out, space, *overrides, concurrency=None, **{"scheduler": "fifo"} | sweep)


def outcomes(state):
    return [
        (t.status, t.reset_steps, [(e.step, e.scores, e.training) for e in t.evaluations], t.log_points)
        for t in state.trials
    ]


def assert_as_alone(folder, space, *overrides, **sweep):
    """Gives the state of the packed sweep."""
    together = packed(folder / "packed", space, *overrides, **sweep)
    # The toy's trials cannot affect each other, so alone they need no processes.
    with nullcontext() if "config" in sweep else trials_in_this_process():
        alone = packed(folder / "alone", space, *overrides, size=1, **sweep)
    for (status, resets, evaluations, points), expected in zip(
        outcomes(together), outcomes(alone), strict=True
    ):
        assert (status, resets) == expected[:2]
        for found, wanted in zip([*evaluations, *points], [*expected[2], *expected[3]], strict=True):
            assert found == wanted
    assert together.test_result.test == alone.test_result.test
    return together


@pytest.fixture
def leaky(tmp_path):
    for name in ("toy.py", "leaky.py"):
        shutil.copy(TOY.with_name(name), tmp_path)
    (tmp_path / "config.yaml").write_text(TOY.read_text().replace("toy.py:Toy", "leaky.py:Leaky"))
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_trials_score_as_alone(tmp_path, precision, capsys):
    space = RATES | {"seed": tune.randint(0, 2)}
    settings = "model.dropout=0.3", "model.batch_norm=true", "train.drop_last=true"
    assert_as_alone(tmp_path, space, *settings, SHORT, f"train.precision={precision}", search="grid")
    assert "the trials of a pack go back" not in capsys.readouterr().err


@pytest.mark.parametrize("policy", ["rollback", "reinit", "skip", "stop"])
def test_a_trial_that_diverges_or_raises_leaves_the_others_alone(tmp_path, policy):
    space = {"model.nan_loss_at": tune.grid_search([[], [9]]), "model.raise_at": tune.grid_search([None, 15])}
    state = assert_as_alone(tmp_path, space, SHORT, f"nan.policy={policy}")
    assert {t.status for t in state.trials} == {"completed", "failed", *["diverged"] * (policy == "stop")}


@pytest.mark.parametrize(
    "leak",
    [
        "cached setting",
        "cached generator",
        "module that one trial trains",
        "global in the constructor",
        "global tensor",
        "setting in one constructor",
    ],
)
def test_constructors_that_set_different_things_do_not_meet(tmp_path, leaky, capsys, leak):
    assert_as_alone(tmp_path, COPIES, SHORT, f"model.leak={leak}", config=leaky)
    assert "the trials of a pack go back" not in capsys.readouterr().err


def test_a_pack_that_is_too_large_for_the_memory_is_halved(tmp_path, children, capsys):
    def with_room_for_two(queue_step, trainer):
        (tmp_path / f"{os.getpid()}.pid").touch()
        if trainer.state.counters.step == 10 and trainer.config.optim.lr == 0.1:
            time.sleep(0.3)
            if sum(psutil.pid_exists(int(file.stem)) for file in tmp_path.glob("*.pid")) > 2:
                raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)")
        queue_step(trainer)

    children.wrap(Trainer, "queue_step", with_room_for_two)
    state = packed(tmp_path / "packed", RATES, "model.step_seconds=0.05")
    children.undo()
    assert outcomes(state) == outcomes(packed(tmp_path / "alone", RATES, size=1))
    assert "Until they have ended, a worker trains 2 trials" in capsys.readouterr().err


def test_a_trial_that_is_too_large_by_itself_fails_alone(tmp_path, children):
    def wide_fails(queue_step, trainer):
        if trainer.config.seed == 1:
            raise MemoryError
        queue_step(trainer)

    children.wrap(Trainer, "queue_step", wide_fails)
    state = packed(tmp_path, {"seed": tune.randint(0, 8)}, SHORT, search="grid")
    assert {t.segments[0].params["seed"]: t.status for t in state.trials if t.status != "completed"} == {
        1: "failed"
    }


def test_packs_grow_again_once_the_trials_of_a_failed_one_have_ended():
    limit, trial = PackLimit(8), Trial("t000", [])
    limit.lower(trial, WorkerLost.with_pack("it ran out of memory", 8))
    assert limit.current() == 4
    trial.status = "failed"
    assert limit.current() == 8


@pytest.mark.parametrize("scheduler", ["asha", "hyperband", "median", "pbt", "pb2"])
def test_every_scheduler_runs_in_a_pack(tmp_path, scheduler):
    # A population is cloned at each evaluation, and each clone is a new process.
    space, length = {"optim.lr": tune.loguniform(1e-4, 1e-1)}, [SHORT] * (scheduler in ("pbt", "pb2"))
    state = packed(tmp_path, space, *length, trials=8, scheduler=scheduler)
    assert len(state.trials) == 8 and {t.status for t in state.trials} <= {"completed", "stopped"}
    if scheduler in ("pbt", "pb2"):
        assert any(len(trial.segments) > 1 for trial in state.trials)
    else:
        assert any(trial.status == "stopped" for trial in state.trials)


def test_the_search_learns_although_the_pack_has_room_for_every_trial(tmp_path, monkeypatch):
    heard, suggest = [], GpSearch.suggest

    def spy(searcher, draw, trials):
        heard.append(sum(bool(trial.evaluations) for trial in trials))
        return suggest(searcher, draw, trials)

    monkeypatch.setattr(GpSearch, "suggest", spy)
    packed(tmp_path, {"optim.lr": tune.loguniform(1e-4, 1e-1)}, size=32, trials=16)
    assert heard[:7] == [0] * 7 and len(heard) == 15 and min(heard[7:]) >= 6


def test_a_sweep_resumes_with_another_size_of_pack(tmp_path):
    space = {"optim.lr": tune.loguniform(1e-3, 1e-1)}
    packed(tmp_path / "grown", space, SHORT, trials=3, search="sobol", size=1)
    grown = packed(tmp_path / "grown", space, SHORT, trials=6, search="sobol")
    assert outcomes(grown) == outcomes(packed(tmp_path / "whole", space, SHORT, trials=6, search="sobol"))


def test_the_dry_run_quotes_a_pack(tmp_path, capsys):
    Sweep(TOY, RATES).run("scaling.trials_per_worker=3", dry_run=True, no_ray=True, out=tmp_path / "out")
    assert "3 at a time in packs of 3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["scaling.trials_per_worker=0"], "must be auto or from 1 to 32, got 0"),
        (["scaling.trials_per_worker=many"], "scaling.trials_per_worker .*be auto or a whole"),
        (["scaling.trials_per_worker=true"], "scaling.trials_per_worker .*be auto or a whole"),
        (["scaling.trials_per_worker=2", "scaling.workers=2"], "needs scaling.workers=1"),
        (["scaling.trials_per_worker=2", "scaling.reuse_workers=false"], "reuse_workers=true"),
    ],
)
def test_a_pack_that_cannot_be_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config(TOY, overrides)
