import math
import random
import statistics

import pytest
from ray import tune

from raytrain.search.searchers.zoom import curve_ranks
from tests.support.curves import bowl, job_for, play

RATES = {"optim.lr": tune.loguniform(1e-4, 1)}


def drawn(state, key="optim.lr"):
    return [trial.segments[0].params.get(key) for trial in state.trials[1:]]


@pytest.mark.parametrize("seed", range(20))
def test_a_rank_counts_the_trials_that_lead_at_the_last_common_evaluation(seed):
    rng = random.Random(seed)
    curves = [[rng.choice([1, 2, 3, 4, math.inf]) for _ in range(rng.randint(1, 4))] for _ in range(12)]

    def leads(one, other):
        last = min(len(one), len(other)) - 1
        return one[last] < other[last]

    assert list(curve_ranks(curves)) == [1 + sum(leads(other, own) for other in curves) for own in curves]


def test_a_trial_without_a_score_ranks_in_the_middle():
    assert list(curve_ranks([[1], [], [2], [3], [4], [5]])) == [1, 4, 2, 3, 4, 5]


def test_it_comes_closer_to_the_optimum_than_an_even_spread():
    space = {**RATES, "optim.eps": tune.loguniform(1e-9, 1e-5)}

    def curve(params, number):
        return bowl(params, number) + math.log10(params["optim.eps"] / 8e-7) ** 2

    def miss(search):
        jobs = [job_for(space, {"seed": seed}, trials=24, search=search) for seed in range(7)]
        return statistics.median(play(job, curve, slots=2).ranking()[0].objective - 1 / 9 for job in jobs)

    assert miss("zoom") < miss("sobol") / 2


@pytest.mark.parametrize("sign", [1, -1])
def test_most_trials_go_near_the_optimum(sign):
    job = job_for(RATES, search="zoom", trials=40, objective=("mse", "min" if sign > 0 else "max"))
    rates = drawn(play(job, lambda params, number: sign * bowl(params, number)))
    # Even draws would put half within a decade.
    assert sum(abs(math.log10(rate / 0.03)) < 1 for rate in rates) > 0.6 * len(rates)


def test_no_region_is_given_up():
    decades = sorted(math.log10(rate) for rate in drawn(play(job_for(RATES, search="zoom", trials=60))))
    assert max(b - a for a, b in zip([-4, *decades], [*decades, 0], strict=True)) < 0.4


@pytest.mark.parametrize("scheduler", ["hyperband", "pbt"])
def test_with_no_results_to_learn_from_it_is_sobol(scheduler):
    zoom, sobol = (job_for(RATES, trials=9, scheduler=scheduler, search=name) for name in ("zoom", "sobol"))
    assert drawn(play(zoom)) == drawn(play(sobol))


def test_it_follows_conditions_and_choices_with_the_baseline_out_of_range():
    space = {
        "optim.lr": tune.loguniform(0.02, 1),
        "optim.name": tune.choice(["adamw", "sgd"]),
        "optim.momentum": tune.uniform(0.1, 0.9),
        "loss_weights.size": tune.choice([0.0, tune.loguniform(2, 20)]),
    }

    def curve(params, number):
        return bowl(params, number) + 9 * (params["optim.name"] == "sgd")

    state = play(job_for(space, trials=40, only_if={"optim.momentum": {"optim.name": "sgd"}}), curve, slots=3)
    names = drawn(state, "optim.name")
    assert names[10:].count("adamw") > 2 * names[10:].count("sgd")
    assert [momentum is None for momentum in drawn(state, "optim.momentum")] == [n == "adamw" for n in names]
