import pytest
import torch

from raytrain.training.nan_policy import Diverged
from tests.support.driving import assert_identical, configured, counters_in, drive, finish, trained
from tests.support.running import TOY, rows
from tests.support.toy import Toy

TROUBLES = ["nan_loss_at", "inf_loss_at", "nan_gradient_at"]


def troubled(*overrides):
    return configured("model.batch_norm=true", *overrides)


def is_finite(tensors):
    return all(tensor.isfinite().all() for tensor in tensors.values())


@pytest.mark.parametrize("trouble", TROUBLES)
def test_skipping_leaves_weights_optimizers_averages_and_statistics_untouched(trouble):
    trainer = trained(troubled("nan.policy=skip", f"model.{trouble}=[4]"), steps=3)
    before = trainer.state.save()
    trainer.step()
    assert_identical(trainer.state.save().tensors, before.tensors)
    assert trainer.state.counters.reset_steps == [4]
    assert trainer.state.counters.terms == before.metadata["counters"]["terms"]


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_rollback_returns_everything_to_the_last_evaluation(trouble):
    config = troubled(f"model.{trouble}=[7]", "train.checkpoint_every_steps=7")
    rolled_back = finish(config, until=7)
    assert_identical(rolled_back.state, finish(config, until=4).state)
    counters = counters_in(rolled_back.last.checkpoint)
    assert (counters["step"], counters["updates"], counters["reset_steps"]) == (7, 4, [7])


def test_a_rollback_after_a_resume_returns_to_the_same_state():
    undisturbed = finish(troubled("model.nan_loss_at=[7]"))
    checkpoint = finish(troubled("train.checkpoint_every_steps=6"), until=6).last.checkpoint
    assert_identical(finish(troubled("model.nan_loss_at=[1]"), checkpoint).state, undisturbed.state)


def test_reinit_starts_weights_optimizers_averages_and_schedule_afresh():
    config = troubled(
        "nan.policy=reinit", "model.nan_loss_at=[6]", "optim.schedule={warmup: 4, floor_fraction: 0.2}"
    )
    start, trainer = trained(config), trained(config, steps=6)
    assert not torch.equal(trainer.state.family.head.weight, start.state.family.head.weight)
    assert_identical(trainer.state.family.body[1].state_dict(), start.state.family.body[1].state_dict())
    assert not any(
        tensor.any() for name, tensor in trainer.state.save().tensors.items() if name.startswith("optimizer")
    )
    assert len({metrics["mse"] for metrics in trainer.score_weight_sets().values()}) == 1
    assert trainer.setup.lr(6) == start.setup.lr(0) == pytest.approx(0.002)


@pytest.mark.parametrize("policy", ["rollback", "reinit", "skip"])
def test_a_run_recovers_and_keeps_nan_out_of_its_history(policy):
    run = finish(troubled(f"nan.policy={policy}", "model.nan_loss_at=[6, 8]", "model.nan_gradient_at=[13]"))
    assert run.last.reset_steps == [6, 8, 13] and is_finite(run.state)
    assert run.evaluations[-1].objective < run.evaluations[0].objective
    for _, scores, training in run.history:
        assert None not in [*training.values(), *(metrics["mse"] for metrics in scores.values())]


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        (["model.nan_loss_at=[2, 3, 4, 5]"], "the loss is not finite at step 5 after 3 resets"),
        (["model.nan_gradient_at=[6]", "nan.policy=stop"], "the gradient is not finite at step 6"),
        (["model.inf_loss_at=[2]", "nan.max_resets=0"], "the loss is not finite at step 2"),
        (["model.nan_metric=true"], "the objective is not finite at step 4 after 3 resets"),
        (["model.nan_metric=true", "nan.policy=skip"], "the objective is not finite at step 4"),
    ],
)
def test_past_the_cap_a_run_diverges_and_saves_nothing(overrides, reason):
    last = drive(troubled(*overrides)).last
    assert (last.divergence, last.checkpoint, last.weights, last.failure) == (reason, None, None, None)


@pytest.mark.in_process
def test_train_exits_with_1_when_it_diverges(tmp_path, capsys):
    from raytrain.train import main

    assert (
        main([str(TOY), "model.nan_loss_at=[9]", "nan.policy=stop", "--no-ray", "--out", str(tmp_path)]) == 1
    )
    assert "diverged: the loss is not finite at step 9" in capsys.readouterr().err
    assert [row["status"] for row in rows(tmp_path, "trials")] == ["diverged"]


def test_an_fp16_overflow_lowers_the_scale_and_is_no_reset():
    trainer = trained(
        configured("train.precision=fp16", "loss_weights.mse=1000", "nan.policy=stop"), steps=20
    )
    assert 0 < trainer.state.counters.updates < 15 and is_finite(trainer.state.save().tensors)


def test_a_gradient_that_no_fp16_scale_mends_is_a_reset():
    trouble = f"model.nan_gradient_at={list(range(1, 34))}"
    with pytest.raises(Diverged, match="the gradient is not finite at step 33"):
        trained(configured("train.precision=fp16", "nan.policy=stop", trouble), steps=33)
    recovered = trained(configured("train.precision=fp16", trouble), steps=33)
    assert recovered.state.save().metadata["loss_scale"] == [2**16, 0, 2**16]


class Fussy(Toy):
    """Raises on weights that are not finite, as torch's distributions do."""

    def forward(self, batch):
        torch.distributions.Normal(self.head.weight - self.head.weight, 1, validate_args=True)
        return super().forward(batch)


def test_an_exception_saves_no_weights_that_are_not_finite():
    last = drive(configured("optim={name: sgd, lr: 1.0e+30}", "loss_weights.mse=1e15", family=Fussy)).last
    assert last.failure.message.startswith("ValueError") and last.step == 1
    assert last.checkpoint is None
