"""A user's project folder: a family, a helper module, a data file, a config and a space."""

import shutil
from pathlib import Path

import numpy as np

from tests.support.running import state_in, wait_until

_CONFIG = """\
family: gated.py:Gated
data: {path: ./data/points.npy}
train: {steps: 36, batch_size: 8}
optim: {lr: 0.01}
ema: {decay: [0.5, 0.9]}
"""
_SPACE = """\
from ray import tune
from raytrain import Sweep

sweep = Sweep("config.yaml", {%s}, trials=3, scheduler="fifo")
"""
# For two cores that are busy with other work too.
PATIENCE_SECONDS = 300


def make_project(folder):
    (folder / "data").mkdir(parents=True)
    for name in ("gated.py", "toy.py"):
        shutil.copy(Path(__file__).with_name(name), folder)
    np.save(folder / "data/points.npy", np.random.default_rng(0).normal(size=(92, 3)))
    (folder / "config.yaml").write_text(_CONFIG)
    (folder / "space.py").write_text(_SPACE % '"optim.lr": tune.loguniform(1e-3, 0.3)')
    (folder / "trouble.py").write_text(
        _SPACE % '"model.trouble": tune.grid_search(["none", "raise", "crash"])'
    )
    return folder


def scores_in(out):
    """Every trial's objective at every evaluation."""
    return {(t.id, e.step): e.objective for t in state_in(out).trials for e in t.evaluations}


def while_running(process, condition):
    """Wait for a condition, but not on a process that has ended."""

    def checked():
        assert process.poll() is None, "".join(filter(None, process.communicate()))
        return condition()

    return wait_until(checked, PATIENCE_SECONDS)


def finish(process, status=0):
    """Gives what the process printed."""
    output = "".join(process.communicate(timeout=PATIENCE_SECONDS))
    assert process.returncode == status, output
    return output


class Gate:
    """Holds the workers of the `Gated` family."""

    def __init__(self, folder):
        self._folder, self.setting = folder, f"model.gate={folder}"
        folder.mkdir()
        (folder / "closed").touch()

    def held(self):
        return {int(ticket.name) for ticket in self._folder.glob("[0-9]*")}

    def wait_for(self, count, process):
        while_running(process, lambda: len(self.held()) >= count)
        return self.held()

    def let_pass(self, pids):
        for pid in pids:
            (self._folder / str(pid)).unlink()

    def open(self, but_for=()):
        (self._folder / "closed").unlink(missing_ok=True)
        self.let_pass(self.held() - set(but_for))
