from importlib.metadata import version

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from ray import tune

from raytrain.errors import InputError
from raytrain.search.dimensions import dimension_of
from tests.support.curves import job_for, play
from tests.support.running import ROOT

RATES = {"optim.lr": tune.loguniform(1e-4, 1)}
DOMAINS = [
    tune.uniform(-2, 3),
    tune.uniform(1000, 1000.001),
    tune.loguniform(1e-9, 1e-2),
    tune.quniform(0.1, 0.9, 0.1),
    tune.qloguniform(1e-3, 1, 1e-3),
    tune.randint(-3, 4),
    tune.qrandint(8, 64, 8),
    tune.lograndint(1, 1000),
    tune.qlograndint(4, 256, 4),
    tune.randn(2, 3),
    tune.choice(["a", None, [1, 2]]),
    tune.choice([0.0, tune.loguniform(0.1, 10)]),
]


def configs(job):
    state = play(job, lambda params, number: 1.0)
    return [state.config_of(trial.segments[0]) for trial in state.trials]


@given(st.sampled_from(DOMAINS), st.floats(0, 1))
def test_every_value_is_in_range_and_maps_back_to_itself(domain, unit):
    dimension = dimension_of("key", domain)
    value = dimension.at(unit)
    again = dimension.at(dimension.position(value))
    assert again == (pytest.approx(value, rel=1e-5) if isinstance(value, float) else value)


@pytest.mark.parametrize("domain", DOMAINS)
def test_a_dimensions_code_gives_the_same_dimension(domain):
    dimension = dimension_of("key", domain)
    assert dimension_of("key", eval(dimension.axis().code, {"tune": tune})) == dimension


@pytest.mark.parametrize(
    ("domain", "values"),
    [
        (tune.randint(1, 4), [1, 2, 3]),
        (tune.qrandint(8, 24, 8), [8, 16, 24]),
        (tune.quniform(0.1, 0.3, 0.1), [0.1, 0.2, 0.3]),
    ],
)
def test_discrete_ranges_have_tunes_ends_and_equal_odds(domain, values):
    dimension = dimension_of("key", domain)
    drawn = [dimension.at((n + 0.5) / 30) for n in range(30)]
    assert drawn == [value for value in values for _ in range(10)]
    assert list(dimension.points()) == values
    assert type(drawn[0]) is type(values[0])


def test_a_range_of_decays_becomes_points_even_in_the_log_of_the_window():
    job = job_for({"ema.decay": tune.uniform(0.9, 0.999), **RATES}, trials=2)
    assert job.space.decays == [0.9, 0.9684, 0.99, 0.99684, 0.999]
    baseline, other = configs(job)
    assert other["ema"]["decay"] == job.space.decays
    assert baseline["ema"]["decay"] == [0.5, *job.space.decays]


def test_a_space_of_decays_alone_costs_one_trial():
    assert len(configs(job_for({"ema.decay": tune.choice([0.3, 0.6])}))) == 1


def test_the_decay_can_be_an_ordinary_dimension():
    job = job_for({"ema.decay": tune.choice([0.3, 0.6])}, track_decays=False)
    assert sorted(config["ema"]["decay"] for config in configs(job)[1:]) == [0.3, 0.6]


def test_sweeping_one_nested_key_keeps_its_siblings():
    space = {"model": {"width": tune.choice([4])}, "optim.models.head.lr": tune.choice([0.5])}
    job = job_for(space, {"model.dropout": 0.25, "optim.models.head.eps": 0.125})
    swept = configs(job)[1]
    assert (swept["model"]["width"], swept["model"]["dropout"]) == (4, 0.25)
    assert swept["optim"]["models"] == {"head": {"eps": 0.125, "lr": 0.5}}
    assert job.space.baseline().params == {"model.width": 8, "optim.models.head.lr": 0.01}


def test_an_override_pins_a_swept_key_in_every_trial():
    job = job_for({**RATES, "model.width": tune.choice([4, 16])}, {"optim.lr": 0.5})
    assert list(job.spec.space) == ["model.width"]
    assert [config["optim"]["lr"] for config in configs(job)] == [0.5] * 3


def test_derived_values_follow_the_swept_ones():
    register = (
        OmegaConf.register_new_resolver if version("omegaconf") < "2.4" else OmegaConf.register_resolver
    )
    register("tenth", lambda value: value / 10, replace=True)
    space = {
        **RATES,
        "optim.weight_decay": "${tenth:${optim.lr}}",
        "optim.eps": tune.sample_from(lambda config: config["optim.lr"] / 100),
        "optim.clip_norm": tune.sample_from(lambda spec: spec.config.optim.eps * 2),
    }
    for optim in (config["optim"] for config in configs(job_for(space, trials=5))[1:]):
        assert (optim["weight_decay"], optim["eps"]) == (optim["lr"] / 10, optim["lr"] / 100)
        assert optim["clip_norm"] == optim["eps"] * 2


def test_an_inactive_parameter_is_left_out_and_causes_no_repeats():
    space = {"optim.name": tune.choice(["sgd", "adam"]), "optim.momentum": tune.choice([0.5, 0.9])}
    state = play(
        job_for(space, only_if={"optim.momentum": {"optim.name": "sgd"}}), lambda params, number: 1.0
    )
    assert sorted(tuple(trial.segments[0].params.values()) for trial in state.trials) == [
        ("adam",),
        ("adamw",),
        ("sgd", 0.5),
        ("sgd", 0.9),
    ]


def test_a_loss_weight_is_off_or_log_scaled():
    job = job_for(
        {"loss_weights.size": tune.choice([0.0, tune.loguniform(0.01, 100)]), **RATES},
        trials=17,
        search="sobol",
    )
    weights = [config["loss_weights"]["size"] for config in configs(job)[1:]]
    assert (weights.count(0), sum(0 < w < 1 for w in weights), sum(w > 1 for w in weights)) == (8, 4, 4)


def test_a_combination_that_the_config_refuses_fails_that_trial_alone():
    space = {
        "optim.schedule.warmup": tune.grid_search([2, 20]),
        "optim.schedule.period": tune.grid_search([10, 30]),
    }
    state = play(job_for(space, {"optim.schedule.name": "cosine"}), lambda params, number: 1.0)
    (failed,) = (trial for trial in state.trials if trial.status == "failed")
    assert "warmup must be shorter" in failed.failure.message
    assert len(state.ranking()) == 4


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        ({"optim.lrr": tune.uniform(0.1, 1)}, {}, "unknown key 'optim.lrr': did you mean 'optim.lr'"),
        ({"optim.lr": tune.uniform(0, 1)}, {}, "optim.lr must be above 0"),
        ({"optim.lr": tune.uniform(1, 0.1)}, {}, "optim.lr: the range is reversed"),
        ({"optim.lr": [0.1, 0.2]}, {}, "optim.lr must be a number"),
        ({"model.width": tune.uniform(4, 8)}, {}, "model.width must be a whole number"),
        ({"ema.decay": tune.choice([0.9, 1])}, {}, "ema.decay must be .* below 1"),
        ({"loss_weights.sise": tune.uniform(0, 1)}, {}, "did you mean 'loss_weights.size'"),
        ({"optim.models.haed.lr": tune.uniform(0.1, 1)}, {}, "did you mean 'head'"),
        ({"scaling.workers": tune.choice([1, 2])}, {}, "scaling.workers cannot be swept"),
        ({"optim": {"lr": tune.choice([1])}, **RATES}, {}, "optim.lr twice"),
        (RATES, {"only_if": {"optim.lr": {"optim.nmae": "sgd"}}}, "'optim.nmae', which is neither"),
        (RATES, {"only_if": {"optim.eps": {"optim.lr": 1}}}, "'optim.eps' is not swept"),
        (RATES, {"objective": ("mes", "min")}, "did you mean 'mse'"),
        (RATES, {"objective": ("mse", "minimise")}, "mode must be min or max, got 'minimise'"),
        (RATES, {"trials": 0}, "trials must be a whole number above 0"),
    ],
)
def test_a_bad_space_is_refused_by_name(space, options, message):
    with pytest.raises(InputError, match=message):
        job_for(space, **options)


def test_an_objective_that_a_swept_weight_scales_is_refused_with_a_usable_one(tmp_path):
    (tmp_path / "weighted.py").write_text(f"""
from pathlib import Path
from raytrain.model.importing import import_file

class Weighted(import_file(Path({str(ROOT / "tests/support/toy.py")!r})).Toy):
    objective = ("total", "min")

    def __init__(self, config, train):
        super().__init__(config, train)
        self.weight = config.loss_weights.get("size", 0)

    def evaluate(self, data, rng):
        terms = super().evaluate(data, rng)
        return {{"mse": terms["mse"], "total": terms["mse"] + self.weight * terms["size"]}}
""")
    space, family = (
        {"loss_weights.size": tune.loguniform(0.01, 1)},
        {"family": f"{tmp_path}/weighted.py:Weighted"},
    )
    with pytest.raises(InputError, match=r"'total' is scaled by loss_weights.size.*use 'mse'"):
        job_for(space, family)
    with pytest.raises(InputError, match="is scaled by"):
        job_for({**RATES, "loss_weights.size": "${optim.lr}"}, family)
    assert job_for(space, family, objective=("mse", "min")).spec.objective.metric == "mse"
    assert job_for(RATES, family).spec.objective.metric == "total"


def test_a_function_reads_this_trials_interpolated_values():
    space = {
        **RATES,
        "optim.eps": "${optim.lr}",
        "optim.clip_norm": tune.sample_from(lambda c: c["optim.eps"] * 2),
    }
    assert all(c["optim"]["clip_norm"] == c["optim"]["lr"] * 2 for c in configs(job_for(space, trials=4))[1:])


def test_a_value_that_is_not_known_in_time_is_refused_and_not_taken_from_the_baseline():
    reader, read = tune.sample_from(lambda config: config["optim.lr"]), tune.sample_from(lambda: 0.5)
    with pytest.raises(InputError, match=r"optim\.eps reads optim\.lr, which must come before"):
        job_for({"optim.eps": reader, "optim.lr": read})
    with pytest.raises(InputError, match="follows from other keys"):
        job_for(
            {"optim.lr": read, "optim.eps": tune.uniform(0.1, 1)}, only_if={"optim.eps": {"optim.lr": 0.5}}
        )


def test_a_function_that_raises_for_one_draw_fails_that_trial_alone():
    space = {
        "model.width": tune.grid_search([2, 3, 4]),
        "optim.lr": tune.sample_from(lambda c: 1 / (c["model.width"] - 2)),
    }
    state = play(job_for(space), lambda params, number: 1.0)
    assert [trial.status for trial in state.trials] == ["completed", "failed", "completed", "completed"]


def test_the_baseline_has_a_value_for_a_choice_among_sections():
    job = job_for({"nan": tune.choice([{"policy": "skip"}, {"policy": "stop"}])})
    assert job.space.baseline().params == {"nan": {"policy": "rollback", "max_resets": 3}}


def test_a_models_own_rate_that_equals_the_shared_one_does_not_repeat_the_baseline():
    state = play(job_for({"optim.models.head.lr": tune.grid_search([0.01, 0.1, 0.2])}), lambda *_: 1.0)
    assert [trial.segments[0].params["optim.models.head.lr"] for trial in state.trials] == [0.01, 0.1, 0.2]
