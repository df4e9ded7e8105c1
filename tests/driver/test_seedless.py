"""Confirming a script whose score does not depend on the seed."""

import shlex

import pytest
from ray import tune

from raytrain.driver.request import Request
from raytrain.driver.resuming import check_resume, open_state
from raytrain.errors import InputError
from raytrain.reporting.verdict import verdict
from raytrain.state.spec import ScriptSpec
from raytrain.state.state_file import write_state
from raytrain.storage.folder import Folder
from tests.driver.scripted import run_script, script_job
from tests.support.curves import reopened


def job_with(command, **more):
    space = {"x": tune.grid_search([1, 2, 3])}
    return script_job(space, command=command, baseline={"x": 4}, scheduler="fifo", **more)


def steady(config, start):
    return [config["x"]]


def seeded(config, start):
    return [config["x"] * (1 + config["seed"] / 100)]


def seed_runs_of(pool):
    return [name for name in pool.starts if "-seed" in name]


@pytest.mark.parametrize("more", [{}, {"average_over": {"fold": [0, 1]}}])
def test_without_a_seed_one_repeated_score_ends_the_confirmation_until_the_seed_is_added(tmp_path, more):
    job = job_with("true {args}", **more)
    state, _ = run_script(job, steady)
    assert "add {seed} to the command" in verdict(state)[-1]
    for expected in (["t000-seed1"], []):
        state, pool = run_script(job, steady, reopened(state, job), confirm=5)
        assert seed_runs_of(pool) == expected and [run.id for run in state.seed_runs] == ["t000-seed1"]
        assert (state.confirmation.verdict, state.winner().id) == ("unknown", "t001")
        assert "nothing is confirmed" in verdict(state)[-2] and "add {seed}" in verdict(state)[-1]

    with pytest.raises(InputError, match="the command was"):
        check_resume(state, Folder(tmp_path), job_with("true {args} -v {seed} -f", **more), Request())
    job = job_with("true {args} --seed {seed}", **more)
    state = reopened(check_resume(state, Folder(tmp_path), job, Request()), job)
    state, pool = run_script(job, seeded, state, confirm=5)
    assert len(seed_runs_of(pool)) == len(pool.starts) == 20 and state.confirmation.verdict == "better"


def test_a_forgotten_run_leaves_no_files_to_continue_from(tmp_path):
    write_state(Folder(tmp_path), run_script(job_with("true {x}"), steady, confirm=5)[0])
    for name in ("t000", "t000-seed1"):
        (tmp_path / "trials" / name / "files").mkdir(parents=True)
    for command, kept in [("true {x}", ["t000", "t000-seed1"]), ("true {x} {seed}", ["t000"])]:
        open_state(Folder(tmp_path), job_with(command), Request())
        assert sorted(path.name for path in (tmp_path / "trials").iterdir()) == kept


def test_a_script_that_is_random_by_itself_is_confirmed_without_a_seed():
    assert run_script(job_with("true {x}"), seeded, confirm=5)[0].confirmation.verdict == "better"


def test_a_seed_that_is_passed_and_ignored_costs_one_round():
    state, pool = run_script(job_with("true {x} {seed}"), steady, confirm=5)
    assert len(seed_runs_of(pool)) == 4 and state.confirmation.seeds == [1]
    assert "let the seed change your training" in verdict(state)[-1]


@pytest.mark.parametrize("command", ["true {args}", "true {args} {seed}"])
@pytest.mark.parametrize("more", [{}, {"average_over": {"fold": [0, 1]}}])
def test_runs_under_way_are_given_up_also_if_the_baseline_misses_a_constraint(command, more):
    job = job_with(command, constraints={"loss": ("<", 3.5)}, **more)
    state, pool = run_script(job, steady, slots=3, confirm=5)
    assert len(seed_runs_of(pool)) <= (7 if "seed" in command else 1) and state.status == "finished"
    assert "nothing is confirmed" in verdict(state)[-2] and state.winner().id == "t001"


def test_a_coarse_score_that_repeats_by_chance_ends_nothing():
    def coarse(config, start):
        return [config["x"] + (config["x"] == 2) * (config["seed"] % 2) / 2]

    state, pool = run_script(job_with("true {x} {seed}"), coarse, confirm=5)
    assert len(seed_runs_of(pool)) == 20 and state.confirmation.verdict == "better"


@pytest.mark.parametrize(
    ("old", "new", "is_accepted"),
    [
        ("t {x}", "t {x} --seed={seed}", True),
        ("t {x}", "t --random-state {seed} {x}", True),
        ("t {x}", "t {x} {seed}", True),
        ("t {x}", "t {x} +train.seed={seed}", True),
        ("t {x}", "env SEED={seed} t {x}", True),
        ("t --seed 42 {x}", "t --seed {seed} {x}", True),
        ("sh -c 't {x}'", "sh -c 't {x} --seed={seed}'", True),
        ("t {x}", "t {x} --fast --seed={seed}", False),
        ("t {x} --fast", "t {x} --seed={seed}", False),
        ("t {x} {seed}", "t {x}", False),
        ("t {x}", "t {x}", False),
    ],
)
def test_only_the_seed_may_be_added_to_a_command(old, new, is_accepted):
    before, after = (ScriptSpec(shlex.split(command), None, False) for command in (old, new))
    assert after.only_adds_seed_to(before) == is_accepted
