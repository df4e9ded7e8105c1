"""The claims that come from the model of the curves hold as often as they should."""

import random
import time
from dataclasses import replace
from statistics import fmean, median

import pytest
from ray import tune

from raytrain.errors import Failure
from raytrain.reporting.lessons import lessons_of, range_text
from raytrain.reporting.verdict import verdict
from tests.reporting import recorded
from tests.reporting.replayed import bowl, replayed, sized

PROXIES = [{"width": 16}]


def best_for(seed):
    rng = random.Random(f"best {seed}")
    return {"x": rng.uniform(0.1, 0.35), "y": rng.uniform(0.1, 0.9)}


def width(good):
    return good.ends[1] - good.ends[0]


@pytest.mark.parametrize(("searcher", "noise"), [("gp", 0.002), ("gp", 0.02), ("random", 0.002)])
def test_a_good_range_holds_the_optimum_and_is_wide_for_a_key_that_does_nothing(searcher, noise):
    sweeps = [replayed(bowl(best_for(n), noise), "xyz", n, trials=24, search=searcher) for n in range(12)]
    found = [(ranges, best_for(n)) for n, state in enumerate(sweeps) if (ranges := lessons_of(state).ranges)]
    assert len(found) >= 10
    assert fmean(r[key].ends[0] <= best[key] <= r[key].ends[1] for r, best in found for key in "xy") >= 0.85
    assert fmean(width(ranges[key]) for ranges, _ in found for key in "xy") < 0.65
    assert sum(width(ranges["z"]) < 0.5 for ranges, _ in found) <= 2
    assert fmean(list(ranges)[-1] == "z" for ranges, _ in found) >= 0.8


def test_pure_noise_gives_no_claim():
    sweeps = [replayed(bowl({}, 0.05), "xyz"[: 1 + n % 3], n, trials=20) for n in range(30)]
    lines = [lessons_of(state).lines(state) for state in sweeps]
    assert (
        sum(each != ["The trials are too few or too noisy to show which values are good."] for each in lines)
        <= 1
    )


def test_the_word_on_more_trials_is_right_more_often_than_not():
    """Twice the trials have helped if they gain 2% of the gap between a task's best and median config."""
    helped = {True: [], False: [], None: []}
    for seed, keys in enumerate(["x", "xy", "uvwxyz", "stuvwxyz"] * 6 + ["stuvwxyz"] * 12):
        rng = random.Random(f"more {seed}")
        curve, state, claims, scores = bowl({key: rng.random() for key in keys}), None, [], []
        median_gap = median(curve({key: rng.random() for key in keys}, 9) for _ in range(99)) - (1 + 0.5 / 9)
        for trials in (16, 32, 64):
            state = replayed(curve, keys, seed, state=state, trials=trials)
            claims.append(lessons_of(state).would_more_help)
            scores.append(state.winner().objective / median_gap)
        for claim, before, after in zip(claims, scores, scores[1:], strict=False):
            helped[claim].append(before - after > 0.02)
    assert len(helped[True]) >= 3 and len(helped[False]) >= 3
    assert fmean(helped[True]) > 0.5 > fmean(helped[False])


def test_listed_conditional_and_switched_off_values_get_their_ranges():
    space = recorded.RATES | {
        "optim.name": tune.choice(["adam", "adamw", "sgd"]),
        "optim.momentum": tune.uniform(0, 0.9),
        "optim.weight_decay": tune.choice([0.0, tune.loguniform(1e-4, 1)]),
    }

    def cost(values):
        penalty = 3 * (values["optim.name"] == "adam") + 3 * (values["optim.weight_decay"] > 0.01)
        return recorded.bowl(values["optim.lr"], 3e-3) + penalty

    state = recorded.recorded(space, cost, 80, only_if={"optim.momentum": {"optim.name": "sgd"}})
    ranges = lessons_of(state).ranges
    assert range_text(ranges["optim.name"]) == "adamw or sgd" and ranges["optim.momentum"].is_everything
    assert ranges["optim.weight_decay"].options == [0.0] and ranges["optim.weight_decay"].ends[1] < 0.05
    assert 3e-4 < ranges["optim.lr"].ends[0] < 3e-3 < ranges["optim.lr"].ends[1] < 3e-2


def test_a_leader_that_failed_by_chance_moves_no_range():
    state = recorded.recorded(recorded.RATES, recorded.by_rate, 24)
    before, unlucky = lessons_of(state).ranges["optim.lr"].ends, state.ranking()[1]
    unlucky.status, unlucky.failure = "failed", Failure("the disk is full")
    assert lessons_of(state).ranges["optim.lr"].ends == pytest.approx(before, rel=0.4)


def with_proxy(seed, shift, noise=0.002, trials=64):
    best = best_for(seed)
    curve = sized(bowl(best | {"x": best["x"] + shift}, noise), bowl(best, noise))
    return replayed(curve, "xyz", seed, PROXIES, trials=trials)


def test_a_proxy_is_said_to_mislead_only_if_it_does():
    wrong = [lessons_of(with_proxy(seed, 0.6)).misled for seed in range(6)]
    assert sum(map(bool, wrong)) >= 4
    assert all(
        line.startswith("The proxy width=16 has misled: it favours x") for each in wrong for line in each
    )
    honest = [
        with_proxy(seed, shift, noise, 50) for seed in range(4) for shift, noise in [(0, 0.03), (0.05, 0.002)]
    ]
    assert not any(lessons_of(state).misled for state in honest)


def test_three_full_trials_are_too_few_to_blame_a_proxy():
    state = with_proxy(0, 0.6)
    kept = {trial.id for trial in [state.winner(), *state.at_size()[:2]]}
    state.trials = [trial for trial in state.trials if trial.proxy == 0 or trial.id in kept]
    assert not any("misled" in line or "Good ranges" in line for line in verdict(state))


def test_ten_thousand_trials_are_quick():
    state = recorded.recorded(recorded.SPACE, recorded.by_rate, 500, stop=True)
    state.trials += [replace(t, id=f"{t.id}-{n}", is_baseline=False) for n in range(19) for t in state.trials]
    lessons_of(state)
    started = time.process_time()
    assert lessons_of(state).ranges and time.process_time() - started < 1.5
