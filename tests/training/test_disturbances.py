"""Whatever befalls `train`, the same command then gives the weights and history of an undisturbed run."""

import os
import random
import re
import resource
import shutil
import signal
import time
from contextlib import contextmanager

import pytest

from raytrain.errors import RunError
from raytrain.state.state_file import STATE_FILE
from tests.support.running import TOY, rows, start, state_in, train_here, wait_until

NOISY = ["model.dropout=0.3", "model.batch_norm=true", "train.checkpoint_every_steps=3"]
# Seven steps make an epoch. With its sleeps, the run would outlast any test.
ENDLESS = [*NOISY, "train.steps=900", "train.eval_every_steps=10", "model.step_seconds=0.05"]


def result(out):
    (trial,) = state_in(out).trials
    files = [trial.checkpoints[-1], "best/weights.safetensors"]
    return rows(out, "history"), [(out / name).read_bytes() for name in files]


def finished(out, *overrides):
    """Run the command to its end, without the toy's sleeps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOY_NEVER_SLEEPS", "1")
        train_here(out, *overrides)
    return result(out)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return finished(tmp_path_factory.mktemp("undisturbed"), *ENDLESS)


def saved_step(out):
    trials = state_in(out).trials if (out / STATE_FILE).exists() else []
    return trials[0].step if trials and trials[0].checkpoints else 0


@contextmanager
def running(out):
    process = start("train", TOY, *ENDLESS, "--no-ray", "--out", out)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def once_it_has_saved(out, rng):
    before = saved_step(out)
    wait_until(lambda: saved_step(out) > before)
    time.sleep(rng.uniform(0, 1.2))


def while_it_saves(out, rng):
    """A save begins with the new checkpoint, and takes some milliseconds."""
    once_it_has_saved(out, rng)
    before, deadline = set((out / "checkpoints").iterdir()), time.monotonic() + 60
    while set((out / "checkpoints").iterdir()) <= before:
        assert time.monotonic() < deadline
        time.sleep(0.0005)
    time.sleep(rng.uniform(0, 0.02))


def while_it_starts(out, rng):
    wait_until(out.exists)
    time.sleep(rng.uniform(0, 0.1))


@pytest.mark.parametrize(
    "moments",
    [
        pytest.param([once_it_has_saved, while_it_saves], id="twice"),
        pytest.param([while_it_starts, *[while_it_saves] * 4, once_it_has_saved], id="often"),
    ],
)
@pytest.mark.slow
def test_kill_9_at_random_moments_changes_nothing(moments, tmp_path, undisturbed):
    out, rng = tmp_path / "out", random.Random(len(moments))
    for moment in moments:
        with running(out) as process:
            moment(out, rng)
        assert process.returncode == -signal.SIGKILL
    assert 0 < saved_step(out) < 900
    assert finished(out, *ENDLESS) == undisturbed
    # The newest two, and that of the evaluation before, which a rollback from the older one needs.
    assert len(list((out / "checkpoints").iterdir())) == 3
    assert not list(out.rglob("*.partial"))


@pytest.mark.slow
def test_sigterm_saves_where_the_run_stands(tmp_path, undisturbed):
    with running(tmp_path) as process:
        seen = wait_until(lambda: saved_step(tmp_path))
        os.killpg(process.pid, signal.SIGTERM)
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130 and "What was done is saved" in stderr
    (trial,) = state_in(tmp_path).trials
    assert trial.step > seen and f"-{trial.step}-" in trial.checkpoints[-1]
    assert finished(tmp_path, *ENDLESS) == undisturbed


@pytest.fixture(scope="module")
def first_broken_off(tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    bug, out = folder / "bug", folder / "out"
    overrides = [*NOISY, "model.raise_at=18", "model.ballast_mb=1", f"model.only_while={bug}"]
    bug.touch()
    with pytest.raises(RunError, match="the toy broke"):
        train_here(out, *overrides)
    bug.unlink()
    assert saved_step(out) == 17
    return out, overrides, finished(folder / "undisturbed", *overrides)


@pytest.fixture
def broken_off(first_broken_off, tmp_path):
    """A folder whose run raised at step 18, the command's overrides, and the undisturbed result."""
    out, overrides, expected = first_broken_off
    return shutil.copytree(out, tmp_path / "out"), overrides, expected


@pytest.mark.in_process
def test_after_an_exception_the_run_goes_on_from_the_step_before(broken_off):
    out, overrides, expected = broken_off
    assert finished(out, *overrides) == expected
    # No step was taken twice.
    assert state_in(out).trials[0].items == 5 * 50 + 8


def test_a_truncated_checkpoint_gives_way_to_the_one_before(broken_off, capsys):
    out, overrides, expected = broken_off
    previous, newest = state_in(out).trials[0].checkpoints
    os.truncate(out / newest, 5000)
    assert finished(out, *overrides) == expected
    assert re.search(f"{newest}.*damaged.*t000.*{previous}", capsys.readouterr().err)


def test_a_full_disk_leaves_the_last_save_in_use(broken_off, monkeypatch):
    monkeypatch.setattr("raytrain.storage.retry.LIMIT_SECONDS", 0)
    out, overrides, expected = broken_off
    before, limits = set((out / "checkpoints").iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    # The kernel then refuses the rest of each checkpoint half-way through writing it.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
    try:
        with pytest.raises(RunError, match=r"cannot write.*intact"):
            train_here(out, *overrides)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (set((out / "checkpoints").iterdir()), saved_step(out)) == (before, 17)
    assert finished(out, *overrides) == expected


@pytest.mark.in_process
def test_a_longer_run_goes_on_from_the_final_checkpoint_and_keeps_an_earlier_best(tmp_path):
    worsening = [*NOISY, "train.eval_every_steps=4", "objective={metric: mse, mode: max}"]
    train_here(tmp_path / "extended", *worsening, "train.steps=8")
    extended, whole = (
        finished(tmp_path / name, *worsening, "train.steps=16") for name in ("extended", "whole")
    )
    assert extended == whole
    assert state_in(tmp_path / "extended").trials[0].best.step == 4
