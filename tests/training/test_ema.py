import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from raytrain.config.schema import EmaConfig
from raytrain.errors import InputError
from raytrain.training.ema import EMA, ema_warnings
from raytrain.training.flat_params import FlatParams
from tests.support.driving import assert_identical, configured, finish, trained
from tests.support.habits import Tangled

GOLDEN = json.loads(Path(__file__).with_name("golden.json").read_text())["ema"]


def followed(config, first, values):
    """Each decay's average after each update."""
    averages, trace = EMA(config, {"w": first}), []
    for updates, value in enumerate(values, 1):
        if averages.is_due(updates):
            averages.prepare(updates)
            averages.update({"w": value}, torch.zeros(()))
        trace.append({decay: average["w"].clone() for decay, average in averages.by_decay.items()})
    return averages, trace


def held(trainer, weights):
    with trainer.state.using(weights):
        return {name: tensor.clone() for name, tensor in trainer.state.family.state_dict().items()}


@pytest.mark.parametrize(("kind", "warmup"), [("plain", False), ("ramped", True)])
def test_averages_match_the_published_ones(kind, warmup):
    inputs = GOLDEN["inputs"]
    values = torch.tensor(inputs["params_after_each_step"])
    _, trace = followed(EmaConfig(inputs["decay"], warmup), torch.tensor(inputs["initial"]), values)
    ours = torch.stack([averages[inputs["decay"]] for averages in trace])
    torch.testing.assert_close(ours, torch.tensor(GOLDEN["expected"][kind]), rtol=1e-4, atol=1e-6)


@given(
    st.builds(
        EmaConfig,
        decay=st.lists(st.floats(0, 0.9999), min_size=1, max_size=4),
        warmup=st.booleans(),
        start_step=st.integers(0, 12),
        every_steps=st.integers(1, 4),
    ),
    st.lists(st.floats(-10, 10), min_size=1, max_size=30),
)
def test_averages_follow_the_rule_for_any_warmup_start_and_stride(config, values):
    averages, trace = followed(config, torch.zeros(()).double(), torch.tensor(values, dtype=torch.float64))
    for decay in config.decays:
        expected, count = 0.0, 0
        for step, value in enumerate(values, 1):
            if step % config.every_steps == 0:
                count += step > config.start_step
                ramped = min(decay, (1 + count) / (10 + count)) if config.warmup else decay
                expected = ramped * expected + (1 - ramped) * value if count else value
            assert float(trace[step - 1][decay]) == pytest.approx(expected, abs=1e-9)
    state = averages.state()
    for name, scored in averages.representatives(len(values)).items():
        assert state[f"{name}/w"] == state[f"{scored}/w"]


def test_at_decay_zero_the_average_is_the_live_model():
    trainer = trained(configured("ema.decay=0", "model.batch_norm=true"), steps=9)
    assert_identical(held(trainer, "ema_0.0"), trainer.state.family.state_dict())
    scores = trainer.score_weight_sets()
    assert scores["ema_0.0"] == scores["raw"]


def test_float_buffers_are_averaged_and_the_others_are_the_live_ones():
    trainer = trained(configured("ema={decay: 0.5, warmup: false}", "model.batch_norm=true", family=Tangled))
    expected = held(trainer, "raw")
    for _ in range(5):
        trainer.step()
        for name, value in held(trainer, "raw").items():
            expected[name] = (expected[name] + value) / 2 if value.is_floating_point() else value
    torch.testing.assert_close(held(trainer, "ema_0.5"), expected)
    assert expected["seen"] == expected["body.1.num_batches_tracked"] == 5
    assert 0 < expected["level"] < trainer.state.family.level


def test_a_slow_average_of_bf16_weights_keeps_up_with_float64():
    model = nn.Linear(4, 1, bias=False).bfloat16().requires_grad_()
    nn.init.ones_(model.weight)
    weights = FlatParams(model)
    averages = EMA(EmaConfig(0.9999, warmup=False), weights.averaged_values())
    (block,), reference = weights.flats.values(), model.weight.detach().double()
    for updates in range(1, 10_001):
        # Far below bf16's resolution, as is each move of the average.
        block.master += 1e-4
        block.copy_to_model()
        averages.prepare(updates)
        averages.update(weights.averaged_values(), torch.zeros(()))
        reference.lerp_(model.weight.detach().double(), 1e-4)
    (average,) = averages.state().values()
    assert reference.min() > 1.3
    torch.testing.assert_close(average[:4].double(), reference[0], rtol=1e-3, atol=0)


def test_training_is_the_same_however_often_it_is_evaluated_and_saved():
    base = "model={dropout: 0.3, batch_norm: true}", "train.steps=16"
    rare = finish(configured(*base, "train.eval_every_steps=16"))
    often = finish(configured(*base, "train.eval_every_steps=2", "train.checkpoint_every_steps=1"))
    assert_identical(often.state, rare.state)


def test_the_training_weights_come_back_after_an_error():
    trainer = trained(configured("model.batch_norm=true"), steps=5)
    before = trainer.state.save().tensors
    with pytest.raises(ZeroDivisionError), trainer.state.using("ema_0.9"):
        raise ZeroDivisionError
    assert_identical(trainer.state.save().tensors, before)


def test_averages_move_once_per_applied_update():
    whole, pieces = (trained(configured(f"train.micro_batches={count}"), steps=6) for count in (1, 4))
    torch.testing.assert_close(held(pieces, "ema_0.9"), held(whole, "ema_0.9"))
    trainer = trained(configured("nan.policy=skip", "model.nan_loss_at=[4]"), steps=3)
    before = held(trainer, "ema_0.9")
    trainer.step()
    assert_identical(held(trainer, "ema_0.9"), before)
    assert (trainer.state.counters.step, trainer.state.counters.updates) == (4, 3)


def test_averages_are_restored_by_decay_not_by_position():
    saved = trained(configured("ema={decay: [0.1, 0.5, 0.9], warmup: false}"), steps=5)
    trainer = trained(configured("ema={decay: [0.9, 0.5], warmup: false}"))
    trainer.state.load(saved.state.save())
    for name in ("ema_0.5", "ema_0.9"):
        assert_identical(held(trainer, name), held(saved, name))
    with pytest.raises(InputError, match=r"has averages for \[0.1, 0.5, 0.9\], not for \[0.5, 0.7\]"):
        trained(configured("ema.decay=[0.5, 0.7]")).state.load(saved.state.save())


def test_decays_never_change_the_training():
    with_none, with_two = (trained(configured(*extra), steps=8) for extra in (["ema.decay=null"], []))
    assert_identical(with_none.state.family.state_dict(), with_two.state.family.state_dict())


@pytest.mark.parametrize(
    ("config", "warning"),
    [
        (EmaConfig([0.9, 0.99, 0.999]), "only reaches 0.95714 in 200 steps, so the decays 0.99, 0.999 give"),
        (EmaConfig([0.9, 0.99], start_step=200), "no averaging within 200 steps"),
        (EmaConfig([0.9, 0.99], warmup=False), "of 0.99 are still mostly the initial weights at step 50"),
        (EmaConfig(0.97, warmup=False, start_step=30), "still mostly the weights of step 30 at step 50"),
        (EmaConfig([0.5, 0.9, 0.999]), None),
        (EmaConfig(), None),
    ],
)
def test_misleading_decays_are_warned_of(config, warning):
    warnings = ema_warnings(config, total_steps=200, first_decision_step=50)
    assert [warning in text for text in warnings] == [True] * bool(warning)
