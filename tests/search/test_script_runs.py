"""Sweeps of scripts on made-up curves: a run's length shows at its end, and continuing may start it again."""

import math
import random

import pytest
from ray import tune

from raytrain.driver.dry_run import preview
from raytrain.errors import InputError
from raytrain.search.curve_model.warm_start import warm_start_from
from raytrain.search.schedulers.asha import EarlyTerminate
from raytrain.stopping import StopCondition
from tests.support.curves import fates, play, reopened, script_job

SCHEDULERS = ["forecast", "asha", "median", "hyperband"]
X = {"x": tune.uniform(0, 1)}
WIDE = X | {f"other{n}": tune.uniform(0, 1) for n in range(4)}


def falling(params, number):
    return (params["x"] - 0.3) ** 2 + 1 / number


def paid_for(job, curve=falling, **arguments):
    """The state, and the number of each evaluation that a worker has spent time on."""
    numbers = []
    return play(job, lambda params, n: numbers.append(n) or curve(params, n), **arguments), numbers


def winning(state):
    return state.ranking()[0].segments[0].params


def annealed(length):
    """A longer run ends better, but is behind a shorter one until that has ended."""

    def curve(params, number):
        return 0.5 / number**0.5 + 0.15 * math.cos(math.pi * number / length(params)) + params["x"] / 100

    return curve


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("values", "length", "longest"),
    [
        ([10, 20, 40, 80], lambda params: params["key"], 80),
        ([16, 32, 64, 128], lambda params: 1000 // params["key"] + 1, 16),
        ([0.3, 0.1, 0.03, 0.01], lambda params: round(6 / params["key"] ** 0.5), 0.01),
        (
            ["short", "usual", "long"],
            lambda params: {"short": 9, "usual": 20, "long": 60}[params["key"]],
            "long",
        ),
    ],
    ids=["epochs", "batch", "patience", "named"],
)
def test_the_longest_run_wins_in_any_order(scheduler, seed, values, length, longest):
    rng = random.Random(seed)
    space = {"key": values if not seed else rng.sample(values, len(values)), "x": [0.3, 0.1, 0.6]}
    keys = rng.sample(list(space), 2)
    job = script_job({key: tune.grid_search(space[key]) for key in keys}, length, scheduler=scheduler)
    state = play(job, annealed(length), slots=seed + 1)
    assert winning(state) == {"key": longest, "x": 0.1}


@pytest.mark.parametrize("seed", range(3))
def test_the_default_search_finds_that_a_longer_run_is_better(seed):
    def length(params):
        return 2 * params["epochs"]

    job = script_job(X | {"epochs": tune.randint(3, 30)}, length, seed=seed, trials=24)
    state = play(job, annealed(length))
    assert winning(state)["epochs"] > 24
    assert sum(trial.status == "stopped" for trial in state.trials) > 10


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("length", [1, 2, 3, 5, 20])
def test_runs_of_any_length_end_with_a_good_trial_and_save_work(scheduler, length):
    job = script_job(X, lambda params: length, trials=24, scheduler=scheduler, search="sobol")
    state, paid = paid_for(job, slots=2)
    assert state.status == "finished" and winning(state)["x"] == pytest.approx(0.3, abs=0.05)
    assert len(paid) < 24 * length or len(paid) == 24 == 24 * length
    assert all(len(t.evaluations) < length for t in state.trials if t.status == "stopped")
    assert "{}" not in preview(job)[-1]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_sweep_that_is_killed_decides_as_an_undisturbed_one(scheduler):
    space = X | {"epochs": tune.choice([6, 12])}
    job = script_job(space, lambda params: params["epochs"], True, trials=12, scheduler=scheduler)
    state = play(job, falling, evaluations=7)
    while state.status != "finished":
        state = play(job, falling, reopened(state, job), evaluations=7)
    assert fates(state) == fates(play(job, falling))


def test_little_is_trained_twice_and_nothing_by_a_script_that_keeps_its_progress():
    def repeated_share(keeps_progress):
        state, paid = paid_for(script_job(WIDE, keeps_progress=keeps_progress, trials=30))
        assert len(paid) < 30 * 9 / 2
        return 1 - sum(len(trial.evaluations) for trial in state.trials) / len(paid)

    assert repeated_share(keeps_progress=True) == 0 and repeated_share(keeps_progress=False) < 0.1


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("seed", range(4))
def test_any_sweep_ends_with_a_completed_winner(scheduler, seed):
    rng = random.Random(seed)
    space = X | {"n": tune.randint(1, 20), "kind": tune.choice(["a", "b", None])}
    lengths = [
        lambda p: p["n"],
        lambda p: 1 + hash(p["x"]) % 15,
        lambda p: 12 if p["kind"] else 2,
        lambda p: 4,
    ]
    search, keeps_progress = rng.choice(["gp", "sobol"]), rng.random() < 0.5
    job = script_job(space, lengths[seed % 4], keeps_progress, seed=seed, scheduler=scheduler, search=search)

    def curve(params, number):
        return math.nan if params["x"] > 0.8 and number == 2 else falling(params, number)

    state = play(job, curve, evaluations=rng.randint(1, 60), slots=rng.randint(1, 6))
    state = play(job, curve, reopened(state, job), slots=rng.randint(1, 6))
    assert state.status == "finished" and state.ranking()[0].status == "completed"
    assert len(state.trials) == 16 and all(trial.status != "running" for trial in state.trials)


@pytest.mark.parametrize("scheduler", ["forecast", "asha"])
def test_no_trial_pauses_where_its_start_is_most_of_its_cost(scheduler):
    state, paid = paid_for(script_job(X, start_up_seconds=20, trials=12, scheduler=scheduler))
    assert {trial.status for trial in state.trials} == {"completed"} and len(paid) == 12 * 9


@pytest.mark.parametrize("budget", [24, 27, 31])
def test_the_time_budget_leaves_room_to_start_the_leader_again(monkeypatch, budget):
    spent = []
    monkeypatch.setattr(StopCondition, "seconds_left", lambda self: budget - len(spent))
    job = script_job(WIDE, trials=999)
    state = play(job, lambda params, n: spent.append(n) or falling(params, n), evaluations=budget)
    assert sum(trial.status == "completed" for trial in state.trials) > 1


@pytest.mark.parametrize(("score", "best"), [("last", 0.2), ("best", 0.9), ("mean", 0.55)])
def test_the_model_follows_the_rule_for_the_score(score, best):
    def drifting(params, number):
        """The best value moves from 0.9 to 0.2, and the first evaluation has the lowest floor."""
        return (params["x"] - 0.9 + 0.35 * (number - 1)) ** 2 + number / 10

    job = script_job(X, lambda params: 3, score=score, trials=16, scheduler="fifo")
    learned = warm_start_from(play(job, drifting), "")
    _, leader = min((rank, owner) for owner, time, rank in learned.scores if time == 1)
    assert learned.params[leader]["x"] == pytest.approx(best, abs=0.06)


def test_the_rule_of_a_wandb_file_stops_for_good():
    state, paid = paid_for(script_job(X, trials=12, scheduler=EarlyTerminate([2], 3), search="sobol"))
    assert {(t.status, t.step) for t in state.trials} == {("stopped", 2), ("completed", 9)}
    assert paid.count(1) == 12


@pytest.mark.parametrize("name", ["pbt", "pb2"])
def test_cloning_is_refused(name):
    with pytest.raises(InputError, match=f"{name} clones trials from their checkpoints"):
        script_job(X, scheduler=name)


@pytest.mark.parametrize("offsets", [(-1, 1), (-1, 0, 1), (1, 0, -1, 0, 0)])
def test_an_easy_or_a_hard_first_fold_does_not_mislead(offsets):
    job = script_job(WIDE, lambda params: len(offsets), True, score="mean", trials=24)
    state, paid = paid_for(job, lambda params, number: (params["x"] - 0.3) ** 2 + offsets[number - 1])
    assert winning(state)["x"] == pytest.approx(0.3, abs=0.05) and len(paid) < 0.85 * 24 * len(offsets)
