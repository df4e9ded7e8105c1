"""What the default search learns of early scores, of costs and of proxies, on made-up curves."""

import math
from collections import Counter
from statistics import fmean, median

import numpy as np
import pytest
from ray import tune

from benchmarks import search
from benchmarks.replay import CurveScript, CurveTrainable, replay
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.search.curve_model.costs import doublings
from raytrain.search.space import Space
from raytrain.state.objective import Objective
from raytrain.state.sweep_state import SweepState
from raytrain.stopping import StopCondition
from tests.support.curves import fates, play, reopened

PROXY = [{"size": 0.05}]


def job_of(keys, seed=0, proxies=(), seconds=lambda values: 60 * values.get("size", 1), length=0, **flags):
    """With a length, it is a script that reports so often."""
    baseline = dict.fromkeys(keys, 0.1) | {"seed": seed, "size": 1}
    script = CurveScript(baseline, Objective("cost", "min", score="last"), lambda params: length)
    trainable = script if length else CurveTrainable(baseline, search._RUN)
    trainable.seconds_of = seconds
    space = Space(trainable, {key: tune.uniform(0, 1) for key in keys}, proxies=proxies)
    return plan_sweep(space, Request(**flags))


def trainings(state):
    return sum(trial.worker_seconds for trial in state.trials) / state.baseline.worker_seconds


def bowl(values, number, best=0.8):
    return sum((values[key] - best) ** 2 for key in "xyz" if key in values) + 0.2 / number


def sized(best):
    """A proxy scores better than the full size, so a mix-up of the two would show."""
    return lambda values, n: bowl(values, n, best) - 1 if values["size"] < 1 else bowl(values, n)


def test_a_slow_starter_is_found_where_curves_cross():
    def crossing(values, number):
        lag = 0.8 * math.exp(-3 * number / (2 + 5 * values["w"]))
        return 0.4 - 0.2 * values["w"] + lag + 0.1 * (values["x"] - 0.3) ** 2

    assert median(replay(job_of("wx", seed), crossing).ranking()[0].objective for seed in range(9)) < 0.23


def test_few_trials_go_on_where_early_scores_hold():
    states = [replay(job_of("xyz", seed, trials=32), bowl) for seed in range(4)]
    assert fmean(len(trial.evaluations) == 1 for state in states for trial in state.trials) > 0.6


def test_a_key_that_only_costs_is_kept_cheap():
    def dearness(seconds):
        states = [replay(job_of("xyw", seed, seconds=seconds, trials=30), bowl) for seed in range(6)]
        return fmean(trial.segments[0].params["w"] for state in states for trial in state.trials[8:])

    assert dearness(lambda values: 30 ** values["w"]) < dearness(lambda values: 1) - 0.15


def test_the_noise_of_the_clock_is_no_cost_of_a_key():
    rng = np.random.default_rng(0)
    for count in [*range(1, 60), 200]:
        features = rng.random((count, 6))
        assert not doublings(features, 60 * rng.lognormal(0, 0.1, count)).any()
        assert not doublings(features, 0.01 * rng.lognormal(0, 1, count)).any()
    seconds = 60 * 2 ** (3 * features[:, 1] - 2 * features[:, 4]) * rng.lognormal(0, 0.1, count)
    assert doublings(features, seconds).tolist() == [0, 3, 0, 0, -2, 0]


@pytest.mark.parametrize("slots", [1, 4, 32])
@pytest.mark.parametrize("length", [0, 1, 9], ids=["family", "final-score", "script"])
def test_most_trials_are_proxies_and_the_full_size_begins_with_their_best(slots, length):
    state = replay(job_of("xyz", proxies=PROXY, length=length, trials=64), sized(0.8), slots=slots)
    assert len(state.trials) == 64 and len(state.at_size(0)) > 32
    first = state.at_size()[1].segments[0].params
    assert first in [trial.segments[0].params for trial in state.at_size(0)]
    winner = state.ranking()[0]
    assert winner.proxy is None and bowl(winner.segments[0].params, math.inf) < (0.03 if slots < 32 else 0.1)


@pytest.mark.parametrize("cost", [0.01, 0.05, 0.1, 0.25])
def test_by_default_proxies_cost_less_than_a_sweep_without_them(cost):
    state = replay(job_of("xyz", proxies=[{"size": cost}], length=1), sized(0.8))
    assert trainings(state) < len(replay(job_of("xyz", length=1), bowl).trials)
    assert state.at_size()[1].segments[0].params in [trial.segments[0].params for trial in state.at_size(0)]


def test_equal_trials_of_a_script_are_drawn_alike_at_any_speed():
    for seed in range(3):
        slow, quick = (job_of("xyz", seed, seconds=lambda _, s=s: s, length=9) for s in (60, 0.01))
        assert fates(replay(slow, bowl)) == fates(replay(quick, bowl))


@pytest.mark.parametrize("length", [0, 1])
def test_a_misleading_proxy_is_corrected_and_then_left(length):
    good, wrong = (replay(job_of("xy", proxies=PROXY, length=length), sized(best)) for best in (0.8, 0.2))
    assert bowl(wrong.ranking()[0].segments[0].params, math.inf) < 0.05
    assert len(wrong.at_size(0)) <= len(good.at_size(0))


def test_a_proxy_that_is_not_cheap_gets_few_trials():
    state = replay(job_of("xy", proxies=[{"size": 0.9}], length=1, trials=30), sized(0.8))
    assert len(state.at_size(0)) < 7


@pytest.mark.parametrize("trials", [2, 3, 5])
def test_the_smallest_sweep_tries_something_at_full_size(trials):
    sizes = Counter(t.proxy for t in replay(job_of("xy", proxies=PROXY, trials=trials), sized(0.8)).trials)
    assert sizes[None] >= 2 and sizes.total() == trials


def test_the_proxies_leave_most_of_a_time_budget_to_the_full_size(monkeypatch):
    job = job_of("xy", proxies=PROXY, trials=999, train_baseline=False)
    state = SweepState("test", job.spec)
    monkeypatch.setattr(
        StopCondition, "seconds_left", lambda _: 700 - sum(t.worker_seconds for t in state.trials)
    )
    play(job, sized(0.8), state, evaluations=110)
    assert sum(trial.worker_seconds for trial in state.at_size(0)) < 700 / 2 and state.ranking()


def test_a_sweep_with_proxies_that_is_killed_again_and_again_makes_the_same_choices():
    job = job_of("xy", proxies=[{"size": 0.1}, {"size": 0.3}], trials=36)
    state = play(job, sized(0.7), evaluations=9)
    while state.status != "finished":
        state = play(job, sized(0.7), reopened(state, job), evaluations=9)
    assert fates(state) == fates(play(job, sized(0.7))) and all(map(state.at_size, [0, 1, None]))
