import math
import random
import statistics

import numpy as np
import pytest
import torch
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import ConcurrencyLimiter
from ray.tune.search.optuna import OptunaSearch

from raytrain import Sweep, seeds
from raytrain.errors import InputError
from tests.support.curves import fates, job_for, play, reopened
from tests.support.running import TOY

RATES = {"optim.lr": tune.loguniform(1e-4, 1)}
SIX_POINTS = {"optim.lr": tune.choice([0.01, 0.02, 0.04]), "model.width": tune.choice([8, 16])}


def rates(state):
    return [trial.segments[0].params["optim.lr"] for trial in state.trials]


@pytest.mark.parametrize("search", ["gp", "random", "sobol", "tpe", OptunaSearch()])
def test_a_seed_decides_the_draws(search):
    def draws(seed):
        return rates(play(job_for(RATES, {"seed": seed}, trials=12, search=search)))[1:]

    assert draws(1) == draws(1)
    # A model may propose an end of the range under any seed.
    assert set(draws(1)) & set(draws(2)) <= ({1e-4, 1} if search == "gp" else set())


@pytest.mark.parametrize("search", ["gp", "random", "sobol", "grid", "tpe", OptunaSearch()])
def test_twenty_trials_in_a_six_point_space_train_six_and_say_why(search, capsys):
    state = play(job_for(SIX_POINTS, trials=20, search=search), slots=2)
    points = [tuple(trial.segments[0].params.values()) for trial in state.trials]
    assert len(points) == len(set(points)) == 6
    assert "6 trials, not 20" in capsys.readouterr().err


def test_sweeping_the_seed_asks_for_repeats():
    assert len(play(job_for({**SIX_POINTS, "seed": tune.randint(0, 2)}, trials=20)).trials) == 12


def test_a_grid_needs_no_trial_count_and_adds_the_baseline_only_if_that_lies_off_it():
    assert rates(play(job_for({"optim.lr": tune.grid_search([0.1, 0.01])}))) == [0.01, 0.1]
    assert rates(play(job_for({"optim.lr": tune.grid_search([0.1, 0.2])}))) == [0.01, 0.1, 0.2]


def test_a_grid_that_is_continuous_or_huge_is_refused_at_once():
    with pytest.raises(InputError, match=r"optim\.lr is 0\.0001 to 1"):
        job_for(RATES, search="grid")
    with pytest.raises(InputError, match="999,999,999,999 points, over the limit of 1,000,000"):
        job_for({"seed": tune.randint(1, 10**12)}, search="grid")


def test_sobol_puts_one_of_sixteen_draws_in_each_sixteenth_of_a_log_range():
    drawn = rates(play(job_for(RATES, trials=17, search="sobol")))[1:]
    assert sorted(int(4 * (math.log10(rate) + 4)) for rate in drawn) == list(range(16))


@pytest.mark.parametrize("search", ["tpe", OptunaSearch()])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_model_based_search_closes_in_on_the_optimum(search, sign):
    job = job_for(RATES, trials=40, search=search, objective=("mse", "min" if sign > 0 else "max"))
    state = play(job, lambda params, number: sign * (math.log10(params["optim.lr"] / 0.03) ** 2 + 1 / number))
    # Even draws would miss by a median of one decade.
    assert statistics.median(abs(math.log10(rate / 0.03)) for rate in rates(state)[20:]) < 0.55


@pytest.mark.parametrize("search", ["sobol", "tpe", OptunaSearch(), ConcurrencyLimiter(OptunaSearch(), 1)])
def test_added_trials_know_the_earlier_ones(search):
    def job(trials):
        # The default scheduler settles its waiting trials when a sweep ends.
        return job_for(RATES, trials=trials, search=search, scheduler=ASHAScheduler(reduction_factor=3))

    first, longer = play(job(13)), job(17)
    assert fates(play(longer, state=reopened(first, longer))) == fates(play(job(17)))


def test_a_tune_searcher_learns_of_earlier_trials_after_the_range_has_changed():
    first = play(job_for(RATES, trials=9, search=OptunaSearch()))
    job = job_for({"optim.lr": tune.loguniform(1e-6, 10)}, trials=12, search=OptunaSearch())
    study = job.make_queue(reopened(first, job))._full.searcher.searcher._ot_study
    known = {trial.params["optim.lr"]: trial.value for trial in study.trials if trial.value is not None}
    assert known == {trial.segments[0].params["optim.lr"]: trial.objective for trial in first.trials}


def test_a_searcher_that_limits_concurrency_holds_trials_back_and_loses_none():
    state = play(job_for(RATES, trials=9, search=ConcurrencyLimiter(OptunaSearch(), 2)), slots=5)
    under_way = most = 0
    for event, trial_id in state.events:
        under_way += {"add": 1, "end": -1}.get(event, 0) * (trial_id != "t000")
        most = max(most, under_way)
    assert (len(state.trials), most) == (9, 2)
    assert any(trial.status == "stopped" for trial in state.trials)


def test_a_tune_searcher_covers_a_range_inside_a_choice():
    space = {**RATES, "loss_weights.size": tune.choice([0.0, tune.loguniform(0.01, 10)])}
    state = play(job_for(space, trials=12, search=OptunaSearch()))
    weights = {trial.segments[0].params["loss_weights.size"] for trial in state.trials[1:]}
    assert 0 in weights
    assert len(weights) > 3


def test_a_grid_beside_another_kind_of_range_is_drawn_from_with_a_warning(capsys):
    job = job_for({"optim.lr": tune.grid_search([0.1, 0.2]), "model.width": tune.randint(1, 1000)})
    assert (job.spec.search, job.spec.trials) == ("gp", 16)
    assert "grid_search of optim.lr is drawn from like a choice" in capsys.readouterr().err


def test_a_run_leaves_the_callers_generators_alone():
    def draws_after(action):
        seeds.seed_globals(1)
        action()
        return random.random(), np.random.rand(), torch.rand(1)

    assert draws_after(lambda: Sweep(TOY, RATES).run(dry_run=True)) == draws_after(lambda: None)
