"""Captured trials in a pack share a proof and their batches, and still train as each does alone."""

import copy
import logging
import os
import re
import time
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from ray import tune
from torch import nn
from torch.utils.data import TensorDataset

from raytrain import Sweep
from raytrain.config.schema import ScalingConfig
from raytrain.data.batch_loader import BatchLoader
from raytrain.driver import run
from raytrain.driver.request import Request
from raytrain.driver.steering import Steering
from raytrain.model.lookup import BUILT_IN
from raytrain.storage.requests import Inbox, SteeringRequest
from raytrain.trainables.family.runner import FamilyRunner
from raytrain.trainables.family.workload import FamilyWorkload
from raytrain.training.capture import captured_step, sizing
from raytrain.training.capture.own_stream import OwnStream
from raytrain.training.capture.python_state import PARTLY_READ, python_state
from tests.support import gpus
from tests.support.driving import configured, trained
from tests.support.gpus import GPU, needs_simulation
from tests.support.running import ROOT, TOY, sweep_here
from tests.support.steady import Steady
from tests.support.toy import Toy

RATES = {"optim.lr": tune.grid_search([0.003, 0.03, 0.1]), "optim.weight_decay": tune.grid_search([0.0, 0.1])}
LOG, SHIFT, HEAD = logging.getLogger("a_users_own"), torch.zeros(()), nn.Linear(8, 1)
SETTINGS = "optim.name=sgd", "model.dropout=0.3", "ema.decay=[0.5, 0.9]", "train.eval_every_steps=6"
# Three evaluations show whether trials have affected each other.
SHORT = "train.steps=18"


def swept(out, family, space=RATES, *overrides, size=4, capture="true", **sweep):
    where = f"family={family.__module__}:{family.__name__}"
    overrides = where, *SETTINGS, *overrides, f"train.capture={capture}", f"scaling.trials_per_worker={size}"
    return sweep_here(out, space, *overrides, concurrency=None, **{"scheduler": "fifo"} | sweep)


def assert_as_alone(folder, capsys, family, space=RATES, *overrides):
    packed = swept(folder / "packed", family, space, *overrides)
    assert not re.search("not captured|of a pack go back", capsys.readouterr().err)
    alone = swept(folder / "alone", family, space, *overrides, size=1, capture="false")
    # A search that learns draws a pack's trials in another order.
    by_values = (sorted(each.trials, key=lambda t: str(t.segments[0].params)) for each in (packed, alone))
    for ours, theirs in zip(*by_values, strict=True):
        for found, expected in zip(ours.evaluations, theirs.evaluations, strict=True):
            same_sets = {name: expected.scores[name] for name in found.scores}
            torch.testing.assert_close(found.scores, same_sets, rtol=1e-4, atol=1e-6)


@pytest.fixture
def neighbours(children):
    """For each trial of the sweep that is built, how many its process then holds."""
    return children.count(FamilyRunner, "_start", lambda runner, request: len(runner._process.trainers) + 1)


@pytest.mark.parametrize("space", [RATES, {"seed": tune.randint(0, 6)}], ids=["rates", "seeds"])
def test_trials_on_their_own_streams_train_as_they_do_alone(tmp_path, capsys, replays, space):
    assert_as_alone(tmp_path, capsys, Steady, space)
    assert len(replays) > 6 * 24


def test_more_trials_cost_no_more_traces_and_hardly_more_batches(tmp_path, children):
    traces, loads = children.count(captured_step, "traced"), children.count(BatchLoader, "host_batches")
    counts = []
    for trials in (4, 12):
        space = {"optim.lr": tune.loguniform(1e-3, 1e-1)}
        swept(tmp_path / str(trials), Steady, space, trials=trials, search="sobol")
        counts.append((len(traces), len(loads)))
        traces.clear(), loads.clear()
    assert counts[1][0] == counts[0][0] and counts[1][1] <= counts[0][1] + 8 * 3


class LooksAtItsWeights(Steady):
    def draw(self, batch, rng):
        x, y = super().draw(batch, rng)
        return x + self.head.bias.detach().cpu(), y


class DrawsByItsRate(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.shift = torch.tensor(config.optim.lr)

    def draw(self, batch, rng):
        x, y = super().draw(batch, rng)
        return x + self.shift, y


class DrawsByItsScore(Steady):
    shift = 0.0

    def evaluate(self, data, rng):
        metrics = super().evaluate(data, rng)
        self.shift = self.shift or round(metrics["mse"], 2)
        return metrics

    def draw(self, batch, rng):
        x, y = super().draw(batch, rng)
        return x + self.shift, y


class DrawsByALargeTable(DrawsByItsScore):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.table = torch.zeros(10**5)

    def evaluate(self, data, rng):
        metrics = Steady.evaluate(self, data, rng)
        self.table[77] = self.table[77] or round(metrics["mse"], 1)
        return metrics

    def draw(self, batch, rng):
        x, y = super().draw(batch, rng)
        return x + self.table[77], y


@pytest.mark.parametrize("family", [LooksAtItsWeights, DrawsByItsRate, DrawsByItsScore, DrawsByALargeTable])
def test_a_draw_that_depends_on_its_trial_is_not_shared(tmp_path, capsys, family):
    assert_as_alone(tmp_path, capsys, family, RATES, SHORT)


@cache
def backbone():
    return (
        nn.Sequential(nn.Linear(3, 5000), nn.BatchNorm1d(5000), nn.Linear(5000, 3))
        .requires_grad_(False)
        .eval()
    )


class Backed(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.backbone = backbone()

    def forward(self, batch, step):
        return super().forward((self.backbone(batch[0]), batch[1]), step)


class BackedByItsData(Backed):
    """A parent then holds the backbone, and each trial moves its own copy to the GPU."""

    def __init__(self, config, train):
        Steady.__init__(self, config, train)
        self.backbone = copy.deepcopy(backbone())

    @staticmethod
    def load_data(config):
        backbone()
        return Steady.load_data(config)


class Logs(Steady):
    def evaluate(self, data, rng):
        LOG.debug("an evaluation")
        return super().evaluate(data, rng)


@pytest.mark.parametrize("family", [BackedByItsData, Logs])
def test_what_leaves_the_process_as_it_was_keeps_the_pack(tmp_path, capsys, family):
    assert_as_alone(tmp_path, capsys, family, RATES, SHORT)


class SetsAGlobal(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        SHIFT.fill_(config.optim.lr)

    def draw(self, batch, rng):
        x, y = super().draw(batch, rng)
        return x + SHIFT, y


class TrainsAGlobal(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.head = HEAD


class ChangesItsData(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.limit = 10 * config.optim.lr

    def evaluate(self, data, rng):
        # A pack scores fewer weight sets, so the change must not depend on the number of calls.
        data.tensors[1].view(-1).clamp_(max=self.limit)
        return super().evaluate(data, rng)


class SetsTorchUp(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        torch.backends.cudnn.benchmark = config.optim.lr > 0.01


@pytest.mark.parametrize(
    ("family", "named"),
    [
        (Backed, "changes backbone of test_packs.py"),
        (SetsAGlobal, "changes SHIFT of test_packs.py"),
        (TrainsAGlobal, "changes HEAD of test_packs.py"),
        (ChangesItsData, "changes tensors of the split"),
        (SetsTorchUp, "changes a global setting of torch"),
        (Toy, "a step is not captured"),
    ],
)
def test_trials_that_could_affect_each_other_get_processes_of_their_own(tmp_path, capsys, family, named):
    packed = swept(tmp_path / "packed", family, RATES, SHORT)
    [warning] = re.findall("the trials of a pack go back.*", capsys.readouterr().err)
    assert named in warning and "From now on, each trial has a process of its own" in warning
    alone = swept(tmp_path / "alone", family, RATES, SHORT, size=1, capture="false")
    ours, theirs = ([t.evaluations[-1].scores for t in each.trials] for each in (packed, alone))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


class Prints(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        os.write(1, f"built with {config.optim.lr}\n".encode())


def test_each_trial_of_a_pack_has_its_own_log(tmp_path, neighbours):
    for trial in swept(tmp_path, Prints).trials[1:]:
        printed = re.findall(r"built with (\S+)", (tmp_path / f"trials/{trial.id}/log.txt").read_text())
        assert set(map(float, printed)) == {trial.segments[0].params["optim.lr"]}
    assert max(neighbours) == 4


def test_the_next_trials_context_is_made_while_a_trial_trains(tmp_path, children):
    started = children.count(FamilyWorkload, "start_device", lambda *given: time.time_ns())
    released = children.count(FamilyRunner, "release", lambda *given: time.time_ns())
    swept(tmp_path, Toy, RATES, "model.step_seconds=0.02", size=1, capture="false")
    # The last two are the winner's test and the baseline's.
    last_trial, last_but_one = sorted(released)[-3], sorted(released)[-4]
    assert sum(last_but_one < each < last_trial for each in started) == 1
    assert sum(each < last_but_one for each in started) == sum(each <= last_trial for each in released)


def test_between_rungs_a_pack_scores_only_the_leader_while_that_sets_records(tmp_path):
    space = {"optim.lr": tune.grid_search([0.003, 0.03, 0.1, 0.3, 0.6])}
    trials, brief = swept(tmp_path, Steady, space, "train.steps=54", scheduler="asha").trials, 0
    for trial in trials:
        for number, evaluation in enumerate(trial.evaluations):
            if len(evaluation.scores) == 1:
                earlier, brief = trial.evaluations[:number], brief + 1
                assert evaluation.number not in (1, 3, 9) and evaluation.weights == earlier[-1].weights
                assert evaluation.objective < min(each.objective for each in earlier)
    assert brief > 1


def test_no_two_trials_share_a_stream():
    streams = [OwnStream(GPU.device) for _ in range(40)]
    assert len({own.stream.cuda_stream for own in streams}) == 40
    on_gpu = SimpleNamespace(scaling=ScalingConfig(), local_device=lambda: "cuda")
    assert Request(concurrency=64, no_ray=True).pack_size(on_gpu) == 32


@pytest.fixture
def small_kernels(children):
    """A GPU that other tests use, and the simulated one, take too long over any kernel."""
    children.setattr(sizing, "_SMALL_KERNEL_SECONDS", 1.0)


def test_by_default_small_steps_are_captured_and_packed_and_every_average_is_scored(
    tmp_path, small_kernels, replays, neighbours
):
    packed = swept(tmp_path / "auto", Steady, size="auto", capture="auto")
    assert len(replays) > 7 * 20 and max(neighbours) == 6
    alone = swept(tmp_path / "alone", Steady, size=1, capture="false")
    scores = ([[e.scores for e in trial.evaluations] for trial in each.trials] for each in (packed, alone))
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-6)


class Shifted(TensorDataset):
    shift = 0.0

    def get_batch(self, indices):
        return self.tensors[0][indices], self.tensors[1][indices] + self.shift


class SetsItsData(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        train.shift = 10 * config.optim.lr

    @staticmethod
    def load_data(config):
        return {name: Shifted(*split.tensors) for name, split in Steady.load_data(config).items()}


def test_a_constructor_that_sets_its_dataset_up_ends_the_default_pack(tmp_path, small_kernels, capsys):
    packed = swept(tmp_path / "auto", SetsItsData, size="auto", capture="auto")
    assert "shift of the split 'train'" in capsys.readouterr().err
    alone = swept(tmp_path / "alone", SetsItsData, size=1, capture="false")
    torch.testing.assert_close(
        *([t.objective for t in each.trials] for each in (packed, alone)), rtol=1e-4, atol=0
    )


LIMITS = {
    "its kernels": ("_SMALL_KERNEL_SECONDS", 0),
    "its state": ("_LARGEST_STATE_BYTES", 0),
    "its evaluations": ("_FEWEST_STEPS", 7),
}


@pytest.mark.parametrize("obstacle", ["its step", "its optimizer", *LIMITS])
def test_by_default_other_trials_train_alone(tmp_path, small_kernels, neighbours, children, obstacle):
    if obstacle in LIMITS:
        children.setattr(sizing, *LIMITS[obstacle])
    settings = ["optim.options.foreach=true"] * (obstacle == "its optimizer")
    swept(tmp_path, Toy if obstacle == "its step" else Steady, RATES, *settings, size="auto", capture="auto")
    assert set(neighbours) == {1}


@needs_simulation
@pytest.mark.parametrize(("gigabytes", "size", "is_captured"), [(0.1, 16, True), (2, 4, True), (9, 1, False)])
def test_the_dry_run_quotes_the_pack_that_fits(
    tmp_path, capsys, children, small_kernels, gigabytes, size, is_captured
):
    children.call(lambda: setattr(gpus.CARD, "used_bytes", int(gigabytes * 2**30)))
    sweep = Sweep(TOY, {"optim.lr": tune.loguniform(1e-3, 1e-1)}, trials=20)
    sweep.run("family=tests.support.steady:Steady", dry_run=True, no_ray=True, out=tmp_path / "out")
    printed = capsys.readouterr().out
    assert f" {size} at a time" in printed and ("captured step" in printed) == is_captured


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_built_in_families_are_read_whole_and_so_share_their_batches(name):
    family = trained(configured(config=ROOT / f"tests/families/{name}/tiny.yaml"), 2, GPU).state.family
    assert PARTLY_READ not in python_state(family, {})


def test_stopping_one_trial_of_a_pack_changes_no_other(tmp_path, capsys, monkeypatch):
    def stop_t001(inbox):
        state = states[0]
        is_due = state.trials[1:] and state.trials[1].evaluations and not state.stopped
        return [("request", SteeringRequest(stop=["t001"], sweep_id=state.id))] if is_due else []

    space, states = {"optim.lr": RATES["optim.lr"]}, []
    whole = swept(tmp_path / "whole", Steady, space, "train.steps=60")
    monkeypatch.setattr(run, "Steering", lambda *parts: states.append(parts[1]) or Steering(*parts))
    monkeypatch.setattr(Inbox, "take", stop_t001)
    steered = swept(tmp_path / "steered", Steady, space, "train.steps=60")
    assert not re.search("not captured|go back|tried again", capsys.readouterr().err)
    stopped, _ = steered.trials.pop(1), whole.trials.pop(1)
    assert stopped.status == "stopped" and stopped.objective and stopped.step < 60
    assert [t.objective for t in steered.trials] == pytest.approx([t.objective for t in whole.trials])
