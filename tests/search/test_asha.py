import math
import random
from collections import Counter

import pytest
from ray import tune

from tests.support.curves import bowl, fates, job_for, play, reopened

RATES = {"optim.lr": tune.loguniform(1e-4, 1)}


def listed(*rates):
    return job_for({"optim.lr": tune.grid_search(list(rates))}, scheduler="asha")


def steps(state):
    return {trial.segments[0].params["optim.lr"]: trial.step for trial in state.trials}


def test_a_first_trial_that_only_beats_a_poor_baseline_waits_and_is_overtaken():
    def curve(params, number):
        return bowl(params, number) + 99 * (params["optim.lr"] == 0.01)

    assert steps(play(listed(0.3, 0.03), curve)) == {0.01: 36, 0.3: 12, 0.03: 36}


def test_a_trial_that_lagged_on_arrival_goes_on_once_worse_ones_have_come():
    assert steps(play(listed(0.2)))[0.2] == 4
    assert steps(play(listed(0.2, 0.9, 1e-4)))[0.2] == 12


def test_a_leader_that_diverges_late_gives_its_place_to_the_next():
    def curve(params, number):
        return math.nan if params["optim.lr"] == 0.03 and number == 5 else bowl(params, number)

    rates = (0.03, 0.05, 0.9, 0.8, 0.7)
    assert steps(play(listed(*rates)))[0.05] == 12
    assert steps(play(listed(*rates), curve))[0.05] == 36


def test_scores_that_cannot_tell_trials_apart_stop_none():
    state = play(
        job_for(RATES, scheduler="asha", trials=12),
        lambda params, number: 1 if number < 5 else bowl(params, number),
    )
    assert {trial.status for trial in state.trials} == {"completed"}


def test_a_run_of_near_leaders_gets_only_the_rungs_share_of_places():
    # Each is second best when it comes.
    state = play(listed(*(0.9 - 0.02 * number for number in range(23))))
    # Without a limit all 23 would pass, since each is in the top share when it comes.
    assert Counter(trial.step for trial in state.trials[1:]) == {4: 10, 12: 7, 36: 6}


@pytest.mark.parametrize("seed", range(24))
def test_any_sweep_ends_with_its_best_finished_and_few_trials_waiting(seed):
    rng = random.Random(seed)
    trials, slots, cliff = rng.randint(1, 40), rng.randint(1, 9), rng.choice([0.1, 1])
    late = rng.randint(1, 9)

    def curve(params, number):
        return math.nan if params["optim.lr"] > cliff and number == late else bowl(params, number)

    job = job_for(RATES, {"seed": seed}, trials=trials, scheduler="asha")
    state, unfinished = None, []

    def counting(params, number):
        unfinished.append(sum(trial.status == "running" for trial in state.trials))
        return curve(params, number)

    state = play(job, evaluations=0)
    play(job, counting, state, slots)
    assert len(state.trials) == trials
    assert all(trial.status != "running" for trial in state.trials)
    assert max(unfinished) <= slots + 3 * len(job.spec.rungs)
    best = min(state.ranking(), key=lambda trial: trial.evaluations[0].objective)
    assert best.status == "completed"


def test_a_resume_with_fewer_trials_settles_those_that_wait():
    state = play(job_for(RATES, scheduler="asha", trials=30), evaluations=22)
    assert sum(trial.status == "running" for trial in state.trials) > 1
    job = job_for(RATES, scheduler="asha", trials=len(state.trials))
    ended = play(job, state=reopened(state, job))
    assert len(ended.trials) == len(state.trials)
    assert {status for _, status, _, _ in fates(ended)} == {"completed", "stopped"}


@pytest.mark.parametrize("slots", [1, 8])
def test_when_every_fast_starter_diverges_late_a_reserve_finishes(slots):
    def curve(params, number):
        rate = params["optim.lr"]
        return math.nan if number >= 8 and rate > 0.002 else -math.log10(rate) + 1 / number

    state = play(listed(0.9, 0.001, 0.5, 0.1, 0.0005), curve, slots=slots)
    assert [t.segments[0].params["optim.lr"] for t in state.trials if t.status == "completed"] == [0.001]


def test_no_slot_is_kept_for_a_reserve():
    job = listed(0.03, 0.9, 0.5, 0.1, 0.2)
    state = play(job, slots=6, evaluations=16)
    queue = job.make_queue(state)
    assert (queue.remaining(), queue.slots_needed()) == (5, 2)
