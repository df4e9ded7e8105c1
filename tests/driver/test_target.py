"""Ending a search at a score, and leaving out the baseline."""

import math

import pytest
from ray import tune

from raytrain.driver.request import Request
from raytrain.errors import InputError
from raytrain.messages import WorkerResult
from raytrain.reporting.verdict import verdict
from raytrain.state.trial import RAW, Evaluation
from tests.driver.scripted import run_script, script_job
from tests.driver.test_proxies import curve, job_with, resumed

SPACE = {"x": tune.uniform(0, 1)}


def falling(config, start):
    return [config["x"] + config["seed"] / 100 + 1 / number for number in range(1, 10)]


@pytest.mark.parametrize("slots", [1, 3])
@pytest.mark.parametrize("more", [{}, {"average_over": {"fold": [0, 1]}}])
def test_the_search_ends_at_the_target_and_only_a_harder_one_goes_on(tmp_path, slots, more):
    job = script_job(SPACE, target=0.4, trials=30, **more)
    state, _ = run_script(job, falling, slots=slots, confirm=2)
    count = len(state.trials)
    assert state.status == "finished" and state.winner().objective <= 0.4 and state.confirmation
    assert count < 20 and {trial.status for trial in state.trials} <= {"completed", "stopped"}
    assert all(trial.objective for trial in state.trials if trial.evaluations)

    state, pool = run_script(job, falling, resumed(state, tmp_path, job), confirm=2)
    assert state.status == "finished" and not pool.starts
    job = script_job(SPACE, target=0.0, trials=count + 2, **more)
    assert len(run_script(job, falling, resumed(state, tmp_path, job))[0].trials) == count + 2


def test_neither_a_proxy_nor_a_trial_that_misses_a_constraint_reaches_the_target():
    state, _ = run_script(job_with(target=2.0), curve)
    assert len(state.trials) == 10 and state.ranking(0)[0].objective < 2.0

    def costly(config, start):
        scores = {RAW: {"score": config["x"], "cost": config["x"]}}
        return [WorkerResult(1, evaluation=Evaluation(1, 1, scores, RAW, config["x"], {}), is_running=True)]

    points = [{"x": x} for x in (0.9, 0.1, 0.5, 0.55)]
    goals = {"objective": ("score", "max"), "constraints": {"cost": ("<", 0.6)}, "target": 0.5}
    state, _ = run_script(script_job(SPACE, initial=points, **goals), costly)
    assert [trial.objective for trial in state.trials] == [0.9, 0.1, 0.5]


def test_an_audit_follows_the_target():
    state, _ = run_script(script_job(SPACE, target=0.15, trials=30), falling, audit=1)
    assert len(state.trials) < 30
    assert [trial.status for trial in state.trials if trial.id in state.audited] == ["completed"]


def test_no_gain_is_claimed_over_a_baseline_that_the_target_has_cut_short():
    def slow_baseline(config, start):
        return [9 - number / 10 for number in range(90)] if config["x"] == 1 else [config["x"]]

    state, _ = run_script(script_job(SPACE, target=0.6, baseline={"x": 1}), slow_baseline, slots=2)
    assert state.baseline.status == "stopped" and "is better by" not in " ".join(verdict(state))


@pytest.mark.parametrize(
    "flags", [{"target": math.nan}, {"target": "1"}, {"target": True}, {"train_baseline": 0}]
)
def test_a_bad_value_is_refused(flags):
    with pytest.raises(InputError, match=f"{next(iter(flags))} must be"):
        Request(**flags)


def test_without_the_baseline_a_confirmation_claims_no_gain_and_a_resume_keeps_it_out(tmp_path):
    own = {"baseline": {"x": 1}, "trials": 4, "scheduler": "fifo"}
    state, _ = run_script(script_job(SPACE, train_baseline=False, **own), falling, confirm=2)
    assert not state.baseline and len(state.trials) == 4 and state.confirmation.verdict == "unknown"
    assert not any(each.gain or each.interval for each in state.confirmation.contenders)
    with pytest.raises(InputError, match="it began without a trial of the baseline"):
        resumed(state, tmp_path, script_job(SPACE, train_baseline=True, **own))
    assert not resumed(state, tmp_path, script_job(SPACE, tmp_path, **own)).spec.train_baseline
