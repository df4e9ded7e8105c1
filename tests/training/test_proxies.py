"""A proxy's trial trains so that the full size's best values suit it."""

import math
from dataclasses import dataclass

import pytest
import torch
from ray import tune
from torch import nn

from raytrain.errors import InputError
from raytrain.model.config import config_from
from raytrain.model.full_size import counterparts
from raytrain.output import messages_into
from tests.support.driving import TOY, assert_identical, configured, finish, on_ranks, trained
from tests.support.habits import Bfloat
from tests.support.running import rows, sweep_here, train_here, trainable_of
from tests.support.toy import Toy, ToyConfig

NARROW = {"model.width": 4}


def proxy_config(proxy, values=None, family=Toy, params=None):
    own = {"family": f"{family.__module__}:{family.__name__}", "model.width": 32}
    return config_from(trainable_of(TOY, own | (values or {})).shrunk(params or {}, proxy))


def settings_of(config, key="lr"):
    """An argument of the optimizers, by parameter."""
    return {
        name: settings[key]
        for optimizer in trained(config).state.optimizers.values()
        for names in [iter(optimizer.names)]
        for group, settings in zip(optimizer.inner.param_groups, optimizer.settings, strict=True)
        for _, name in zip(group["params"], names, strict=False)
    }


def factors_of(*arguments, **named):
    """Those that are not 1."""
    rates = settings_of(proxy_config(*arguments, **named))
    return {name: round(rate / 0.01, 3) for name, rate in rates.items() if rate != 0.01}


class Layers(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        width = config.model.width
        self.tokens, self.tied = nn.Embedding(7, width), nn.Linear(width, 7)
        self.tied.weight, self.places = self.tokens.weight, nn.Embedding(7, width)
        self.conv, self.depthwise = nn.Conv2d(width, 5, 3), nn.Conv1d(width, width, 3, groups=width)
        self.up, self.up_from_five = nn.ConvTranspose2d(width, 5, 3), nn.ConvTranspose2d(5, width, 3)
        self.recurrent, self.norm = nn.GRU(3, width), nn.LayerNorm([width, width])
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(width, 2))
        self.positions, self.mixing = nn.Parameter(torch.ones(9, width)), nn.Parameter(torch.eye(width))


def test_under_adam_each_matrix_gets_the_ratio_of_its_fan_ins():
    scaled = ["head.weight", "tokens.weight", "conv.weight", "up.weight", "recurrent.weight_hh_l0", "mixing"]
    assert factors_of(NARROW, family=Layers) == dict.fromkeys(
        [*scaled, "normed.parametrizations.weight.original1"], 8
    )


@pytest.mark.parametrize(
    "name, expected",
    [
        ("rmsprop", {"head.weight": 8}),
        ("nadam", {"head.weight": 8}),
        ("sgd", {"body.0.weight": 1 / 8, "head.weight": 8}),
        ("adadelta", {}),
        ("lbfgs", {}),
    ],
)
def test_each_optimizer_has_its_rule_or_keeps_its_rates(name, expected):
    assert factors_of(NARROW, {"optim.name": name}) == expected


class Own(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.body.append(nn.Linear(config.model.width, config.model.width, bias=False))

    def configure_optimizers(self, config):
        hidden = self.body[-1].weight
        others = [pair for pair in self.named_parameters() if pair[1] is not hidden]
        return {
            "muon": torch.optim.Muon([hidden], 0.01, **config.optim.options),
            "adam": torch.optim.AdamW(others, 0.01),
        }


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_a_familys_own_optimizers_are_scaled_each_by_its_rule():
    assert factors_of(NARROW, family=Own) == {"head.weight": 8}
    config = proxy_config(NARROW, family=Own)
    config.optim.options = {"adjust_lr_fn": "match_rms_adamw"}
    assert settings_of(config)["body.4.weight"] == pytest.approx(0.01 * math.sqrt(8))


def test_groups_and_models_keep_their_rates_and_each_product_with_the_weight_decay():
    values = {"optim.weight_decay": 0.4, "optim.models.head.lr": 0.02}
    config = proxy_config(NARROW, values | {"optim.groups.matrices": {"ndim": 2, "lr_scale": 0.5}})
    rates, decays = settings_of(config), settings_of(config, "weight_decay")
    assert (rates["head.weight"], decays["head.weight"]) == (0.08, 0.05)
    assert (rates["head.bias"], decays["head.bias"]) == (0.02, 0.4)
    assert (rates["body.0.weight"], decays["body.0.weight"]) == (0.005, 0.4)


@pytest.mark.parametrize("family", [Toy, Bfloat])
def test_the_first_update_moves_a_matrix_by_its_scaled_rate(family):
    trainer = trained(proxy_config(NARROW, family=family))
    masters = {n: t for flat in trainer.state.params.flats.values() for n, t in flat.masters.items()}
    before = {name: tensor.detach().clone() for name, tensor in masters.items()}
    trainer.step()
    moved = {name: (masters[name].detach() - before[name]).abs().max().item() for name in masters}
    assert moved == pytest.approx(dict.fromkeys(masters, 0.01) | {"head.weight": 0.08}, rel=1e-2)


@pytest.mark.parametrize("own", [{"optim.lr": 0.01}, {"proxy_of.model": None}])
def test_a_proxy_can_keep_its_rates(own):
    assert set(settings_of(proxy_config(NARROW | own)).values()) == {0.01}


class Deep(Toy):
    @dataclass
    class Config(ToyConfig):
        depth: int = 3
        inner: int = 32
        reads_weights: bool = False

    built = []

    def __init__(self, config, train):
        super().__init__(config, train)
        width, inner = config.model.width, config.model.inner
        hidden = [nn.Linear(inner, inner) for _ in range(config.model.depth)]
        self.head = nn.Sequential(nn.Linear(width, inner), *hidden, nn.Linear(inner, 1))
        self.rates = torch.linspace(0, 1, 3).tolist()
        if config.model.reads_weights:
            self.first = self.head[0].weight[0, 0].item()
        self.built.append((width, self.head[0].weight.device.type))


def test_a_swept_key_may_change_the_shapes_too():
    found = factors_of(NARROW, family=Deep, params={"model.depth": 5, "model.inner": 3})
    assert found == {"head.0.weight": 8}


def test_a_proxy_with_fewer_layers_is_scaled_and_never_allocates_the_full_model():
    config = proxy_config({"model.width": 4, "model.inner": 16, "model.depth": 1}, family=Deep)
    Deep.built.clear()
    rates = settings_of(config)
    assert [rates[f"head.{number}.weight"] for number in range(3)] == [0.08, 0.02, 0.02]
    assert Deep.built == [(4, "cpu"), (32, "meta")]


def test_a_constructor_that_reads_its_weights_is_built_in_full_with_a_warning():
    with messages_into(warnings := []):
        assert factors_of(NARROW, {"model.reads_weights": True}, Deep) == {"head.0.weight": 8}
    assert any("builds the full-size model" in warning for warning in warnings)


def test_layers_are_paired_by_their_shapes_where_their_numbers_differ():
    def levels(width, blocks):
        widths = [width, *(width * factor for factor in (1, 2, 4) for _ in range(blocks))]
        return {f"down.{n}.weight": torch.Size([widths[n + 1], widths[n]]) for n in range(len(widths) - 1)}

    assert counterparts(levels(8, 1), levels(16, 4)) == levels(16, 1)
    assert counterparts(levels(8, 2), levels(8, 3)) == levels(8, 2)


def rates_of(config):
    setup = trained(config).setup
    return [setup.factors_at(step) for step in range(setup.schedule.total_steps)]


class OwnSchedule(Toy):
    def lr_factor(self, step, total_steps):
        return min(1, (step + 1) / 20) * (1 - step / total_steps)


EPOCHS = {"train.epochs": 12, "model.items": 64}
BY_EPOCH = EPOCHS | {"optim.schedule": {"name": "cosine", "unit": "epochs", "warmup": 1}}


@pytest.mark.parametrize(
    "values, proxy",
    [
        ({"optim.schedule": {"name": "cosine", "warmup": 8, "period": 20}}, {"train.steps": 9}),
        ({"optim.models.head.schedule": {"name": "wsd", "warmup": 4, "cooldown": 12}}, {"train.steps": 9}),
        (BY_EPOCH, {"train.epochs": 3}),
        (BY_EPOCH, {"train.max_batches_per_epoch": 2}),
        (BY_EPOCH, {"train.steps": 24}),
        (EPOCHS | {"optim.schedule.warmup": 16}, {"model.items": 16}),
    ],
)
def test_a_shortened_run_goes_through_the_full_sizes_schedule(values, proxy):
    full = rates_of(proxy_config({}, values, OwnSchedule))
    assert rates_of(proxy_config(proxy, values, OwnSchedule)) == full[::4]


def test_what_the_proxy_sets_or_derives_counts_its_own_steps():
    values = {
        "optim.schedule": {"name": "wsd", "warmup": 8, "cooldown": 8},
        "ema.start_step": "${train.steps}",
    }
    config = proxy_config({"train.steps": 9, "optim.schedule.warmup": 4, "ema.decay": 0.5}, values)
    assert [rates["head"] for rates in rates_of(config)] == [0, 0.25, 0.5, 0.75, 1, 1, 1, 1, 0.5]
    ema = trained(config).schedule.ema
    assert (ema.start_step, ema.decay_in_force(0.5, 1000)) == (9, 0.5)


def test_averages_span_the_same_share_of_a_shortened_run_under_the_same_names():
    values = {"ema": {"warmup": False, "start_step": 8, "every_steps": 2, "decay": [0.5, 0.9]}}
    config = proxy_config({"train.steps": 9}, values)
    ema = trained(config).schedule.ema
    assert (ema.start_step, ema.every_steps, ema.decay_in_force(0.9, 5)) == (2, 1, pytest.approx(0.9**2))
    assert set(finish(config).evaluations[-1].scores) == {"raw", "ema_0.5", "ema_0.9"}


def test_changes_and_the_first_rung_follow_a_shortened_run():
    changes = [
        {"step": step, "values": {f"loss_weights.{term}": 2}} for step, term in [(20, "mse"), (21, "size")]
    ]
    trainable = trainable_of(TOY, {"train.changes": changes, "optim.schedule.warmup": 12})
    values = trainable.shrunk({}, {"train.steps": 9})
    assert values["train.changes"] == [{"step": 5, "values": {"loss_weights.mse": 2, "loss_weights.size": 2}}]
    assert trainable.warmup_steps(values) == 3


@pytest.mark.parametrize("batch_size", [4, 8])
@pytest.mark.parametrize(
    "proxy, count", [({"train.epochs": 3}, 12), ({"train.epochs": 3, "train.eval_every_epochs": 1}, 3)]
)
def test_a_proxy_has_as_many_evaluations_as_the_full_size_at_any_batch_size(proxy, count, batch_size):
    trainable = trainable_of(TOY, EPOCHS | {"train.eval_every_steps": 8})
    run = finish(config_from(trainable.shrunk({"train.batch_size": batch_size}, proxy)))
    assert len(run.evaluations) == trainable.proxy_run(proxy).evaluations == count
    assert trainable.preflight().total_steps == 96


def test_a_proxy_resumes_exactly_and_trains_alike_on_two_ranks():
    config = proxy_config(
        NARROW | {"train.steps": 12}, {"optim.schedule.warmup": 6, "optim.weight_decay": 0.1}
    )
    whole = finish(config)
    assert_identical(finish(config, finish(config, until=4).last.checkpoint).state, whole.state)
    config.scaling.workers = 2
    torch.testing.assert_close(on_ranks(2, finish, config)[0].state, whole.state)


@pytest.mark.in_process
def test_a_sweep_leaves_the_full_size_alone_and_a_proxys_config_repeats_its_trial(tmp_path):
    space, proxies = {"optim.lr": tune.loguniform(1e-3, 1e-1)}, [NARROW | {"train.steps": 9}]
    state = sweep_here(tmp_path / "sweep", space, trials=6, proxies=proxies)
    assert "proxy" not in (tmp_path / "sweep/best/config.yaml").read_text()
    assert state.trials[0].evaluations[-1].scores == finish(configured()).evaluations[-1].scores

    trial = next(trial for trial in state.trials if trial.proxy == 0 and trial.status == "completed")
    train_here(tmp_path / "again", config=tmp_path / f"sweep/trials/{trial.id}/config.yaml")
    history = [row["mse"] for row in rows(tmp_path / "sweep", "history") if row["trial_id"] == trial.id]
    assert [row["mse"] for row in rows(tmp_path / "again", "history")] == history


@pytest.mark.in_process
def test_starting_weights_that_do_not_fit_a_proxy_are_refused_with_a_remedy(tmp_path):
    torch.save(trained(configured()).state.family.state_dict(), file := tmp_path / "start.pt")
    with pytest.raises(InputError, match=r"proxy .*model.width=4.* do not fit.* set train.init_from to null"):
        sweep_here(
            tmp_path / "out", {"optim.lr": tune.uniform(0.1, 1)}, f"train.init_from={file}", proxies=[NARROW]
        )
    assert not (tmp_path / "out").exists()
