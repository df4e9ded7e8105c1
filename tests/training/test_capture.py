"""A replayed step gives what an eager one gives, and a step that a graph would freeze is not replayed.

Without a GPU, a recording of the operations stands in for the CUDA graph.
"""

import gc
import itertools
import random
import time
from functools import partial

import numpy as np
import pytest
import torch

import raytrain
from raytrain.model.lookup import BUILT_IN
from raytrain.training import loop
from raytrain.training.capture import graphs
from raytrain.training.distributed import DistributedContext
from tests.support.driving import configured, finish
from tests.support.recorded_graph import RecordedGraph
from tests.support.running import ROOT
from tests.support.toy import Toy

HAS_GPU = torch.cuda.is_available()


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"))]
)
def compare(request, monkeypatch):
    """Requires the same result captured and eagerly. Gives the count of replays, and the warnings."""
    ranks, replays = DistributedContext(device=torch.device(request.param)), []
    kind = graphs.GRAPHS.get(request.param, RecordedGraph)
    monkeypatch.setitem(graphs.GRAPHS, request.param, kind)
    monkeypatch.setitem(loop._UNREAD_STEPS, "cpu", 32)
    monkeypatch.setattr(kind, "replay", lambda self, replay=kind.replay: replays.append(replay(self)))
    tolerance = {"rtol": 0, "atol": 0} if request.param == "cpu" else {"rtol": 1e-2, "atol": 1e-2}

    def compare(*overrides, start=lambda: None, **where):
        runs = []
        for capture in ("true", "false"):
            start()
            runs.append(finish(configured(*overrides, f"train.capture={capture}", **where), ranks=ranks))
        captured, eager = runs
        torch.testing.assert_close(captured.state, eager.state, **tolerance)
        torch.testing.assert_close(captured.history, eager.history, **tolerance)
        assert captured.last.reset_steps == eager.last.reset_steps
        return len(replays), captured.warnings

    return compare


class Steady(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.register_buffer("bad_steps", torch.tensor([-1, *config.model.nan_loss_at]), persistent=False)
        self.rng, self.seen = np.random.default_rng(0), []

    def forward(self, batch, step):
        x, y = batch
        x = x + (self.bad_steps == step + 1).any().logical_not().float().log() if self.training else x
        mse = (self.head(self.body(x.mul_(2))) - y).square().mean()
        raytrain.log({"done": step})
        return {"mse": self.habit(mse) if self.training else mse}

    def habit(self, mse):
        return mse


@pytest.mark.parametrize(
    "setting",
    [
        "optim={clip_norm: 0.1, schedule: {name: cosine, warmup: 5}, groups: {flat: {ndim: 1, lr_scale: 2}}}",
        "optim={name: sgd, momentum: 0.9}",
        "train={precision: fp16, micro_batches: 2}",
        "train.changes=[{step: 15, values: {optim.lr: 0.1}}]",
        "ema.every_steps=3",
        *(f"nan.policy={policy}" for policy in ("skip", "reinit")),
    ],
)
def test_replays_give_the_eager_result_also_through_a_reset(compare, setting):
    model = "model={batch_norm: true, dropout: 0.2, nan_loss_at: [23]}"
    replays, warnings = compare(model, "train={steps: 48, eval_every_steps: 16}", setting, family=Steady)
    assert replays > 15 and not warnings


@pytest.mark.parametrize(
    "config",
    [
        *(f"tests/families/{name}/tiny.yaml" for name in BUILT_IN),
        "examples/gpt/config.yaml",
        "examples/gan/config.yaml",
    ],
)
def test_the_built_in_families_and_the_examples_are_replayed(compare, config):
    replays, warnings = compare(
        "train={steps: 8, eval_every_steps: 8, drop_last: true}", config=ROOT / config
    )
    assert not warnings and replays >= 4


STATE = {}
COUNTER = itertools.count()


def in_a_closure():
    count = 0

    def habit(self, mse):
        nonlocal count
        count += 1
        return mse * (count > 0)

    return habit


def counting(self, mse):
    self.calls += 1
    return mse * (1 + (self.calls > 20))


def in_a_global(self, mse):
    STATE["calls"] = STATE.get("calls", 0) + 1
    return mse * (1 + (STATE["calls"] > 20))


def keeping(self, mse):
    self.seen.append(mse.detach())
    return mse + 0.1 * mse * self.seen[len(self.seen) // 2]


def logging_the_time(self, mse):
    raytrain.log({"time": time.monotonic()})
    return mse


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (counting, "it changes calls of Steady"),
        (in_a_global, "it changes"),
        (in_a_closure(), "it changes habit of class Steady"),
        (lambda self, mse: mse * (next(COUNTER) >= 0), "it changes"),
        (keeping, "it changes seen of Steady"),
        (lambda self, mse: mse * (1 + (random.random() < 0.05)), "the generator of random"),
        (lambda self, mse: mse * (1 + (np.random.rand() < 0.05)), "the generator of numpy.random"),
        (lambda self, mse: mse * (1 + (self.rng.random() < 0.05)), "it changes rng of Steady"),
        (
            lambda self, mse: 2 * mse if mse < 0.1 else mse,
            "test_capture.py, line {} reads a value from the device",
        ),
        (lambda self, mse: mse * len(mse.tolist().hex()), "test_capture.py, line {} reads a value"),
        (lambda self, mse: mse + mse[None][mse[None] < 0.1].sum(), "test_capture.py, line {} reads a value"),
        (lambda self, mse: (mse * mse.new_tensor([1, 2])).sum(), "line {} makes a tensor from Python values"),
        (lambda self, mse: mse + 1e-30 * time.monotonic(), "line {} does not run the same operations"),
        (logging_the_time, "raytrain.log does not run the same"),
    ],
)
def test_a_step_that_a_graph_would_freeze_is_not_replayed(compare, monkeypatch, habit, reason):
    monkeypatch.setattr(Steady, "habit", habit)
    replays, (warning,) = compare("train.steps=30", family=Steady, start=STATE.clear)
    assert replays == 0 and reason.format(habit.__code__.co_firstlineno) in warning


def test_a_change_that_comes_late_is_noticed_and_those_steps_are_trained_again(compare, monkeypatch):
    def evaluate(self, data, rng):
        vars(self)["weight"] = 1 + int(self._raytrain_step >= 12)
        return Toy.evaluate(self, data, rng)

    monkeypatch.setattr(Steady, "evaluate", evaluate)
    monkeypatch.setattr(Steady, "habit", lambda self, mse: mse * getattr(self, "weight", 1))
    replays, (warning,) = compare("train={eval_every_steps: 12, drop_last: true}", family=Steady)
    assert replays > 12 and "trained again" in warning


class Keyed(Steady):
    """Its batches are dicts whose keys come in either order, and it takes them apart."""

    def draw(self, batch, rng):
        x, y = batch
        pairs = [("x", x), ("y", y.expand(-1, 3).clone())]
        return dict(pairs if torch.rand((), generator=rng) < 0.6 else pairs[::-1])

    def forward(self, batch):
        batch["output"] = self.head(self.body(batch.pop("x")))
        return {"mse": (batch["output"] - batch["y"]).square().mean()}


def test_batches_are_matched_by_their_keys_and_may_be_taken_apart(compare):
    replays, warnings = compare("train.drop_last=true", family=Keyed)
    assert replays > 20 and not warnings


def test_a_graph_that_replays_wrongly_is_not_used(compare, monkeypatch):
    for kind in (RecordedGraph, graphs.CudaGraph):
        monkeypatch.setattr(kind, "replay", lambda self: None)
    assert "a replay gives another result" in compare(family=Steady)[1][0]


def test_settings_that_rule_capture_out_are_named(compare):
    assert compare("optim.name=rmsprop", family=Steady) == (
        0,
        ["the step is not captured, and runs as it is: it needs Adam, AdamW or SGD with fused=True"],
    )


def test_without_a_gpu_the_step_runs_as_it_is():
    assert "it needs a GPU" in finish(configured("train.capture=true")).warnings[0]
    assert not finish(configured()).warnings


def test_the_garbage_collector_changes_no_trace(compare, request):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(3, 1, 10**5)
    assert not compare("train={steps: 6, drop_last: true}", config=ROOT / "tests/families/policy/tiny.yaml")[
        1
    ]
