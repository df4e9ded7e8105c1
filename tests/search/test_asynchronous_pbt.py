"""Tune's asynchronous PBT can send a clone back to the checkpoint of a paused parent time after time."""

import math
from collections import Counter

import pytest
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from ray.tune.schedulers.pb2 import PB2

from tests.support.curves import bowl, fates, job_for, play, reopened

RATES = [0.001, 0.003, 0.01, 0.03, 0.1]
LIMIT = "raytrain.search.tune_adapter.scheduler._CLONES_PER_CHECKPOINT"


def overfitting(params, number):
    """No clone can beat the score at which its parent paused."""
    return math.log10(params["optim.lr"] / 0.03) ** 2 + 10 * number


def pbt_job(trials=3, seed=1):
    scheduler = PopulationBasedTraining(
        "training_iteration", perturbation_interval=1, hyperparam_mutations={"optim.lr": RATES}
    )
    space = {"optim.lr": tune.choice([*RATES, 0.02, 0.05])}
    return job_for(space, {"seed": seed}, trials=trials, scheduler=scheduler, search="sobol")


def most_clones_of_a_checkpoint(state):
    sources = Counter((t.id, s.parent_trial, s.step) for t in state.trials for s in t.segments[1:])
    return max(sources.values())


def ends(state):
    return {(trial.status, trial.step) for trial in state.trials}


@pytest.mark.parametrize(("trials", "slots"), [(3, 1), (6, 1), (6, 2)])
def test_it_ends_with_every_trial_complete(trials, slots):
    state = play(pbt_job(trials), overfitting, slots=slots, evaluations=1000)
    assert ends(state) == {("completed", 36)}
    assert most_clones_of_a_checkpoint(state) <= 10


def test_pb2_ends_too(monkeypatch):
    # Its Gaussian process is slow, and has no say in who is cloned.
    monkeypatch.setattr(PB2, "_get_new_config", lambda self, trial, parent: (dict(parent.config), {}))
    scheduler = PB2(
        "training_iteration", perturbation_interval=2, hyperparam_bounds={"optim.lr": [1e-3, 0.1]}
    )
    job = job_for(
        {"optim.lr": tune.uniform(1e-3, 0.1)}, {"seed": 1}, trials=3, scheduler=scheduler, search="sobol"
    )
    state = play(job, overfitting, evaluations=1000)
    assert ends(state) == {("completed", 36)}
    assert most_clones_of_a_checkpoint(state) == 10


@pytest.mark.parametrize("evaluations", [8, 16, 19, 30])
def test_a_resume_decides_alike(evaluations):
    job = pbt_job()
    whole = play(job, overfitting, evaluations=1000)
    assert most_clones_of_a_checkpoint(whole) == 10
    first = play(job, overfitting, evaluations=evaluations)
    assert fates(play(job, overfitting, reopened(first, job), evaluations=1000)) == fates(whole)


def test_a_stored_sweep_that_is_caught_in_the_loop_resumes_and_ends(monkeypatch):
    job = pbt_job()
    with monkeypatch.context() as patch:
        patch.setattr(LIMIT, math.inf)
        caught = play(job, overfitting, evaluations=100)
    assert most_clones_of_a_checkpoint(caught) > 80
    assert ends(play(job, overfitting, reopened(caught, job), evaluations=1000)) == {("completed", 36)}


def test_a_sweep_whose_clones_get_ahead_is_left_as_it_is(monkeypatch):
    job = pbt_job(trials=6)
    state = play(job, bowl)
    monkeypatch.setattr(LIMIT, math.inf)
    assert fates(play(job, bowl)) == fates(state)
