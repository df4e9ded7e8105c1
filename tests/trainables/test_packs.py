"""A trial in a pack gives what it gives alone, whatever its neighbours do."""

import re
import shutil

import pytest
from ray import tune

from raytrain import Sweep
from raytrain.errors import InputError
from raytrain.search.searchers.gp import GpSearch
from raytrain.trainables.family.process_state import ProcessState
from raytrain.trainables.family.trainable import FamilyTrainable
from raytrain.training.loop import Trainer
from tests.support.running import ROOT, TOY, load_config, sweep_here

RATES = {"optim.lr": tune.grid_search([0.003, 0.03, 0.1])}
COPIES = {"model.copy_number": tune.grid_search([0, 1, 2])}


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
def turns(monkeypatch):
    """The trainer of each step, in order."""
    taken, queue_step = [], Trainer.queue_step
    monkeypatch.setattr(Trainer, "queue_step", lambda self: (taken.append(id(self)), queue_step(self)))
    return taken


@pytest.fixture
def leaky(tmp_path):
    for name in ("toy.py", "leaky.py"):
        shutil.copy(TOY.with_name(name), tmp_path)
    (tmp_path / "config.yaml").write_text(TOY.read_text().replace("toy.py:Toy", "leaky.py:Leaky"))
    before = ProcessState()
    yield tmp_path / "config.yaml"
    before.restore()


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
def test_trials_take_turns_step_by_step_and_score_as_alone(tmp_path, turns, precision, capsys):
    space = RATES | {"seed": tune.grid_search([0, 1])}
    settings = "model.dropout=0.3", "model.batch_norm=true", "train.drop_last=true"
    assert_as_alone(tmp_path, space, *settings, f"train.precision={precision}")
    assert len(set(turns[:4])) == 4 and turns[:4] == turns[4:8]
    assert "the trials of a pack go back" not in capsys.readouterr().err


@pytest.mark.parametrize("policy", ["rollback", "reinit", "skip", "stop"])
def test_a_trial_that_diverges_or_raises_leaves_the_others_alone(tmp_path, policy):
    space = {"model.nan_loss_at": tune.grid_search([[], [9]]), "model.raise_at": tune.grid_search([None, 15])}
    state = assert_as_alone(tmp_path, space, f"nan.policy={policy}")
    assert {t.status for t in state.trials} == {"completed", "failed", *["diverged"] * (policy == "stop")}


@pytest.mark.parametrize(
    ("config", "overrides"),
    [
        ("diffusion", ["train.steps=4", "train.eval_every_steps=2", "ema.decay=0.5"]),
        (ROOT / "examples/gan/config.yaml", ["train.steps=6", "train.eval_every_steps=3"]),
    ],
    ids=["diffusion", "gan"],
)
def test_real_families_stay_packed(tmp_path, config, overrides, capsys):
    assert_as_alone(tmp_path, {"seed": tune.grid_search([0, 1])}, *overrides, config=config)
    assert "the trials of a pack go back" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("leak", "named"),
    [
        ("cached module", "the trials share body.0.weight"),
        ("global module", "the trials share body.0.weight"),
        ("tensor", "a trial changes the data"),
        ("array", "a trial changes the data"),
        ("setting", "a trial changes torch's deterministic mode"),
        ("environment", "a trial changes the environment variable LEAKY_SCALE"),
        ("torch's function", "a trial changes torch.nn.functional.softplus"),
        ("own function", r"a trial changes \S*leaky\S*\.scale"),
        ("global in the constructor", "a trial changes COPY of leaky.py"),
        ("cached setting", r"a trial changes a cached result of activation\(\)"),
        ("cached generator", r"a trial changes a cached result of generator\(\)"),
        ("module that one trial trains", r"a cached result of backbone\(\)"),
        ("global tensor", "a trial changes GLOBAL_FACTOR of leaky.py"),
        ("setting in one constructor", "a trial changes torch's deterministic mode"),
    ],
)
def test_trials_that_would_affect_each_other_are_unpacked(tmp_path, leaky, capsys, leak, named):
    assert_as_alone(tmp_path, COPIES, f"model.leak={leak}", config=leaky)
    [warning] = re.findall("the trials of a pack go back.*", capsys.readouterr().err)
    assert "From now on, a worker trains 1 trial" in warning and re.search(named, warning)


@pytest.mark.parametrize("leak", ["none", "frozen module", "attribute", "setting in each constructor"])
def test_what_trials_do_alike_or_to_themselves_keeps_the_pack(tmp_path, leaky, capsys, leak):
    assert_as_alone(tmp_path, COPIES, f"model.leak={leak}", config=leaky)
    assert "the trials of a pack go back" not in capsys.readouterr().err


def test_a_pack_that_is_too_large_for_the_memory_is_halved(tmp_path, monkeypatch, capsys):
    queue_step = Trainer.queue_step

    def with_room_for_two(trainer):
        if trainer.state.counters.step == 10 and sum(bool(r.trainer) for r in runners) > 2:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)")
        queue_step(trainer)

    runners, local_runner = [], FamilyTrainable.local_runner
    monkeypatch.setattr(
        FamilyTrainable, "local_runner", lambda t: runners.append(local_runner(t)) or runners[-1]
    )
    monkeypatch.setattr(Trainer, "queue_step", with_room_for_two)
    state = packed(tmp_path / "packed", RATES)
    monkeypatch.undo()
    assert outcomes(state) == outcomes(packed(tmp_path / "alone", RATES, size=1))
    assert "Until they have ended, a worker trains 2 trials" in capsys.readouterr().err


def test_a_trial_that_is_too_large_by_itself_fails_alone_and_packs_grow_again(tmp_path, monkeypatch, turns):
    queue_step = Trainer.queue_step

    def wide_fails(trainer):
        if trainer.config.seed == 1:
            raise MemoryError
        queue_step(trainer)

    monkeypatch.setattr(Trainer, "queue_step", wide_fails)
    state = packed(tmp_path, {"seed": tune.grid_search(list(range(8)))})
    assert {t.segments[0].params["seed"]: t.status for t in state.trials if t.status != "completed"} == {
        1: "failed"
    }
    assert max(len(set(turns[start : start + 4])) for start in range(len(turns) // 2, len(turns))) > 2


@pytest.mark.parametrize("scheduler", ["asha", "hyperband", "median", "pbt", "pb2"])
def test_every_scheduler_runs_in_a_pack(tmp_path, scheduler):
    state = packed(tmp_path, {"optim.lr": tune.loguniform(1e-4, 1e-1)}, trials=8, scheduler=scheduler)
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
    packed(tmp_path / "grown", space, trials=3, search="sobol", size=1)
    grown = packed(tmp_path / "grown", space, trials=6, search="sobol")
    assert outcomes(grown) == outcomes(packed(tmp_path / "whole", space, trials=6, search="sobol"))


def test_the_dry_run_times_a_pack(tmp_path, capsys, turns):
    Sweep(TOY, RATES).run("scaling.trials_per_worker=3", dry_run=True, no_ray=True, out=tmp_path / "out")
    printed = capsys.readouterr().out
    assert "per trial and step, in a pack of 3" in printed and "3 at a time in packs of 3" in printed
    assert len(set(turns[-3:])) == 3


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


def test_a_family_that_logs_keeps_its_pack(tmp_path, capsys):
    first = 'import logging\n\nlog = logging.getLogger("a_users_own")\n'
    source = TOY.with_name("toy.py").read_text().replace("import os\n", f"import os\n{first}", 1)
    line = "        trouble = self._count_call()\n"
    assert line in source and first in source
    (tmp_path / "talking.py").write_text(source.replace(line, f'{line}        log.debug("a step")\n'))
    (tmp_path / "config.yaml").write_text(TOY.read_text().replace("toy.py:Toy", "talking.py:Toy"))
    state = packed(tmp_path / "out", RATES, config=tmp_path / "config.yaml")
    assert {trial.status for trial in state.trials} == {"completed"}
    assert "which all trials of a pack share" not in capsys.readouterr().err
