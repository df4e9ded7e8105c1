import math
import random

import pytest
from ray import tune
from ray.tune.schedulers import (
    ASHAScheduler,
    FIFOScheduler,
    HyperBandForBOHB,
    HyperBandScheduler,
    PopulationBasedTraining,
)

from raytrain.driver.dry_run import preview
from raytrain.errors import InputError
from raytrain.search.schedulers.cloning import mutate
from raytrain.search.schedulers.registry import NAMES
from tests.support.curves import bowl, fates, job_for, play, reopened

RATES = {"optim.lr": tune.loguniform(1e-4, 1)}


def test_asha_stops_trials_only_at_the_rungs_that_the_preview_names():
    job = job_for(RATES, trials=30, scheduler="asha")
    state = play(job, slots=3)
    assert job.spec.rungs == [4, 12]
    assert "trials pause at steps 4, 12, and go on once" in preview(job)[-1]
    assert {trial.step for trial in state.trials if trial.status == "stopped"} == {4, 12}
    assert state.ranking()[0].status == "completed"


@pytest.mark.parametrize("name", ["hyperband", "pbt"])
def test_pausing_schedulers_act_only_at_the_steps_that_the_preview_names(name):
    job = job_for(RATES, trials=19, scheduler=name)
    state = play(job, slots=2)
    steps = {t.step for t in state.trials if t.status == "stopped"}
    steps |= {segment.step for trial in state.trials for segment in trial.segments[1:]}
    assert steps == set(job.spec.rungs)
    assert "pause" in preview(job)[-1]


def test_the_first_rung_lies_past_the_warm_up_and_the_start_of_averaging():
    assert job_for(RATES, {"optim.schedule.warmup": 5}).spec.rungs == [8, 24]
    assert job_for(RATES, {"ema.start_step": 12}).spec.rungs == [16]


@pytest.mark.parametrize("name", NAMES)
def test_the_baseline_runs_to_the_end_unchanged_however_bad_it_is(name):
    state = play(
        job_for(RATES, {"train.eval_every_steps": 12}, trials=7, scheduler=name),
        lambda params, number: bowl(params, number) + 99 * (params["optim.lr"] == 0.01),
        slots=7,
    )
    baseline = state.trials[0]
    assert (baseline.is_baseline, baseline.status, baseline.step) == (True, "completed", 36)
    assert [segment.params for segment in baseline.segments] == [{"optim.lr": 0.01}]
    assert all(trial.status != "running" for trial in state.trials)


@pytest.mark.parametrize("name", ["asha", "median", "hyperband"])
def test_a_maximised_objective_keeps_the_same_trials_as_its_negative_minimised(name):
    lowest = play(job_for(RATES, trials=20, scheduler=name))
    job = job_for(RATES, trials=20, scheduler=name, objective=("mse", "max"))
    highest = play(job, lambda params, number: -bowl(params, number))
    assert fates(highest) == fates(lowest)
    assert any(trial.status == "stopped" for trial in lowest.trials)


def test_a_diverged_trial_is_not_ranked_and_changes_no_other_decision():
    rates = [0.02, 0.3, 0.001, 0.04, 0.005, 0.03, 0.1]

    def outcomes(options):
        job = job_for({"optim.lr": tune.grid_search(options)}, scheduler="asha")
        state = play(job, lambda params, number: math.nan if params["optim.lr"] > 5 else bowl(params, number))
        return state, {t.segments[0].params["optim.lr"]: (t.status, t.step) for t in state.trials}

    state, with_nan = outcomes([*rates[:2], 9.0, *rates[2:]])
    assert with_nan.pop(9.0) == ("diverged", 4)
    assert with_nan == outcomes(rates)[1]
    assert len(state.ranking()) == len(state.trials) - 1


@pytest.mark.parametrize("name", ["hyperband", "pbt"])
@pytest.mark.parametrize("number_of_trouble", [1, 2, 3, 4])
@pytest.mark.parametrize("slots", [1, 4])
def test_trials_that_wait_for_one_that_diverges_still_end(name, number_of_trouble, slots):
    def curve(params, number):
        return math.nan if params["optim.lr"] > 0.02 and number >= number_of_trouble else bowl(params, number)

    state = play(job_for(RATES, trials=18, scheduler=name), curve, slots=slots)
    assert {trial.status for trial in state.trials} - {"stopped"} == {"completed", "diverged"}


@pytest.mark.parametrize(
    ("scheduler", "search"),
    [("asha", "sobol"), ("asha", "tpe"), ("median", "sobol"), ("hyperband", "sobol"), ("pbt", "random")],
)
def test_a_sweep_resumed_at_any_point_decides_as_an_undisturbed_one(scheduler, search):
    def job():
        return job_for(RATES, trials=12, scheduler=scheduler, search=search)

    undisturbed = play(job())
    total = sum(len(trial.evaluations) for trial in undisturbed.trials)
    for cut in range(1, total, total // 7):
        state, resumed = play(job(), evaluations=cut), job()
        assert fates(play(resumed, state=reopened(state, resumed))) == fates(undisturbed)


@pytest.mark.parametrize("name", ["asha", "hyperband", "pbt"])
def test_added_trials_are_scheduled_too(name):
    state = play(job_for(RATES, trials=6, scheduler=name))
    before, job = fates(state), job_for(RATES, trials=16, scheduler=name)
    added = play(job, state=reopened(state, job))
    assert fates(added)[:6] == before
    assert any(trial.status == "stopped" or len(trial.segments) > 1 for trial in added.trials[6:])


def test_a_thousand_mutations_stay_in_range_and_decays_below_one():
    space = {
        **RATES,
        "ema.decay": tune.uniform(0.9, 0.9999),
        "loss_weights.size": tune.choice([0.0, tune.loguniform(0.1, 10)]),
        "train.batch_size": tune.choice([4, 8, 16]),
    }
    job = job_for(space, scheduler="pbt", track_decays=False)
    random.seed(0)
    params, seen = job.space.at([1, 1, 1, 1]), []
    for _ in range(1000):
        seen.append(params := mutate(job.space, params))
    assert all(1e-4 <= p["optim.lr"] <= 1 and 0.9 <= p["ema.decay"] <= 0.9999 for p in seen)
    assert all(p["loss_weights.size"] == 0 or 0.1 <= p["loss_weights.size"] <= 10 for p in seen)
    assert {p["train.batch_size"] for p in seen} == {4, 8, 16}
    # Moves are even in log(1 - decay), so each decade is visited about as often.
    assert 200 < sum(p["ema.decay"] > 0.999 for p in seen) < 470


@pytest.mark.parametrize("mutations", [RATES, {"optim": {"lr": RATES["optim.lr"]}}])
def test_a_users_own_pbt_is_held_in_range_and_clones_take_their_parents_shapes(mutations):
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations=mutations,
        perturbation_factors=(50, 70),
    )
    job = job_for({**RATES, "model.width": tune.randint(2, 99)}, trials=9, scheduler=scheduler)
    state = play(job, slots=2)
    clones = [segment for trial in state.trials for segment in trial.segments[1:]]
    assert max(segment.params["optim.lr"] for segment in clones) == 1
    widths = {
        trial.id: {segment.params["model.width"] for segment in trial.segments} for trial in state.trials
    }
    assert all(
        segment.values["model.width"] == segment.params["model.width"] in widths[segment.parent_trial]
        for segment in clones
    )


@pytest.mark.parametrize(
    ("key", "domain", "reason"),
    [
        ("model.width", tune.choice([4, 8]), "shapes"),
        ("model.items", tune.choice([40, 50]), "data"),
        ("train.steps", tune.choice([18, 36]), "cannot change"),
        ("optim.name", tune.choice(["sgd", "adam"]), "optimizer's state"),
    ],
)
def test_pbt_refuses_a_key_that_cannot_change_in_mid_run(key, domain, reason):
    with pytest.raises(InputError, match=f"cannot mutate {key}: .*{reason}"):
        job_for({**RATES, key: domain}, scheduler="pbt")


def test_pbt_may_mutate_a_model_key_that_keeps_the_shapes():
    assert (
        "model.dropout" in job_for({"model.dropout": tune.uniform(0, 0.5)}, scheduler="pbt").scheduler.mutated
    )


@pytest.mark.parametrize(
    ("scheduler", "stops"),
    [
        (ASHAScheduler(time_attr="step", grace_period=8, max_t=36, reduction_factor=2), {8, 16, 32}),
        (ASHAScheduler(metric="mse", mode="min", grace_period=2), {8, 32}),
        (HyperBandScheduler(max_t=9), {4, 12}),
        (HyperBandForBOHB(max_t=9), {4, 12}),
        (FIFOScheduler(), set()),
    ],
)
def test_any_tune_scheduler_object_works_and_is_left_unused(scheduler, stops):
    def run():
        return play(job_for(RATES, trials=24, scheduler=scheduler), slots=2)

    state = run()
    stopped = {trial.step for trial in state.trials if trial.status == "stopped"}
    assert stopped <= stops == set(state.spec.rungs)
    assert bool(stopped) == bool(stops)
    assert fates(run()) == fates(state)


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [
        ("ahsa", "did you mean 'asha'"),
        (ASHAScheduler(metric="mse", mode="max"), "but the objective is mse .min."),
        (ASHAScheduler(time_attr="epoch"), "time_attr='epoch'"),
        (
            PopulationBasedTraining(hyperparam_mutations={"lr": [1, 2]}),
            "mutates 'lr', which is not a dimension",
        ),
        (ASHAScheduler, "a name or a Ray Tune scheduler"),
    ],
)
def test_a_scheduler_that_would_silently_do_the_wrong_thing_is_refused(scheduler, message):
    with pytest.raises(InputError, match=message):
        job_for(RATES, scheduler=scheduler)


def test_the_first_rung_lies_past_the_longest_swept_warm_up():
    assert job_for({"optim.schedule.warmup": tune.choice([0, 16])}).spec.rungs == [20]


def test_a_population_stays_in_step_when_the_last_trial_to_reach_a_rung_diverges():
    job = job_for(RATES, trials=7, scheduler="pbt")
    state = play(job, evaluations=0)

    def curve(params, number):
        is_last = sum(len(trial.evaluations) < 2 for trial in state.trials if trial.status == "running") == 1
        return math.nan if number == 2 and is_last else bowl(params, number)

    play(job, curve, state)
    assert [(t.status, t.step) for t in state.trials if t.status != "completed"] == [("diverged", 8)]
    assert {segment.step for trial in state.trials for segment in trial.segments[1:]} == set(state.spec.rungs)
    assert all([e.number for e in t.evaluations] == list(range(1, 10)) for t in state.ranking())


def test_a_clone_changes_only_what_was_mutated_or_follows_from_that():
    space = {
        **RATES,
        "optim.eps": tune.sample_from(lambda config: config["optim.lr"] / 100),
        "model.width": tune.sample_from(lambda: random.randint(2, 99)),
    }
    first = play(
        job_for(space | {"ema.decay": tune.choice([0.3, 0.6])}, trials=6, scheduler="pbt"), evaluations=20
    )
    job = job_for(space, trials=6, scheduler="pbt")
    state = play(job, state=reopened(first, job))
    changes = [
        change for trial in state.trials for change in trial.segments[-1].values.get("train.changes", [])
    ]
    assert {frozenset(change["values"]) for change in changes} == {frozenset(["optim.lr", "optim.eps"])}


def test_pbt_refuses_a_key_that_turns_others_on_and_off():
    space = {"optim.name": tune.choice(["adam", "adamw"]), "loss_weights.size": tune.uniform(0, 1)}
    with pytest.raises(InputError, match=r"cannot mutate optim\.name: only_if"):
        job_for(space, scheduler="pbt", only_if={"loss_weights.size": {"optim.name": "adam"}})
