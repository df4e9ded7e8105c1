"""The parts of the model behind the default search."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune
from scipy import integrate, optimize, stats

from raytrain.search.curve_model.curves import Curve, most_telling, rungs_for, scored
from raytrain.search.curve_model.features import Features
from raytrain.search.curve_model.gaussian_process import (
    GaussianProcess,
    Observations,
    Points,
    fitted_parameters,
    prior_parameters,
)
from raytrain.search.curve_model.proposals import log_improvement
from raytrain.state.objective import Constraint, Objective
from raytrain.state.trial import Evaluation
from tests.support.curves import job_for

MIXED = {
    "optim.lr": tune.loguniform(1e-4, 1),
    "optim.name": tune.choice(["adamw", "sgd", "adam"]),
    "optim.momentum": tune.uniform(0.5, 0.95),
    "model.width": tune.choice([32, 8, 16]),
    "model.items": tune.lograndint(20, 50),
    "loss_weights.size": tune.choice([0.0, tune.loguniform(0.01, 1)]),
}


@pytest.fixture(scope="module")
def space():
    return job_for(MIXED, only_if={"optim.momentum": {"optim.name": "sgd"}}).space


def observed(count=30):
    """Only the first of three keys matters, and the last has two features."""
    rng = np.random.default_rng(0)
    trials = Points(
        rng.random((count, 4)), np.arange(4) < 2, rng.normal(size=(count, 2)) / 10, np.zeros(count)
    )
    owners = np.r_[np.arange(count), np.arange(count // 2)]
    times = np.r_[np.zeros(count), np.ones(count // 2)]
    scores = np.sin(5 * trials.features[owners, 0]) - times
    return Observations(trials, np.array([0, 1, 2, 2]), owners, times, scores)


def test_the_gradient_is_that_of_the_likelihood():
    seen, at = observed(), prior_parameters(3)[0] + np.linspace(-0.5, 0.5, 9)
    expected = optimize.approx_fprime(at, lambda logs: GaussianProcess(seen, logs).surprise()[0], 1e-6)
    assert GaussianProcess(seen, at).surprise()[1] == pytest.approx(expected, rel=1e-3, abs=1e-4)


def test_the_fit_finds_the_key_that_matters_and_forecasts_unfinished_trials():
    seen = observed()
    process = GaussianProcess(seen, fitted_parameters(seen, *prior_parameters(3)))
    assert process.lengths[0] < min(process.lengths[1:]) / 4
    means, deviations = process.of_trials
    assert means == pytest.approx(np.sin(5 * seen.trials.features[:, 0]) - 1, abs=0.15)
    assert deviations[:15].mean() < deviations[15:].mean()


@pytest.mark.parametrize("mean", [-3, 0, 0.5, 4])
def test_the_expected_improvement_is_its_integral(mean):
    expected = integrate.quad(lambda x: -x * stats.norm.pdf(x, mean, 0.8), -20, 0)[0]
    assert math.exp(log_improvement(mean, 0.8, 0)) == pytest.approx(expected, rel=1e-5)


def test_hopeless_trials_are_still_told_apart():
    assert (
        -np.inf < log_improvement(60, 1, 0) < log_improvement(50, 1, 0) < log_improvement(-50, 1, 0) < np.inf
    )


@given(st.lists(st.floats(-0.2, 1.2), min_size=6, max_size=6))
def test_a_candidate_has_the_features_of_the_trial_that_it_becomes(space, units):
    features = Features(space)
    snapped = features.snapped(np.array([units]))
    params = space.active(space.at(snapped[0].tolist()))
    assert features.of_units(snapped)[0] == pytest.approx(features.of_params(params)[1], abs=1e-4)


def test_names_are_equally_far_apart_and_numbers_by_their_size(space):
    def apart(key, first, second):
        rows = [Features(space).of_params({key: value})[1] for value in (first, second)]
        return np.linalg.norm(rows[0] - rows[1])

    assert apart("optim.name", "adamw", "sgd") == apart("optim.name", "adamw", "adam") > 0
    assert apart("model.width", 8, 32) == pytest.approx(2 * apart("model.width", 16, 32))
    assert apart("optim.lr", 1e-9, 1e-4) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("evaluations", "first", "rungs"),
    [(0, 1, []), (1, 1, []), (2, 1, [1]), (9, 1, [1, 3]), (9, 2, [2, 6]), (9, 7, [7]), (100, 1, [11, 33])],
)
def test_the_rungs(evaluations, first, rungs):
    assert rungs_for(evaluations, first) == rungs


def ranks(*costs):
    return stats.rankdata(scored({str(n): [(1, row)] for n, row in enumerate(costs)})[2], "dense").tolist()


def test_rows_rank_by_violation_then_by_dominance_and_then_by_the_first_objective():
    assert ranks((0, 1e9), (0.1, -5), (0, 2), (math.inf, math.inf), (0, 2)) == [2, 3, 1, 4, 1]
    assert ranks((0, 1, 9), (0, 9, 1), (0, 2, 9), (0, 9, 9), (1, 0, 0)) == [1, 2, 3, 4, 5]


def test_a_long_sweep_keeps_its_best_and_its_latest_trials():
    kept = most_telling({str(n): [(0, (0, abs(n - 100)))] for n in range(1000)})
    assert len(kept) == 200 and {"100", "70", "130", "999", "900"} <= kept.keys()


def test_a_constraint_that_a_script_tells_last_counts_from_its_start():
    objective, curve = Objective("loss", "min", constraints=[Constraint("memory", "<=", 1)]), Curve()
    curve.add(Evaluation(1, 1, {"raw": {"loss": 3}}, "raw", 3, {}), objective)
    assert not curve.tells_all(objective)
    curve.add(Evaluation(2, 2, {"raw": {"loss": 2, "memory": 3}}, "raw", 2, {}), objective)
    assert curve.tells_all(objective) and curve.costs == [(2, 3), (2, 2)]
