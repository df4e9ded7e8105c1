"""Checkpoints, changes in mid-run, and starting from a model folder."""

import itertools
import math

import pytest
import safetensors.torch
import torch

from raytrain.config.typed import plain
from raytrain.errors import InputError
from raytrain.messages import StartRequest, TestRequest, TrainRequest
from raytrain.training.checkpoints import Checkpoint
from tests.support.driving import assert_identical, configured, counters_in, drive, finish, runner_on, trained
from tests.support.habits import Bfloat, Tangled
from tests.support.toy import Toy

NOISY = "model={dropout: 0.3, batch_norm: true}"
SHORT = "train={steps: 12, eval_every_steps: 4, checkpoint_every_steps: 1}"
CHANGES = "train.changes=[{step: 4, values: {optim.lr: 0.1}}, {step: 6, values: {model.dropout: 0.1}}]"


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        (Toy, ["optim.schedule={name: cosine, warmup: 2, period: 5}", "ema={start_step: 3, every_steps: 2}"]),
        (Toy, ["train.precision=fp16", "loss_weights.mse=30", "optim={name: sgd, momentum: 0.9}"]),
        (Toy, [CHANGES]),
        (Tangled, ["train.micro_batches=2"]),
        (Bfloat, []),
    ],
)
def test_a_run_resumed_after_every_step_is_the_undisturbed_one(family, overrides):
    config = configured(NOISY, SHORT, *overrides, family=family)
    history, checkpoint = [], None
    for step in range(1, 13):
        run = finish(config, checkpoint, until=step)
        history, checkpoint = history + run.history, run.last.checkpoint
    undisturbed = finish(config)
    assert (history, checkpoint.content) == (undisturbed.history, undisturbed.last.checkpoint.content)
    assert [step for step, *_ in history] == [4, 8, 12]


def test_an_exception_saves_the_state_before_the_step_that_raised_it():
    broken = drive(configured(NOISY, "model.raise_at=11")).last
    assert broken.failure.message == "ZeroDivisionError: the toy broke"
    assert counters_in(broken.checkpoint)["step"] == 10
    resumed, whole = (finish(configured(NOISY), start, until=16) for start in (broken.checkpoint, None))
    assert_identical(resumed.state, whole.state)


class FailsLate(Toy):
    def forward(self, batch):
        terms = super().forward(batch)
        if self.calls == 3:
            raise MemoryError
        return terms


def test_a_forward_pass_that_fails_leaves_no_trace_in_batch_norm():
    saved = Checkpoint.from_file(drive(configured(NOISY, family=FailsLate)).last.checkpoint)
    assert_identical(saved.tensors, trained(configured(NOISY), steps=2).state.save().tensors)


def test_an_exception_within_an_update_saves_nothing(monkeypatch):
    calls = itertools.count(1)

    def fail(self, values, halted):
        if next(calls) == 3:
            raise MemoryError

    monkeypatch.setattr("raytrain.training.ema.EMA.update", fail)
    last = drive(configured()).last
    assert last.failure and last.checkpoint is None


def test_an_evaluation_that_failed_is_made_up_for(monkeypatch):
    config = configured(NOISY, SHORT, CHANGES)
    with monkeypatch.context() as patch:
        patch.setattr("raytrain.training.evaluation.score", lambda *_: 1 / 0)
        checkpoint = drive(config).last.checkpoint
    assert counters_in(checkpoint)["step"] == 4
    assert finish(config, checkpoint).history == finish(config).history


def test_a_finished_run_takes_no_further_step():
    config = configured(SHORT)
    last = drive(config, finish(config).last.checkpoint).last
    assert (last.step, last.failure.message) == (12, "the run has done its 12 steps")


def test_a_loaded_checkpoint_brings_back_no_rate_decay_or_loss_weight():
    settings = ("optim={name: sgd, schedule: {warmup: 8}}", "ema.warmup=false")
    parent = trained(configured(*settings, "ema.decay=0.9"), steps=4)
    clone = trained(configured(*settings, "ema.decay=0.25", "optim.lr=0.4", "loss_weights={mse: 0, size: 3}"))
    clone.state.load(parent.state.save())
    ((batch, _),) = parent.setup.loader.micro_batches(4)
    (gradient,) = torch.autograd.grad(parent.state.family(batch)["size"], parent.state.family.head.bias)
    clone.step()
    bias = clone.state.family.head.bias.detach().clone()
    torch.testing.assert_close(bias, parent.state.family.head.bias - 0.4 * 0.5 * 3 * gradient)
    with clone.state.using("ema_0.25"), parent.state.using("ema_0.9"):
        torch.testing.assert_close(
            clone.state.family.head.bias, 0.25 * parent.state.family.head.bias + 0.75 * bias
        )


def test_changes_give_the_run_that_was_continued_with_their_values():
    steps = [(4, []), (6, ["optim.lr=0.1"]), (12, ["optim.lr=0.1", "model.dropout=0.1"])]
    checkpoint = None
    for until, values in steps:
        checkpoint = finish(configured(NOISY, SHORT, *values), checkpoint, until).last.checkpoint
    changed = finish(configured(NOISY, SHORT, CHANGES))
    assert changed.last.checkpoint == checkpoint
    assert [evaluation.training["lr"] for evaluation in changed.evaluations] == [0.01, 0.1, 0.1]


class ReportsDropout(Toy):
    def evaluate(self, data, rng):
        return super().evaluate(data, rng) | {"dropout": self.settings.dropout}


@pytest.mark.parametrize(("step", "dropout"), [(6, 0.3), (8, 0.1)])
def test_weights_are_tested_with_the_values_of_their_step(step, dropout):
    config = configured(NOISY, SHORT, CHANGES, family=ReportsDropout)
    request = TestRequest("t", plain(config), finish(config).last.weights, step)
    assert runner_on().run(request).test["dropout"] == dropout


def test_a_request_ends_when_its_time_is_up_and_saves_once_a_minute(monkeypatch):
    runner = runner_on()
    first = runner.run(StartRequest("t", 1e-9, config=plain(configured())))
    assert (first.step, first.checkpoint) == (1, None)
    monkeypatch.setattr(runner.trainer, "_next_save", 0)
    second, third = (runner.run(TrainRequest("t", 1e-9)) for _ in range(2))
    assert (counters_in(second.checkpoint)["step"], third.checkpoint) == (2, None)


def test_weights_are_returned_only_when_they_beat_the_best():
    objective = finish(configured(), until=4).evaluations[0].objective
    for cost, is_returned in [(objective, False), (objective + 1e-9, True)]:
        result = runner_on().run(StartRequest("t", math.inf, config=plain(configured()), to_beat=(0, cost)))
        assert bool(result.weights) == is_returned


class FrozenHead(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.head.bias.requires_grad_(False)


@pytest.mark.parametrize("other", [configured("model.width=9"), configured(family=FrozenHead)])
def test_the_checkpoint_of_another_model_is_refused(other):
    with pytest.raises(InputError, match="belongs to a model with other tensors"):
        trained(other).state.load(trained(configured()).state.save())
    with pytest.raises(InputError, match="belongs to a model with other tensors"):
        trained(configured()).state.load(trained(other).state.save())


def test_a_truncated_or_newer_checkpoint_is_told_apart():
    checkpoint = trained(configured()).state.save()
    content = checkpoint.to_bytes()
    for length in (0, 7, 100, len(content) - 1):
        with pytest.raises(InputError, match="a checkpoint is damaged"):
            Checkpoint.from_bytes(content[:length])
    for header in ("{}", '{"format_version": null}'):
        with pytest.raises(InputError, match="was not written by raytrain"):
            Checkpoint.from_bytes(safetensors.torch.save(checkpoint.tensors, {"raytrain": header}))
    checkpoint.metadata["format_version"] = 99
    newer = checkpoint.to_bytes()
    for content in (newer, newer.replace(b'"F32"', b'"X32"')):
        with pytest.raises(InputError, match="needs a newer raytrain"):
            Checkpoint.from_bytes(content)


def test_init_from_starts_weights_and_averages_from_a_model_folder(tmp_path):
    run = finish(configured(NOISY, family=Tangled))
    (tmp_path / "weights.safetensors").write_bytes(run.last.weights.content)
    start = f"train.init_from={tmp_path}"
    trainer = trained(configured(NOISY, start, "seed=1", family=Tangled))
    assert_identical(trainer.state.family.state_dict(), safetensors.torch.load(run.last.weights.content))
    assert {metrics["mse"] for metrics in trainer.score_weight_sets().values()} == {
        run.evaluations[-1].objective
    }
    assert trainer.state.counters.step == 0
    with pytest.raises(InputError, match=r"weights\.safetensors does not hold this model's weights"):
        trained(configured(start))
    with pytest.raises(InputError, match="must be a model folder"):
        trained(configured(f"{start}/missing"))
