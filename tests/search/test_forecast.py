"""The default search and its scheduler, through the real controller on made-up curves."""

import json
import math
import random
import statistics

import pytest
from ray import tune

from benchmarks import search
from benchmarks.curve_sets import FIVE_KEYS
from benchmarks.replay import replay
from raytrain import Sweep
from raytrain.driver.plan import plan_sweep
from raytrain.driver.request import Request
from raytrain.errors import InputError
from raytrain.state.sweep_state import SweepState
from raytrain.stopping import StopCondition
from tests.support.curves import bowl, fates, job_for, play, reopened
from tests.support.running import TOY, job_of

RATES = {"optim.lr": tune.loguniform(1e-4, 1)}
MIXED = RATES | {"optim.name": tune.choice(["adam", "sgd", "adamw"]), "optim.momentum": tune.uniform(0, 0.95)}
ONLY_IF = {"optim.momentum": {"optim.name": "sgd"}}


def sgd_wins(params, number):
    if params["optim.lr"] > 0.3:
        return math.nan
    return bowl(params, number) + (
        4 * (params["optim.momentum"] - 0.7) ** 2 if params["optim.name"] == "sgd" else 1
    )


def test_the_defaults_are_the_model_and_its_scheduler_and_other_searches_have_asha():
    job = job_for(RATES)
    assert (job.spec.search, job.spec.scheduler, job.spec.rungs) == ("gp", "forecast", [4, 12])
    assert job_for(RATES, search="sobol").spec.scheduler == "asha"


def test_it_finds_the_best_option_and_its_conditional_key_and_keeps_away_from_divergence():
    states = [play(job_for(MIXED, {"seed": s}, trials=30, only_if=ONLY_IF), sgd_wins) for s in range(4)]
    assert all(state.ranking()[0].objective < 1 / 9 + 0.1 for state in states)
    # An even spread would lose 13% of its trials.
    assert statistics.fmean(t.status == "diverged" for state in states for t in state.trials) < 0.08


@pytest.mark.parametrize("slots", [1, 4, 32])
def test_few_trials_are_paused_at_once_and_the_leader_is_finished(slots):
    job, most = job_for(MIXED, trials=64, only_if=ONLY_IF), 0
    state = SweepState("test", job.spec)

    def watched(params, number):
        nonlocal most
        most = max(most, sum(trial.status == "running" for trial in state.trials))
        return sgd_wins(params, number)

    replay(job, watched, state, slots)
    assert most <= slots + 8 + 1
    assert state.ranking()[0].status == "completed" and state.ranking()[0].objective < 1 / 9 + 0.15
    assert sum(len(trial.evaluations) for trial in state.trials) < 64 * 9 / 2
    assert len({str(trial.segments[0].params) for trial in state.trials}) == 64


def test_scores_that_cannot_tell_trials_apart_stop_none():
    state = play(job_for(RATES, trials=12), lambda params, number: 9 if number < 5 else bowl(params, number))
    assert {trial.status for trial in state.trials} == {"completed"}


@pytest.mark.parametrize("seed", range(12))
def test_the_winner_of_any_sweep_has_run_to_its_end(seed):
    rng = random.Random(seed)
    job = job_for(MIXED, {"seed": seed}, trials=rng.randint(2, 30), only_if=ONLY_IF)
    state = play(job, sgd_wins, slots=rng.randint(1, 16))
    assert state.ranking()[0].status == "completed"
    assert all(trial.status != "running" for trial in state.trials)


@pytest.mark.parametrize("seed", range(3))
def test_with_two_objectives_the_best_in_the_first_is_finished(seed):
    def both(params, number):
        return {"raw": {"mse": bowl(params, number), "size": math.log10(params["optim.lr"])}}

    job = job_for(RATES, {"seed": seed}, trials=24, objective=[("mse", "min"), ("size", "min")])
    assert replay(job, both).ranking()[0].objective < 1 / 9 + 0.05


def test_a_normal_distribution_is_searched_only_where_it_was_checked():
    job = job_for({"optim.weight_decay": tune.randn(0.1, 0.03)}, trials=20)
    state = play(job, lambda params, number: params["optim.weight_decay"] + 1 / number)
    assert 0.03 < min(trial.segments[0].params["optim.weight_decay"] for trial in state.trials[1:]) < 0.04


def test_one_trial_besides_the_baseline_runs_to_the_end_however_poor():
    state = play(job_for({"optim.lr": tune.loguniform(1e-8, 1e-7)}, trials=12))
    assert state.ranking()[0].is_baseline and state.ranking()[1].status == "completed"


def test_one_key_with_many_good_values_still_saves_most_of_the_work():
    state = play(job_for(RATES, trials=24))
    assert sum(len(trial.evaluations) for trial in state.trials) < 0.45 * 24 * 9


@pytest.mark.parametrize("budget", [21, 23, 26])
def test_the_leader_is_finished_before_the_time_budget_ends(monkeypatch, budget):
    spent = []

    def counted(params, number):
        spent.append(1)
        return 30 / number + sum(params.values())

    monkeypatch.setattr(StopCondition, "seconds_left", lambda self: budget - len(spent))
    space = RATES | {f"loss_weights.x{n}": tune.uniform(0, 1) for n in range(5)}
    job = plan_sweep(
        search.Space(search.CurveTrainable(dict.fromkeys(space, 1) | {"seed": 0}, search._RUN), space),
        Request(trials=999),
    )
    leader = play(job, counted, evaluations=budget).ranking()[0]
    assert leader.status == "completed" and not leader.is_baseline


@pytest.mark.parametrize(("trials", "every"), [(16, 1), pytest.param(260, 197, marks=pytest.mark.slow)])
def test_a_sweep_that_is_killed_again_and_again_makes_the_same_choices(trials, every):
    job = job_for(MIXED, trials=trials, only_if=ONLY_IF)
    state = play(job, sgd_wins, evaluations=every)
    while state.status != "finished":
        state = play(job, sgd_wins, reopened(state, job), evaluations=every)
    assert fates(state) == fates(play(job, sgd_wins))


def test_the_model_follows_an_edited_space():
    state = play(job_for({"optim.lr": tune.loguniform(1e-4, 1e-2)}, trials=8))
    wider = job_for(MIXED | {"optim.lr": tune.loguniform(1e-3, 0.3)}, trials=24)
    state = play(wider, state=reopened(state, wider))
    assert len(state.trials) == 24 and state.ranking()[0].objective < 1 / 9 + 0.01


@pytest.mark.parametrize("name", ["gp", "sobol", "grid"])
def test_initial_points_come_after_the_baseline_once_each(name):
    space = {"optim.lr": tune.choice([0.1, 0.2, 0.3]), "model.width": tune.choice([4, 16])}
    initial = [{"optim": {"lr": 0.2}}, {"optim.lr": 0.01}, {"optim.lr": 0.1, "model.width": 4}]
    job = job_for(space, trials=9, search=name, initial=initial)
    state = play(job, state=reopened(play(job, evaluations=10), job))
    points = [tuple(trial.segments[0].params.values()) for trial in state.trials]
    assert points[:3] == [(0.01, 8), (0.2, 8), (0.1, 4)] and len(set(points)) == len(points) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"initial": {"optim.lr": 0.1}}, "initial must be a list of dicts"),
        (
            {"initial": [{"optim.lrr": 0.1}]},
            r"initial\[0\]: 'optim.lrr' is not swept: did you mean 'optim.lr'",
        ),
        ({"initial": [{}, {"optim.lr": "high"}]}, r"initial\[1\]: optim.lr must be a number"),
        ({"warm_start": "nowhere"}, "warm_start: .*nowhere is not the folder of a sweep"),
        ({"objective": [("mse", "min"), ("mse", "max")]}, "names mse twice"),
        (
            {"objective": [("mse", "min"), ("itemz", "max")]},
            "objective 'itemz' is not a metric: did you mean",
        ),
        ({"constraints": {"itemz": ("<", 1)}}, "constraint 'itemz' is not a metric"),
        ({"constraints": {"items": 5}}, "needs one of <=, <, >=, > and a number"),
        ({"constraints": {"items": ("<", 1)}, "scheduler": "asha"}, "would follow mse alone"),
        ({"constraints": {"items": ("<", 1)}, "search": "tpe"}, "would follow mse alone"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        job_of(Sweep(TOY, RATES, **arguments))


def traded(params, number):
    """The error is lowest at a rate of 0.03, and `size` at 0.0003."""
    size = math.log10(params["optim.lr"] / 3e-4) ** 2 + params["optim.weight_decay"]
    return {"raw": {"mse": bowl(params, number) + params["optim.weight_decay"], "size": size}}


TWO_KEYS = RATES | {"optim.weight_decay": tune.uniform(0, 4)}


def test_the_search_goes_to_the_edge_of_a_constraint():
    jobs = (job_for(TWO_KEYS, {"seed": s}, trials=32, constraints={"size": ("<=", 1)}) for s in range(4))
    # The best that meets it scores 1.11.
    assert all(play(job, traded).ranking()[0].objective < 1.6 for job in jobs)


def test_the_search_covers_a_pareto_front_better_than_an_even_spread():
    def area(name, seed):
        objective = [("mse", "min"), ("size", "min")]
        state = play(job_for(TWO_KEYS, {"seed": seed}, trials=32, search=name, objective=objective), traded)
        points = [(t.objective, t.best.metrics["size"]) for t in state.pareto_front(state.ranking())]
        return sum(min([5, *(size for mse, size in points if mse <= limit / 10)]) for limit in range(50))

    assert sum(area("gp", seed) for seed in range(3)) < 0.8 * sum(area("sobol", seed) for seed in range(3))


def test_the_benchmark_replays_a_set_beside_a_peer(capsys):
    arguments = ["--set", str(FIVE_KEYS), "--seeds=2"]
    search.main([*arguments, "--json"])
    regrets = json.loads(capsys.readouterr().out)["default"]
    assert list(regrets) == ["5", "10", "20"] and 1 > regrets["5"] >= regrets["10"] >= regrets["20"]
    search.main([*arguments, "--methods", "default", "optuna-tpe-halving"])
    printed = capsys.readouterr().out
    assert f"| default | {regrets['5']:.3f} |" in printed and "| optuna-tpe-halving | 0." in printed
