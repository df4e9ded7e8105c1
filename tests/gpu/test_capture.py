"""A replayed step gives what an eager one gives, and a step that a graph would freeze is not replayed."""

import gc
import itertools
import os
import random
import re
import time
from functools import partial, partialmethod

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import raytrain
from raytrain.model.lookup import BUILT_IN
from raytrain.training.capture import captured_step
from raytrain.training.capture.own_stream import OwnStream
from tests.support.driving import configured, finish
from tests.support.gpus import CARD, GPU, IS_SIMULATED, needs_cuda
from tests.support.running import ROOT, state_in, train_here
from tests.support.steady import Steady
from tests.support.toy import Toy

# A real GPU's kernels may add in another order each time.
TOLERANCE = {"rtol": 0, "atol": 0} if IS_SIMULATED else {"rtol": 1e-2, "atol": 1e-2}


@pytest.fixture
def compare(replays):
    """Requires the same result captured and eagerly. Gives the count of replays, and the warnings."""

    def compare(*overrides, start=lambda: None, **where):
        runs = []
        for capture in ("true", "false"):
            start()
            runs.append(finish(configured(*overrides, f"train.capture={capture}", **where), ranks=GPU))
        captured, eager = runs
        torch.testing.assert_close(captured.state, eager.state, **TOLERANCE)
        torch.testing.assert_close(captured.history, eager.history, **TOLERANCE)
        assert captured.last.reset_steps == eager.last.reset_steps
        return len(replays), captured.warnings

    return compare


def test_a_proxy_is_replayed_with_its_scaled_rates_and_decays(compare):
    replays, warnings = compare(
        "proxy_of={model: {width: 64}, step_ratio: 3}", "optim.weight_decay=0.1", family=Steady
    )
    assert replays and not warnings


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
    # Adam would enlarge the rounding noise of a gradient that is truly 0, as before BatchNorm.
    optimizer = [] if IS_SIMULATED else ["optim.eps=1e-3"]
    length = "train={steps: 8, eval_every_steps: 8, drop_last: true}"
    replays, warnings = compare(length, *optimizer, config=ROOT / config)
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
    self.count = getattr(self, "count", 0) + 1
    return mse * (1 + (self.count > 20))


def in_a_global(self, mse):
    STATE["calls"] = STATE.get("calls", 0) + 1
    return mse * (1 + (STATE["calls"] > 20))


def keeping(self, mse):
    self.seen.append(mse.detach())
    return mse + 0.1 * mse * self.seen[len(self.seen) // 2]


def writing_through_a_mask(self, mse):
    values = mse.detach().repeat(2)
    values[values > 0] = values.clone()
    return mse + values.sum()


def with_an_iterator(self, numbers, mse):
    return mse * (next(numbers) > 0)


def logging_the_time(self, mse):
    raytrain.log({"time": time.monotonic()})
    return mse


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (counting, "it changes count of Steady"),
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
        (lambda self, mse: (mse * mse.new_tensor([1, 2])).sum(), "line {} (makes a tensor|reads a value)"),
        (lambda self, mse: mse + 1e-30 * time.monotonic(), "line {} does not run the same operations"),
        (lambda self, mse: mse + torch.rand(()), "line {} draws on the CPU"),
        (lambda self, mse: mse + torch.ones(2).sum(), "line {} computes on the CPU"),
        (lambda self, mse: mse + torch.linalg.cholesky(mse.expand(1, 1)).sum(), "line {} reads a value"),
        (lambda self, mse: mse + torch.normal(0.0, mse.detach()), "line {} reads a value"),
        (writing_through_a_mask, "reads a value"),
        (partialmethod(with_an_iterator, (number for number in range(1, 10**6))), "it changes"),
        (logging_the_time, "raytrain.log does not run the same"),
    ],
)
def test_a_step_that_a_graph_would_freeze_is_not_replayed(compare, monkeypatch, habit, reason):
    monkeypatch.setattr(Steady, "habit", habit)
    replays, (warning,) = compare("train.steps=30", family=Steady, start=STATE.clear)
    assert replays == 0 and re.search(
        reason.format(getattr(habit, "func", habit).__code__.co_firstlineno), warning
    )


def test_what_an_evaluation_changes_is_captured_anew(compare, monkeypatch):
    def evaluate(self, data, rng):
        self.weight = 1 + int(self._raytrain_step >= 12)
        return Toy.evaluate(self, data, rng)

    monkeypatch.setattr(Steady, "evaluate", evaluate)
    monkeypatch.setattr(Steady, "habit", lambda self, mse: mse * getattr(self, "weight", 1))
    replays, warnings = compare("train={eval_every_steps: 12, drop_last: true}", family=Steady)
    assert replays > 20 and not warnings


def in_an_attribute(self, step, total_steps):
    self.weight = 1 + (step >= 17)
    return 1.0


def in_the_environment(self, step, total_steps):
    os.environ["STEADY_WEIGHT"] = str(1 + (step >= 17))
    return 1.0


@pytest.mark.parametrize(
    "output", ["log_every_steps=1", "checkpoint_every_steps=10", "figures_every_steps=23"]
)
@pytest.mark.parametrize("lr_factor", [in_an_attribute, in_the_environment])
def test_steps_that_were_replayed_after_a_late_change_are_trained_again(
    tmp_path, monkeypatch, children, capsys, replays, lr_factor, output
):
    def habit(self, mse):
        return mse * getattr(self, "weight", 1) * int(os.environ["STEADY_WEIGHT"])

    monkeypatch.setenv("STEADY_WEIGHT", "1")
    monkeypatch.setattr("raytrain.driver.recorder._REQUEST_SECONDS", 0)
    children.setattr(Steady, "lr_factor", lr_factor)
    children.setattr(Steady, "habit", habit)
    settings = "family=tests.support.steady:Steady", "train={eval_every_steps: 12, drop_last: true}"
    for capture in ("true", "false"):
        train_here(tmp_path / capture, *settings, f"train.{output}", f"train.capture={capture}")
    captured, eager = (state_in(tmp_path / name).trials[0] for name in ("true", "false"))
    assert len(replays) > 12 and "trained again" in capsys.readouterr().err
    torch.testing.assert_close(*([e.scores for e in t.evaluations] for t in (captured, eager)), **TOLERANCE)
    torch.testing.assert_close(*([p.values for p in t.log_points] for t in (captured, eager)), **TOLERANCE)


class Taught(Steady):
    """It updates a frozen teacher, a plain tensor and a batch norm that is no part of its state dict."""

    def __init__(self, config, train):
        super().__init__(config, train)
        self.teacher = torch.nn.Linear(8, 1).requires_grad_(False)
        self.carried, self.hidden = (
            torch.zeros((), device=GPU.device),
            [torch.nn.BatchNorm1d(1).to(GPU.device)],
        )

    def habit(self, mse):
        with torch.no_grad():
            self.teacher.weight.data.lerp_(self.head.weight, 0.1)
            self.carried.lerp_(mse, 0.1).mul_(0.9)
            self.hidden[0](mse.expand(2, 1))
        distance = (self.head.weight - self.teacher.weight).square().sum()
        return mse * (1 + self.carried + self.hidden[0].running_mean.sum()) + distance


def test_what_the_model_updates_by_itself_is_updated_once_in_each_step(compare):
    replays, warnings = compare("train.drop_last=true", family=Taught)
    assert replays > 20 and not warnings


class Constants(Steady):
    def loss_counts(self, batch):
        return {"mse": len(batch[0])}

    def forward(self, batch, step):
        return super().forward(batch, step) | {"unused": torch.tensor(0.5), "zero": torch.zeros(())}


def test_constants_on_the_cpu_are_no_obstacle(compare):
    replays, warnings = compare(
        "train={drop_last: true, micro_batches: 2, eval_every_steps: 18}", family=Constants
    )
    assert replays > 20 and not warnings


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
    replays, warnings = compare("train={drop_last: true, eval_every_steps: 18}", family=Keyed)
    assert replays > 20 and not warnings


def test_a_graph_that_replays_wrongly_is_not_used(compare, monkeypatch):
    monkeypatch.setattr(CARD.CUDAGraph, "replay", lambda self: None)
    assert "a replay gives another result" in compare(family=Steady)[1][0]


def test_settings_that_rule_capture_out_are_named(compare):
    replays, (warning,) = compare("optim.name=rmsprop", family=Steady)
    assert replays == 0 and "it needs Adam, AdamW or SGD" in warning


def test_a_capture_that_runs_out_of_memory_leaves_the_step_eager(compare, monkeypatch):
    def capture(self, function):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(OwnStream, "capture", capture)
    replays, (warning,) = compare("model.dropout=0.2", family=Steady)
    assert replays == 0 and "out of memory" in warning


def test_copies_of_the_state_stay_off_a_gpu_that_has_little_room(compare, monkeypatch):
    places, write = set(), captured_step.write

    def spy(tensors, values):
        places.update(value.device.type for value in values if value.numel() > 100)
        write(tensors, values)

    monkeypatch.setattr(captured_step, "write", spy)
    monkeypatch.setattr("raytrain.model.devices._SPARE_SHARE", 0)
    assert compare("model.width=64", family=Steady)[0] and places == {"cpu"}


def test_the_garbage_collector_changes_no_trace(compare, request):
    request.addfinalizer(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(3, 1, 10**5)
    assert not compare("train={steps: 6, drop_last: true}", config=ROOT / "tests/families/policy/tiny.yaml")[
        1
    ]


def test_stacked_recurrent_layers_with_dropout_are_replayed(compare):
    replays, warnings = compare(
        "train={drop_last: true, eval_every_steps: 18}", "optim.name=sgd", family=Recurrent
    )
    assert replays > 20 and not warnings


class Recurrent(Steady):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.rnn = torch.nn.LSTM(3, 3, 2, dropout=0.3)

    def forward(self, batch, step):
        x, y = batch
        return super().forward((self.rnn(x[None])[0][0].clone(), y), step)


class Checkpointing(Steady):
    def habit(self, mse):
        return checkpoint(lambda mse: F.dropout(mse.expand(8), 0.3).mean(), mse, use_reentrant=False)


class Mapping(Steady):
    def habit(self, mse):
        return torch.vmap(torch.func.grad(torch.sin))(mse.expand(3)).mean() + mse


class Branching(Steady):
    def habit(self, mse):
        return torch.cond(mse > 0.1, lambda mse: 2 * mse, lambda mse: 3 * mse, (mse,))


class Compiling(Steady):
    def habit(self, mse):
        return COMPILED(mse)


class Ordering(Steady):
    """Its kernel runs on the default stream, as a hand-written one does that names none."""

    def habit(self, mse):
        factor = torch.ones_like(mse)
        with CARD.stream(CARD.default_stream()):
            factor.mul_(2)
        return mse * factor


COMPILED = torch.compile(lambda mse: mse.sqrt() + mse, backend="aot_eager")


@pytest.mark.parametrize(
    "family",
    [Checkpointing, Mapping, *(pytest.param(f, marks=needs_cuda) for f in (Branching, Compiling, Ordering))],
)
def test_the_default_changes_nothing_in_a_step_that_is_hard_to_trace(tmp_path, family):
    for capture in ("auto", "false"):
        settings = f"family={__name__}:{family.__name__}", "optim.name=sgd", f"train.capture={capture}"
        train_here(tmp_path / capture, *settings)
    scores = (
        [e.scores for e in state_in(tmp_path / name).trials[0].evaluations] for name in ("auto", "false")
    )
    torch.testing.assert_close(*scores, rtol=1e-4, atol=1e-6)


def test_a_trial_that_has_no_room_beside_its_graphs_goes_on_without(tmp_path, children, capsys, replays):
    def evaluate(self, data, rng):
        if self._raytrain_step == 24 and not (tmp_path / "has failed").exists():
            (tmp_path / "has failed").touch()
            raise torch.OutOfMemoryError("CUDA out of memory")
        return Toy.evaluate(self, data, rng)

    children.setattr(Steady, "evaluate", evaluate)
    train_here(tmp_path / "out", "family=tests.support.steady:Steady", "train.eval_every_steps=12")
    assert state_in(tmp_path / "out").trials[0].status == "completed" and 0 < len(replays) <= 24
    assert "too little memory" in capsys.readouterr().err
