"""The commands on a private Ray, as a user runs them on one machine."""

import json
import os
import shutil
import signal
from contextlib import suppress

import psutil
import pytest
from ray import tune

from tests.support.running import (
    TOY,
    command,
    rows,
    start,
    state_in,
    sweep_here,
    timeless,
    train_here,
    wait_until,
)

pytestmark = pytest.mark.ray

SPACE = {"optim.lr": tune.loguniform(1e-3, 0.3), "ema.decay": tune.choice([0.3, 0.6])}
SPACE_FILE = """
from ray import tune
from raytrain import Sweep

space = {"optim.lr": tune.loguniform(1e-3, 0.3), "ema.decay": tune.choice([0.3, 0.6])}
sweep = Sweep("toy.yaml", space, trials=8)
"""
WITNESS = """
import os
import psutil
from toy import Toy

class Witness(Toy):
    def evaluate(self, data, rng):
        (worker,) = (p.pid for p in psutil.Process().parents() if "".join(p.cmdline()).startswith("ray::"))
        print("printed by the family")
        return super().evaluate(data, rng) | {"pid": os.getpid(), "worker": worker}
"""
WIDTHS = """
from ray import tune
from raytrain import Sweep

sweep = Sweep("toy.yaml", {"model.width": tune.grid_search([8, 2, 3, 4, 5])}, scheduler="fifo")
"""
UNRULY = """
import colorsys
import ctypes
import time
from toy import Toy

class Unruly(Toy):
    def forward(self, batch):
        if self.training and self.settings.width == 2:
            time.sleep(3600)
        if self.training and self.settings.width == 1:
            ctypes.string_at(0)
        if self.training and self.settings.width != 3 and hasattr(colorsys, "is_broken"):
            raise RuntimeError("the connection pool is closed")
        if self.training and self.settings.width == 3:
            colorsys.is_broken = True
        return super().forward(batch)
"""


@pytest.fixture
def project(tmp_path):
    for suffix in (".py", ".yaml"):
        shutil.copy(TOY.with_suffix(suffix), tmp_path)
    (tmp_path / "space.py").write_text(SPACE_FILE)
    (tmp_path / "witness.py").write_text(WITNESS)
    return tmp_path


def worker_of(driver):
    for child in psutil.Process(driver.pid).children(recursive=True):
        with suppress(psutil.Error):
            if "".join(child.cmdline()).startswith("ray::out/t"):
                return child
    return None


def scores(out, trial_id):
    return [
        (r["step"], r["weights"], r["objective"]) for r in rows(out, "history") if r["trial_id"] == trial_id
    ]


def test_warm_trainer_workers_serve_many_trials_and_leave_no_trace_in_them(project):
    noisy = ["model.dropout=0.2", "model.batch_norm=true"]
    result = command("tune", "space.py", "family=witness.py:Witness", *noisy, "--confirm", 2, cwd=project)
    (out,) = (project / "runs").iterdir()
    trials_by_worker = {}
    for row in rows(out, "history"):
        trials_by_worker.setdefault(row["worker"], {})[row["trial_id"]] = None
    assert len(trials_by_worker) <= os.cpu_count()
    assert max(map(len, trials_by_worker.values())) >= 2
    assert len({(row["pid"], row["trial_id"]) for row in rows(out, "history")}) == len(
        {row["pid"] for row in rows(out, "history")}
    )
    assert "Ray dashboard: http://127.0.0.1:" in result.stderr
    assert "printed by the family" not in result.stdout + result.stderr
    assert "printed by the family" in (out / "ray.log").read_text()
    for log in ("ray.log", "trials/t001/log.txt"):
        assert all(
            w in (out / log).read_text() for w in ("t001 starts: optim.lr=", "t001 step 4/36 scores mse ")
        )
    assert "printed by the family" in (out / "trials/t001/log.txt").read_text()
    assert "ended on purpose" in (out / "ray.log").read_text().splitlines()[-1]
    assert all(words in result.stdout for words in ("Winner: t00", "fresh seeds", f"{out}/best"))

    last = list(max(trials_by_worker.values(), key=len))[-1]
    (row,) = (row for row in rows(out, "trials") if row["trial_id"] == last)
    same = [*noisy, f"optim.lr={row['optim.lr']}", "ema.decay=[0.3,0.6]"]
    train_here(project / "no_ray", *same)
    after_others = scores(out, last)
    assert after_others and scores(project / "no_ray", "t000")[: len(after_others)] == after_others
    # The baseline is the first trial of its worker, and runs to the end.
    train_here(project / "baseline", *noisy, "ema.decay=[0.3,0.5,0.6,0.9]")
    assert scores(out, "t000") == scores(project / "baseline", "t000")


@pytest.mark.slow
def test_a_serial_sweep_ends_as_an_undisturbed_one_after_each_kind_of_death(project):
    """A trial crashes, its worker is killed, the command is interrupted, and the next one is killed."""
    (switch := project / "once").touch()
    out, settings = (
        project / "out",
        ["model.step_seconds=0.04", "model.crash_at=7", f"model.only_while={switch}"],
    )
    arguments = ["space.py", *settings, "--concurrency", "1", "--out", "out"]

    def has_reached(trial_count):
        table = rows(out, "trials") if (out / "trials.parquet").exists() else []
        return len(table) >= trial_count and table[-1]["status"] == "running" and table[-1]["step"]

    process = start("tune", *arguments, cwd=project)
    assert any("t000 is tried again: its process died" in line for line in process.stderr)
    switch.unlink()
    wait_until(lambda: worker_of(process)).kill()
    assert any("its worker died" in line for line in process.stderr)
    wait_until(lambda: has_reached(2))
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130
    # It has not waited for the sweep.
    assert len(rows(out, "trials")) < 8
    assert f"python -m raytrain.tune {' '.join(arguments)}" in stderr
    assert "Traceback" not in stderr
    assert len(descendants) > 5
    assert not [child for child in descendants if child.is_running() and child.status() != "zombie"]
    assert state_in(out).status == "interrupted"

    process = start("tune", *arguments, cwd=project)
    wait_until(lambda: has_reached(4))
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    assert any(row["status"] in ("running", "paused") for row in rows(out, "trials"))
    # Ray's agents would take a minute to notice.
    for child in descendants:
        if child.is_running():
            child.kill()

    command("tune", *arguments, cwd=project)
    sweep_here(project / "undisturbed", SPACE, trials=8)
    assert timeless(rows(out, "trials")) == timeless(rows(project / "undisturbed", "trials"))
    assert rows(out, "history") == rows(project / "undisturbed", "history")


@pytest.mark.slow
def test_pbt_on_ray_clones_and_its_winner_can_be_replayed(project):
    command("tune", "space.py", "--scheduler", "pbt", "--out", "out", cwd=project)
    state, best = state_in(project / "out"), json.loads((project / "out/best/summary.json").read_text())
    assert state.winner().best_segment.values["train.changes"]
    train_here(project / "replay", config=project / "out/best/config.yaml")
    weights = state.winner().best.weights
    assert (best["step"], weights, best["objective"]) in scores(project / "replay", "t000")


@pytest.mark.slow
def test_a_trial_that_hangs_or_crashes_or_breaks_a_library_costs_no_other(project):
    (project / "unruly.py").write_text(UNRULY)
    (project / "widths.py").write_text(WIDTHS.replace("3, 4", "3, 1, 4"))
    flags = ["--concurrency", "1", "--trial-timeout", "5s", "--out", "out"]
    printed = command("tune", "widths.py", "family=unruly.py:Unruly", *flags, cwd=project).stderr
    trials = {trial.segments[0].params["model.width"]: trial for trial in state_in(project / "out").trials}
    assert {width: trial.status for width, trial in trials.items() if trial.failure} == {
        1: "failed",
        2: "failed",
    }
    assert [trials[width].step for width in (8, 3, 4, 5)] == [36] * 4
    assert "in forward\n    time.sleep(3600)" in printed
    assert "in forward\n    ctypes.string_at(0)" in printed and "SIGSEGV" in trials[1].failure.message
    assert "its worker died" not in printed


@pytest.mark.slow
def test_a_pack_outlives_a_kill_and_a_hang_and_ends_as_trials_alone_do(project):
    (project / "unruly.py").write_text(UNRULY)
    widths = [8, 7, 6, 5, 4, 2]
    (project / "widths.py").write_text(WIDTHS.replace("[8, 2, 3, 4, 5]", str(widths)))
    settings = ["family=unruly.py:Unruly", "model.dropout=0.2", "model.step_seconds=0.1"]
    flags = ["scaling.trials_per_worker=4", "--concurrency", "4", "--trial-timeout", "5s", "--out", "out"]
    process = start("tune", "widths.py", *settings, *flags, cwd=project)
    wait_until(lambda: (project / "out/history.parquet").exists() and rows(project / "out", "history"))
    wait_until(lambda: worker_of(process)).kill()
    _, printed = process.communicate(timeout=180)
    assert process.returncode == 0, printed
    assert "Until they have ended, a worker trains 2 trials" in printed and "its worker died" in printed
    *sound, hung = state_in(project / "out").trials
    assert "--trial-timeout" in hung.failure.message
    space = {"model.width": tune.grid_search(widths[:-1])}
    alone = sweep_here(project / "alone", space, "model.dropout=0.2", scheduler="fifo")
    assert [[e.scores for e in t.evaluations] for t in sound] == [
        [e.scores for e in t.evaluations] for t in alone.trials
    ]


GROWING = """
from raytrain.trainables.family import runner
from toy import Toy

# On a GPU, a captured trial would find this size by itself.
runner.best_pack_size = lambda trainer, loaded_trials: 3


class Growing(Toy):
    pass
"""


@pytest.mark.slow
def test_packs_grow_once_a_trial_has_named_their_size(project):
    (project / "growing.py").write_text(GROWING)
    widths = [8, 7, 6, 5, 4, 3]
    (project / "widths.py").write_text(WIDTHS.replace("[8, 2, 3, 4, 5]", str(widths)))
    settings = (
        "family=growing.py:Growing",
        "model.step_seconds=0.03",
        f"scaling.cpus_per_worker={len(os.sched_getaffinity(0))}",
    )
    ended = command("tune", "widths.py", *settings, "--out", "out", cwd=project)
    assert "up to 3 now share each worker" in ended.stderr
    lines = (project / "out/ray.log").read_text()
    assert lines.index("t002 starts") < lines.index("t000 step 36/36 scores")
    sweep_here(project / "alone", {"model.width": tune.grid_search(widths)}, scheduler="fifo")
    packed, alone = ([t.objective for t in state_in(project / name).trials] for name in ("out", "alone"))
    assert packed == pytest.approx(alone)
