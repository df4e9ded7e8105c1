import itertools
import math

import pytest
from ray import tune

from raytrain.errors import Failure
from raytrain.reporting.advice.next_space import next_space
from raytrain.reporting.advice.rules import advise, why_no_advice
from raytrain.reporting.equal_training import comparisons
from raytrain.state.trial import ConfigSegment
from tests.reporting.recorded import RATES, bowl, by_rate, cut_short, recorded

DECAYS = RATES | {"ema.decay": tune.choice([0.3, 0.5, 0.7])}
TWO_KEYS = RATES | {"optim.weight_decay": tune.loguniform(1e-5, 1e-1)}


def best_rate(rate):
    return lambda values: bowl(values["optim.lr"], rate)


def diverging_above(limit, rate=3e-3):
    return lambda values: None if values["optim.lr"] > limit else bowl(values["optim.lr"], rate)


def codes(state, kind):
    return {piece.key: piece.code for piece in advise(state) if piece.kind == kind}


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize(
    ("rate", "expected"),
    [
        (1.0, "tune.loguniform(0.001, 1.0)"),
        (1e-5, "tune.loguniform(1e-05, 0.01)"),
        (3e-3, None),
        (1.3e-2, None),
    ],
)
def test_a_range_moves_only_if_the_best_value_is_at_its_edge(rate, expected, mode, stop):
    state = recorded(RATES, best_rate(rate), stop=stop, mode=mode)
    assert codes(state, "edge") == ({"optim.lr": expected} if expected else {})


def test_five_trials_are_too_few_for_an_edge():
    assert advise(recorded(RATES, best_rate(1.0), 5)) == []


def test_a_lucky_winner_at_the_edge_is_no_trend():
    state = recorded(
        RATES, lambda values: -5 if values["optim.lr"] > 0.07 else bowl(values["optim.lr"], 1e-3)
    )
    assert state.winner().segments[0].params["optim.lr"] > 0.07
    assert advise(state) == []


@pytest.mark.parametrize("is_baseline_done", [True, False])
def test_a_rate_that_only_starts_fast_does_not_move_the_range(is_baseline_done):
    def head_start(values):
        return 3 * math.log10(values["optim.lr"])

    winners = []
    for seed in range(40):
        state = recorded(RATES, best_rate(2e-2), 32, stop=True, seed=seed, head_start=head_start)
        if not is_baseline_done:
            cut_short(state.baseline, 2)
        winners.append(state.winner().segments[0].params["optim.lr"])
        assert codes(state, "edge") == {}
    # The scheduler has led some of these sweeps into the outer 15% of the range.
    assert max(winners) > 10**-1.45


def test_a_true_edge_is_found_while_the_baseline_is_unfinished():
    state = recorded(RATES, best_rate(1.0), 32, stop=True)
    cut_short(state.baseline, 2)
    assert codes(state, "edge") == {"optim.lr": "tune.loguniform(0.001, 1.0)"}


def test_a_higher_rate_is_not_advised_next_to_a_nan():
    state = recorded(RATES, best_rate(1.0))
    state.winner().reset_steps = [5]
    assert advise(state) == []


@pytest.mark.parametrize(
    ("key", "domain", "sign", "expected"),
    [
        ("optim.momentum", tune.uniform(0.5, 0.99), 1, "tune.uniform(0.74, 0.9977)"),
        ("optim.momentum", tune.uniform(0.0, 0.9), -1, None),
        ("model.dropout", tune.uniform(0.2, 0.8), 1, "tune.uniform(0.5, 0.95)"),
        ("model.dropout", tune.uniform(0.0, 0.5), -1, None),
        ("model.width", tune.randint(4, 21), 1, "tune.randint(12, 29)"),
        ("model.width", tune.qrandint(8, 64, 8), 1, "tune.qrandint(32, 96, 8)"),
        ("model.width", tune.choice([16, 32, 64]), 1, "tune.choice([16, 32, 64, 128])"),
        ("model.width", tune.choice([16, 64]), 1, None),
        ("train.batch_size", tune.choice([1, 2, 4]), -1, None),
        (
            "optim.clip_norm",
            tune.choice([None, tune.uniform(1, 3)]),
            1,
            "tune.choice([None, tune.uniform(2.0, 4.0)])",
        ),
        ("optim.models.head.lr", tune.loguniform(0.1, 1), 1, "tune.loguniform(0.32, 3.2)"),
        ("ema.decay", tune.uniform(0.9, 0.999), 1, "tune.uniform(0.99, 0.9999)"),
        ("seed", tune.randint(0, 100), 1, None),
    ],
)
def test_a_revised_range_holds_only_valid_values(key, domain, sign, expected):
    def cost(values):
        return -sign * values[key] if isinstance(values[key], int | float) else 0

    state = recorded({key: domain}, cost, 24, noise=0, track_decays=False)
    assert codes(state, "edge") == ({key: expected} if expected else {})


def test_a_range_that_borders_on_off_is_not_lowered():
    space = {"loss_weights.size": tune.choice([0.0, tune.loguniform(0.01, 10)])}
    state = recorded(space, lambda values: bowl(values["loss_weights.size"] or 1, 1e-3), 32)
    assert advise(state) == []


@pytest.mark.parametrize(
    ("best", "expected"),
    [(0.9, [0.3, 0.5, 0.7, 0.9]), (0.5, None), (0.0, None), (0.25, [0.12, 0.3, 0.5, 0.7])],
)
def test_a_decay_is_added_only_beyond_the_one_that_trials_agree_on(best, expected):
    state = recorded(DECAYS, best_rate(3e-3), by_decay=lambda decay: abs((decay or 0) - best))
    assert codes(state, "edge") == ({"ema.decay": f"tune.choice({expected})"} if expected else {})


def test_no_higher_decay_is_advised_if_the_warm_up_would_hide_it():
    space = RATES | {"ema.decay": tune.choice([0.5, 0.9])}
    for warmup in (True, False):
        state = recorded(
            space, best_rate(3e-3), by_decay=lambda d: -(d or 0), overrides={"ema.warmup": warmup}
        )
        assert bool(advise(state)) != warmup


@pytest.mark.parametrize("stop", [False, True])
def test_the_range_ends_below_the_onset_of_divergence(stop):
    (advice,) = advise(recorded(RATES, diverging_above(0.02), stop=stop))
    assert advice.text.startswith("Divergence starts at about optim.lr=0.0316: 3 of the 3 trials")
    assert advice.code == "tune.loguniform(0.0001, 0.02)"


def test_a_trial_stopped_before_the_others_diverged_does_not_vouch_for_its_rate():
    state = recorded(RATES, diverging_above(0.02))
    by_rate = sorted(state.trials, key=lambda trial: trial.segments[0].params["optim.lr"])
    for trial in by_rate[-3:]:
        trial.step, trial.reset_steps = 21, [20]
    cut_short(by_rate[-4], 1)
    by_rate[-4].status = "stopped"
    assert codes(state, "divergence") == {"optim.lr": "tune.loguniform(0.0001, 0.0126)"}


def test_listed_rates_lose_those_that_diverge():
    state = recorded({"optim.lr": tune.choice([0.001, 0.01, 0.1])}, diverging_above(0.05))
    assert codes(state, "divergence") == {"optim.lr": "tune.choice([0.001, 0.01])"}


def test_divergence_that_is_single_scattered_or_everywhere_is_not_blamed_on_the_rate():
    count = itertools.count(1)
    for cost in (diverging_above(0.07), lambda values: 0 if next(count) % 3 else None, lambda values: None):
        assert codes(recorded(RATES, cost), "divergence") == {}


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        (lambda share: 1 / share, {"train.steps": "72"}),
        (lambda share: 0.001 / share, {}),
        (lambda share: (share - 0.6) ** 2, {}),
        (lambda share: 0.1 * share * (share < 1), {}),
    ],
    ids=["falling", "flat", "overfitting", "one lucky evaluation"],
)
def test_longer_training_is_advised_only_while_the_winner_improves(curve, expected):
    assert codes(recorded(RATES, best_rate(3e-3), curve=curve, noise=0), "still improving") == expected


def test_a_populations_values_get_no_credit():
    state = recorded(RATES, best_rate(1.0))
    state.trials[1].segments.append(ConfigSegment({"optim.lr": 0.01}, {}, 36, "t002"))
    assert advise(state) == []


def test_noise_seldom_brings_advice():
    advised = [advise(recorded(TWO_KEYS, lambda values: 0, stop=True, seed=seed)) for seed in range(60)]
    assert sum(map(bool, advised)) <= 3


def test_stopped_trials_are_compared_with_the_others_at_their_step():
    state = recorded(RATES, lambda values: 0, stop=True, curve=lambda share: 1 / share)
    early, late = comparisons(state)
    assert (early.when, len(early.points), {p.evaluation.step for p in early.points}) == (
        "by step 4",
        16,
        {4},
    )
    assert [point.trial for point in late.points] == [t for t in state.trials if t.status == "completed"]


def test_there_is_no_advice_before_the_end():
    state = recorded(RATES, by_rate, 40)
    assert advise(state)
    for state.status in ("running", "interrupted"):
        assert advise(state) == [] and "once the sweep has ended" in why_no_advice(state)


def failing(space, fails, trials, message=lambda values: "RuntimeError: it broke"):
    state = recorded(RATES | space, lambda values: 0, trials)
    for trial in state.trials:
        if fails(values := trial.segments[0].params):
            cut_short(trial, 0)
            trial.status, trial.weights, trial.failure = "failed", None, Failure(message(values))
    return state, {piece.key: piece.code for piece in advise(state) if piece.kind == "failure"}


def test_values_on_which_every_trial_failed_leave_the_space():
    space = {"model.width": tune.choice([4, 8, 16, 32]), "optim.name": tune.choice(["adam", "sgd"])}
    state, found = failing(space, lambda values: values["model.width"] > 8, 13)
    assert found == {"model.width": "tune.choice([4, 8])"}
    assert "'model.width': tune.choice([4, 8])," in next_space(state, advise(state))
    space = {"optim.weight_decay": tune.choice([0.0, tune.loguniform(0.01, 1)])}
    _, found = failing(space, lambda values: values["optim.weight_decay"] == 0, 9)
    assert found == {"optim.weight_decay": "tune.loguniform(0.01, 1.0)"}


def test_one_failure_is_blamed_on_a_value_only_if_its_message_names_that_text():
    space = {"optim.name": tune.choice(["adam", "adamw", "sgd"])}
    found = [
        failing(space, lambda values: values["optim.name"] == "sgd", 4, lambda values, text=text: text)[1]
        for text in ("it broke", "sgd is unknown")
    ]
    assert found == [{}, {"optim.name": "tune.choice(['adam', 'adamw'])"}]
    space = {"model.width": tune.choice([1, 16, 32])}
    assert (
        failing(space, lambda values: values["model.width"] == 1, 4, lambda values: "exit status 1")[1] == {}
    )


def test_a_trial_that_was_stopped_before_it_could_fail_clears_no_value():
    state, _ = failing({"model.width": tune.choice([4, 16])}, lambda values: False, 9)
    wide = [trial for trial in state.trials if trial.segments[0].params["model.width"] == 16]
    for trial, status in zip(wide[-4:], ["failed", "failed", "stopped", "stopped"], strict=True):
        cut_short(trial, 1)
        trial.status, trial.failure = status, Failure("out of memory") if status == "failed" else None
    state.trials = [trial for trial in state.trials if trial not in wide[:-4]]
    assert [piece.code for piece in advise(state) if piece.kind == "failure"] == ["tune.choice([4])"]


def test_failures_above_divergence_do_not_raise_the_limit():
    state = recorded(RATES, lambda values: None if values["optim.lr"] > 0.012 else 0, 30)
    for trial in state.trials:
        if trial.segments[0].params["optim.lr"] > 0.05:
            trial.status = "failed"
    (piece,) = (piece for piece in advise(state) if piece.key == "optim.lr")
    assert float(piece.action.split()[-1].rstrip(".")) <= 0.012


def test_a_range_ends_where_failures_begin_and_scattered_ones_move_nothing():
    _, found = failing({"model.width": tune.randint(1, 101)}, lambda values: values["model.width"] > 70, 21)
    assert found == {"model.width": "tune.randint(1, 69)"}
    assert failing({}, lambda values: round(values["optim.lr"] * 1e7) % 4 == 1, 21)[1] == {}
