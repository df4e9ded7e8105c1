"""What leaves a process's GPU changed for good, through the command as a user runs it."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.gpus import IS_SIMULATED, needs_cuda
from tests.support.running import ROOT, TOY, state_in

FAMILIES = """
import torch

from tests.support.steady import Steady


class Uncapturable(Steady):
    def habit(self, mse):
        # It stands for a wait that shows only in a capture, as one in another library's kernel does.
        if is_capturing():
            mse.item()
        return mse


class Asserting(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.register_buffer("index", torch.tensor([9 * (config.seed == 1)]))

    def habit(self, mse):
        return mse[None][self.index].sum()


class LoadsOntoTheGpu(Steady):
    @staticmethod
    def load_data(config):
        torch.ones(1, device="cuda")
        return Steady.load_data(config)


def is_capturing():
    from tests.support.gpus import CARD

    return CARD.is_current_stream_capturing()
"""
SPACE = """
from ray import tune
from raytrain import Sweep

sweep = Sweep("config.yaml", {"seed": tune.randint(0, 4)}, scheduler="fifo", search="grid")
"""


@pytest.fixture
def tune(tmp_path):
    (tmp_path / "failing.py").write_text(FAMILIES)
    (tmp_path / "space.py").write_text(SPACE)

    def tune(family, out, *arguments):
        (tmp_path / "config.yaml").write_text(TOY.read_text().replace("toy.py:Toy", f"failing.py:{family}"))
        module = "tests.support.simulated_gpu" if IS_SIMULATED else "raytrain"
        command = [sys.executable, "-m", module, "tune", "space.py", *arguments, "--no-ray", "--out", out]
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": paths}
        ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        print(ended.stderr)
        return ended, state_in(tmp_path / out).trials

    return tune


def test_after_a_failed_capture_every_trial_trains_as_it_does_eagerly(tune):
    settings = "model.dropout=0.3", "optim.name=sgd", "scaling.trials_per_worker=2"
    ended, trials = tune("Uncapturable", "failed", *settings, "train.capture=true")
    _, expected = tune("Uncapturable", "eager", *settings, "train.capture=false")
    assert ended.returncode == 0 and "capturing fails" in ended.stderr
    assert [trial.status for trial in trials] == ["completed"] * 4
    scores = ([[e.scores for e in trial.evaluations] for trial in each] for each in (trials, expected))
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("size", [1, 2])
def test_a_trial_that_breaks_the_gpu_fails_no_other(tune, size):
    ended, trials = tune("Asserting", "out", f"scaling.trials_per_worker={size}", "train.capture=true")
    assert ended.returncode == 0
    assert [trial.status for trial in trials] == ["completed", "failed", "completed", "completed"]


@needs_cuda
def test_a_parent_that_has_started_cuda_is_not_forked(tune):
    ended, trials = tune("LoadsOntoTheGpu", "out")
    assert ended.stderr.count("Trials start cold, so each loads the data again") == 1
    assert [trial.status for trial in trials] == ["completed"] * 4
