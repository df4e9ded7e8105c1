"""Stopping and adding trials, through the real controller, on made-up curves."""

import math
import random
import tempfile
from contextlib import closing, suppress

import pytest
from ray import tune

from benchmarks.replay import CurvePool, Done, _NoFiles
from raytrain.driver.controller import Controller
from raytrain.driver.recorder import Recorder
from raytrain.driver.request import Request
from raytrain.driver.run import train_all
from raytrain.driver.steering import Steering
from raytrain.messages import StartRequest, StopRequest
from raytrain.reporting.summary import summary_of
from raytrain.reporting.verdict import verdict
from raytrain.search.schedulers.registry import NAMES
from raytrain.state.sweep_state import SweepState
from raytrain.stopping import StopCondition
from raytrain.storage.folder import Folder
from raytrain.storage.requests import SteeringRequest
from raytrain.storage.spool import Spool
from tests.driver.scripted import ScriptedPool, script_job
from tests.support.curves import bowl, job_for, reopened

RATES, XS = {"optim.lr": tune.loguniform(1e-4, 1)}, {"x": tune.uniform(0, 1)}


def add(**values):
    return SteeringRequest(add={key.replace("lr", "optim.lr"): value for key, value in values.items()})


def stop(*names):
    return SteeringRequest(stop=list(names), sweep_id="id")


class User:
    """Stands for the inbox. Each step looks at the state, and gives a request once its moment has come."""

    def __init__(self, *steps):
        self._steps, self.answers, self.state = list(steps), [], None

    def take(self):
        request = self._steps and self._steps[0](self.state)
        self._steps = self._steps[bool(request) :]
        return [("name", request)] if request else []

    def answer(self, name, text, is_refusal):
        self.answers.append(f"refused: {text}" if is_refusal else text)


def steered(job, user, pool=None, state=None, slots=1, condition=None, **flags):
    """A family's curves are `bowl`, a little different on each seed."""
    user.state = state = state or SweepState("id", job.spec)
    with (
        tempfile.TemporaryDirectory() as out,
        closing(writer := _NoFiles(spool := Spool(Folder(out), Folder(out)))),
        suppress(Done),
    ):
        pool = pool or CurvePool(job, state, lambda p, n: bowl(p, n) + math.sin(p.get("seed", 0)) / 99, spool)
        queue, condition = job.make_queue(state), condition or StopCondition(0)
        recorder, steering = Recorder(state, writer, job, False), Steering(user, state, writer, queue)
        controller = Controller(recorder, condition, lambda: pool, slots, steering=steering)
        train_all(controller, queue, state, condition, Request(**flags))
    return state


def falling(config, start):
    return (config["x"] + 1 / n + config["seed"] / 99 + config.get("fold", 0) for n in range(1, 10))


def once_at(number, step, request):
    return lambda state: state.trials[number:] and state.trials[number].step >= step and request


def kill(state):
    raise Done


def starts(pool):
    return [request.trial_id for request in pool.requests if isinstance(request, StartRequest)]


@pytest.mark.parametrize("scheduler", NAMES)
def test_any_scheduler_goes_on_whichever_trials_are_stopped_and_added_and_across_a_kill(scheduler):
    job = job_for(RATES, scheduler=scheduler, trials=7, search="gp" if scheduler == "forecast" else "random")
    for seed in range(1 if scheduler == "pb2" else 3):
        rng, scores = random.Random(seed), {}

        def stop_any(state, rng=rng, scores=scores):
            unfinished = [trial for trial in state.trials if trial.status == "running"]
            if unfinished and rng.random() < 0.3:
                trial = rng.choice(unfinished)
                scores[trial.id] = trial.objective
                return stop(trial.id)

        def add_one(state, rng=rng):
            return rng.random() < 0.3 and add(lr=rng.uniform(1e-3, 0.1))

        slots = 3 - seed
        state = steered(job, User(stop_any, add_one, stop_any, kill), slots=slots)
        state = steered(job, User(add_one, stop_any), state=reopened(state, job), slots=slots, audit=9)
        assert state.status == "finished" and state.added and len(state.trials) == 7 + len(state.added)
        assert {t.id: t.objective for t in state.trials if t.id in state.stopped} == scores
        assert {t.id for t in state.trials if t.status != "completed"} == scores.keys()


@pytest.mark.parametrize("scheduler", ["forecast", "asha", "hyperband", "median"])
@pytest.mark.parametrize("average_over", [None, {"fold": [0, 1, 2]}])
def test_a_script_that_is_stopped_never_starts_again(scheduler, average_over):
    job = script_job(XS, scheduler=scheduler, trials=6, search="random", average_over=average_over)
    for seed in range(4):
        rng, pool, begun = random.Random(seed), ScriptedPool(falling), {}

        def stop_any(state, rng=rng, pool=pool, begun=begun):
            unfinished = [trial.id for trial in state.trials if trial.status == "running"]
            if unfinished and rng.random() < 0.1:
                name = rng.choice(unfinished)
                begun[name] = starts(pool).count(name)
                return stop(name)

        state = steered(job, User(stop_any, lambda state: add(x=0.5), stop_any), pool, slots=2)
        assert state.status == "finished" and begun and len(state.trials) == 7
        assert {t.id: pool.starts[t.id] for t in state.trials if t.id in state.stopped} == begun


def test_a_stopped_script_is_asked_to_save_and_keeps_its_score_and_files():
    user, pool = User(once_at(1, 4, stop("t001", "t000"))), ScriptedPool(falling)
    state = steered(script_job(XS, scheduler="fifo", trials=3), user, pool)
    trial = state.trials[1]
    assert (trial.status, trial.objective) == ("stopped", trial.segments[0].params["x"] + 1 / trial.step)
    assert StopRequest("t001") in pool.requests and state.stopped == ["t001"] and trial.step < 6
    assert user.answers[0].startswith("t000 had already completed\nt001 is stopped at step 4, with loss ")


def test_a_script_that_is_stopped_as_it_starts_over_keeps_its_earlier_score():
    job = script_job(XS, scheduler="fifo", trials=1)
    state = steered(job, User(once_at(0, 5, stop()), kill), ScriptedPool(falling))
    score, user = state.trials[0].objective, User(lambda state: state.trials[0].step == 1 and stop("t000"))
    (trial,) = steered(job, user, ScriptedPool(falling), reopened(state, job)).trials
    assert (trial.status, trial.step, trial.objective, trial.weights) == ("stopped", 6, score, None)


def test_a_stopped_trial_that_hangs_is_killed_after_the_grace():
    class Hanging(ScriptedPool):
        def receive(self, timeout_seconds):
            return [] if starts(self) == ["t000"] else super().receive(timeout_seconds)

    (condition := StopCondition(0)).grace_seconds = 0.01
    job, user = script_job(XS, scheduler="fifo", trials=2), User(once_at(0, 0, stop("t000")))
    state = steered(job, user, Hanging(falling), condition=condition)
    assert [trial.status for trial in state.trials] == ["stopped", "completed"]


def test_an_added_trial_goes_before_those_that_a_kill_has_cut_off_and_a_resume_keeps_it():
    job = script_job(XS | {"y": tune.uniform(0, 4)}, scheduler="fifo", trials=3)
    state = steered(job, user := User(once_at(1, 2, add(x=0.25)), kill), ScriptedPool(falling))
    assert user.answers == ["t002 runs next: x=0.25 y=2"]
    state = steered(job, User(), pool := ScriptedPool(falling), reopened(state, job))
    assert starts(pool) == ["t002", "t001", "t003"] and state.trials[2].objective == 0.25 + 1 / 9


def test_a_finished_sweep_runs_a_trial_that_was_added_meanwhile_and_no_other():
    state = steered(job := job_for(RATES, trials=3, search="random"), User())
    state = steered(job, User(lambda state: add(lr=0.03)), state=reopened(state, job))
    assert (len(state.trials), state.winner().id, state.winner().status) == (4, "t003", "completed")


def test_a_trial_that_is_added_after_the_target_was_reached_outlasts_a_kill():
    state = steered(job := job_for(RATES, trials=9, search="random", scheduler="fifo", target=9), User())
    state = steered(job, User(lambda state: add(lr=0.03), kill), state=reopened(state, job))
    state = steered(job, User(), state=reopened(state, job))
    assert [trial.status for trial in state.trials] == ["completed", "completed"]


def test_an_added_trial_has_the_full_size():
    job = job_for(RATES, trials=6, proxies=[{"train.steps": 9}])
    state = steered(job, User(once_at(1, 1, add(lr=0.03))))
    assert state.trials[1].proxy == 0 and (state.trials[2].proxy, state.added) == (None, ["t002"])


def test_what_only_the_driver_can_judge_is_refused_and_the_sweep_goes_on():
    space = RATES | {"optim.weight_decay": tune.sample_from(lambda c: 1e-9 / abs(c["optim.lr"] - 0.5))}
    requests = [add(lr=0.02), add(lr=0.02), add(lr=-1), add(lr=0.5), SteeringRequest(stop=["t000"])]
    user = User(*(lambda state, request=request: request for request in requests))
    state = steered(job_for(space, trials=2, search="random"), user)
    causes = ["these values already", "optim.lr", "ZeroDivisionError", "afresh"]
    assert all(a.startswith("refused") and c in a for a, c in zip(user.answers[1:], causes, strict=True))
    assert (state.status, len(state.trials), state.stopped) == ("finished", 3, [])


def test_a_stopped_baseline_gives_no_gain_to_report():
    job = job_for(RATES, trials=4, search="sobol", scheduler="fifo")
    state = steered(job, User(once_at(0, 1, stop("t000"))))
    assert "where it was stopped, so it does not compare" in " ".join(verdict(state))
    assert summary_of(state, state.winner())["baseline_objective"] is None


def confirming(request):
    return lambda state: any(run.step for run in state.seed_runs) and request(state)


@pytest.mark.parametrize("name", ["t000", "t000-seed2", "leader"])
def test_stopping_during_a_confirmation_leaves_out_those_runs_scores(name):
    job = job_for(RATES, trials=4, search="sobol", scheduler="fifo")
    user = User(confirming(lambda state: stop(state.finalists()[0].id if name == "leader" else name)))
    state = steered(job, user, slots=2, confirm=3)
    lost = {
        c.trial_id: c.objectives.count(None) for c in state.confirmation.contenders if None in c.objectives
    }
    assert lost == {state.stopped[0][:4]: 1 if "seed" in name else 3} and state.status == "finished"
    assert "use the new values, since yours" not in verdict(state)[-1]
    assert name != "leader" or state.winner().id not in lost


def test_a_trial_that_is_added_during_a_confirmation_runs_next_and_is_confirmed_too():
    job, pool = script_job(XS, trials=2, scheduler="fifo", baseline={"x": 0.9}), ScriptedPool(falling)
    state = steered(job, User(confirming(lambda state: add(x=0.0))), pool, confirm=2)
    assert starts(pool)[2:4] == ["t000-seed1", "t002"] and max(pool.starts.values()) == 1
    assert (state.status, state.confirmation.chosen) == ("finished", "t002")


def test_a_run_on_a_fresh_seed_can_be_stopped_before_the_confirmation_resumes():
    job = script_job(XS, trials=2, scheduler="fifo", baseline={"x": 0.9})
    state = steered(job, User(confirming(kill)), ScriptedPool(falling), confirm=2)
    user, pool = User(lambda state: stop("t001-seed2")), ScriptedPool(falling)
    state = steered(job, user, pool, reopened(state, job), confirm=2)
    assert state.status == "finished" and starts(pool) == ["t000-seed1", "t001-seed1", "t000-seed2"]
