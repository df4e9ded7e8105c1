"""Naming proxies, and all that a sweep with them must still do. Made-up curves stand in for training."""

import math
from functools import partial

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from raytrain import Sweep
from raytrain.driver import dry_run
from raytrain.driver.request import Request
from raytrain.driver.resuming import open_state
from raytrain.errors import Failure, InputError, RunError
from raytrain.messages import StartRequest, WorkerResult
from raytrain.search.curve_model.warm_start import warm_start_from
from raytrain.search.planned_trials import planned_trials
from raytrain.state.state_file import write_state
from raytrain.state.trial import RAW, Evaluation
from raytrain.storage.folder import Folder
from raytrain.trainables.protocol import Measurement
from raytrain.tune import _proxy
from tests.driver.scripted import run_script, script_job
from tests.support.curves import job_for
from tests.support.running import job_of

SPACE = {"x": tune.uniform(0, 1)}
SMALL, MIDDLE = {"width": 8}, {"width": 32}
job_with = partial(script_job, SPACE, baseline={"x": 0.9, "width": 256}, proxies=[SMALL], trials=10)


def curve(config, start):
    """A proxy scores better than any full-size trial, and one of width 1 always fails."""
    if config["width"] == 1:
        return [WorkerResult(has_exited=True, failure=Failure(f"too narrow for {config['x']}"))]
    loss = (config["x"] - 0.3) ** 2 + config["width"] / 100
    return [loss + 1 / number for number in range(1, 2 if config["width"] < 256 else 10)]


def resumed(state, out, job, **flags):
    write_state(Folder(out), state)
    return open_state(Folder(out), job, Request(out, **flags))


def widths(state):
    return [state.config_of(trial.segments[0])["width"] for trial in state.trials]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("width=32, model.depth=2", {"width": 32, "model.depth": 2}),
        ("sizes=[8,[1,2]],rate=1e-3", {"sizes": [8, [1, 2]], "rate": 0.001}),
        ("split='train[:1%,a=b',of={a: 1, b: 2}", {"split": "train[:1%,a=b", "of": {"a": 1, "b": 2}}),
    ],
)
def test_a_typed_proxy_is_split_only_between_its_keys(text, values):
    assert _proxy(text) == values


@pytest.mark.parametrize("text", ["", "width", "width=", "width=32,64", "width=32,", "a=1,a=2", "=1"])
def test_a_garbled_proxy_is_refused(text):
    with pytest.raises(InputError, match=r"needs KEY=VALUE|given twice"):
        _proxy(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"proxies": SMALL}, "must be a list of dicts"),
        ({"proxies": [SMALL, {}]}, "a proxy is empty"),
        ({"proxies": [{"width": tune.choice([1, 2])}]}, "one plain value for width"),
        ({"proxies": [SMALL | {"x": 0.5}]}, "sets x, but x is swept"),
        ({"average_over": {"width": [1, 2]}}, "width is averaged over"),
        ({"proxies": [{"w": [1, 2]}], "average_over": {"w.0": [1, 2]}}, "sets w, but w.0 is averaged over"),
        ({"proxies": [SMALL | {"seed": 1}]}, "cannot set seed"),
        ({"proxies": [SMALL | {"scaling.cpus_per_worker": 1}]}, "the same for all trials"),
        ({"proxies": [{"widht": 8}]}, "unknown key 'widht': did you mean 'width'"),
        ({"proxies": [{"width": 256.0}]}, "is the same as the full size"),
        ({"proxies": [SMALL, MIDDLE, SMALL]}, "is the same as an earlier one"),
        ({"proxies": [{"width": math.nan}]}, "the proxy width=nan: width cannot be nan"),
        ({"command": "true {x}", "baseline": None}, "width, which the command never passes"),
        ({"command": "true {x} {width}", "baseline": None}, "use --baseline width=VALUE"),
        ({"command": None, "function": lambda values: 0, "baseline": None}, "use --baseline width=VALUE"),
        ({"search": "tpe"}, "use --search gp, or leave the proxies out"),
        *(
            ({"scheduler": each}, "use --scheduler forecast")
            for each in ("pbt", "hyperband", ASHAScheduler())
        ),
    ],
)
def test_a_mistake_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        job_with(**arguments)


@pytest.mark.parametrize("width", [4, 64])
def test_an_override_sets_the_full_size_and_gets_a_warning_if_a_proxy_is_larger(width, capsys):
    sweep = Sweep(command="true {args}", space=SPACE, objective=("loss", "min"), proxies=[SMALL])
    job = job_of(sweep, {"width": width})
    assert (job.spec.config["width"], job.space.segment({"x": 0}, proxy=0).values["width"]) == (width, 8)
    assert ("holds only at full size" in capsys.readouterr().err) == (width < 8)


def test_a_familys_proxy_is_checked_and_has_rungs_of_its_own():
    space = {"optim.lr": tune.loguniform(1e-3, 0.3)}
    with pytest.raises(
        InputError, match=r"^the proxy model.widht=2: (?!the proxy).*did you mean 'model.width'"
    ):
        job_for(space, proxies=[{"model.widht": 2}])
    job = job_for(space, {"train.steps": 900}, proxies=[{"train.steps": 90}])
    assert [size.rules.rungs(size.run) for size in job.sizes] == [[10, 30], [100, 300]]
    alone = job_for(space, {"train.steps": 900}, trials=64)
    assert job.spec.trials == 64 and 2 < job.spec.expected_trainings < alone.spec.expected_trainings / 2


@pytest.mark.parametrize(
    ("arguments", "has_trial"),
    [
        ({"command": "true {args}"}, True),
        ({"command": "true {args}", "train_baseline": False}, False),
        ({"command": "true {x} {width}"}, False),
        ({"command": None, "function": lambda values: 0}, False),
    ],
)
def test_a_baseline_of_only_the_size_trains_if_the_script_has_defaults(arguments, has_trial):
    job = job_with(baseline={"width": 256}, trials=3, **arguments)
    state, _ = run_script(job, lambda config, start: [config.get("x", 1)])
    assert bool(state.baseline) == has_trial and widths(state)[-1] == 256


def test_a_function_of_a_proxys_key_follows_the_proxy_and_params_keep_the_full_sizes_terms():
    space = SPACE | {"width": 256, "hidden": tune.sample_from(lambda config: 4 * config["width"])}
    segment = script_job(space, proxies=[SMALL]).space.segment({"x": 0.5}, proxy=0)
    assert segment.params == {"x": 0.5, "hidden": 1024}
    assert segment.values == {"x": 0.5, "hidden": 32, "width": 8}


@pytest.mark.parametrize("scheduler", ["forecast", "asha", "fifo"])
def test_only_the_full_size_wins_is_confirmed_and_is_audited(scheduler):
    state, pool = run_script(job_with(scheduler=scheduler, trials=16), curve, confirm=2, audit=9)
    assert state.winner().proxy is None and state.ranking(0)[0].objective < state.winner().objective
    assert not any(trial.weights for trial in state.at_size(0))
    assert {*state.audited} <= {trial.id for trial in state.at_size()}
    starts = [each for each in pool.requests if isinstance(each, StartRequest)]
    assert {each.config["width"] for each in starts if "seed" in each.trial_id} == {256}
    assert {(each.proxy, each.config["width"]) for each in starts} == {(0, 8), (None, 256)}


def test_all_initial_points_run_first_and_at_full_size():
    points = [{"x": number / 10} for number in range(1, 6)]
    state, _ = run_script(job_with(initial=points), curve)
    assert [(t.segments[0].params, t.proxy) for t in state.trials[1:6]] == [(p, None) for p in points]


def test_every_run_of_an_average_has_its_trials_size():
    state, _ = run_script(job_with(average_over={"fold": [0, 1]}, trials=6), curve)
    runs = [(trial.proxy, run) for trial in state.trials for run in trial.runs]
    sizes = {(proxy, run.proxy, state.config_of(run.segments[0])["width"]) for proxy, run in runs}
    assert sizes == {(0, 0, 8), (None, None, 256)}


def test_the_pareto_front_has_only_the_full_size():
    def two_goals(config, start):
        scores = {RAW: {"loss": config["x"] + config["width"], "latency": config["width"] - config["x"]}}
        evaluation = Evaluation(1, 1, scores, RAW, scores[RAW]["loss"], {})
        return [WorkerResult(1, evaluation=evaluation, is_running=True)]

    state, _ = run_script(job_with(objective=[("loss", "min"), ("latency", "min")]), two_goals)
    assert state.at_size(0) and {t.id for t in state.pareto_front()} == {t.id for t in state.at_size()}


def test_a_warm_start_ranks_one_size_which_is_a_proxy_if_the_full_size_has_no_ranking():
    state, _ = run_script(job_with(), curve)
    for proxy in None, 0:
        own = [trial.segments[0].params for trial in state.at_size(proxy)]
        learned = warm_start_from(state, "earlier").params
        assert learned[1:] and all(params in own for params in learned)
        state.trials = [state.baseline, *state.at_size(0)]


def test_a_resume_takes_further_proxies_and_refuses_to_lose_one_with_scores(tmp_path):
    state, _ = run_script(job_with(proxies=[MIDDLE]), curve)
    before, job = widths(state), job_with(proxies=[SMALL, MIDDLE], trials=20)
    state, _ = run_script(job, curve, resumed(state, tmp_path, job))
    assert widths(state)[:10] == before and len(state.trials) == 20
    assert {(t.proxy, width) for t, width in zip(state.trials, widths(state), strict=True)} == {
        (0, 8),
        (1, 32),
        (None, 256),
    }
    with pytest.raises(InputError, match="scores of the proxy width=32, which is no longer listed"):
        resumed(state, tmp_path, job_with())


@pytest.mark.parametrize(("mended", "width"), [([SMALL], 8), ([], 256)])
def test_a_proxy_that_fails_ends_the_sweep_and_mending_it_loses_nothing(tmp_path, mended, width):
    job, states = job_with(proxies=[{"width": 1}]), []
    with pytest.raises(RunError, match=r"the first 3 trials of the proxy width=1 .*too narrow.* resume"):
        run_script(job, curve, queue=lambda state: states.append(state) or job.make_queue(state))
    job = script_job(SPACE | {"width": 256}, baseline={"x": 0.9}, proxies=mended, trials=10)
    state, pool = run_script(job, curve, resumed(states[0], tmp_path, job))
    assert widths(state)[1:4] == [width] * 3 and "t000" not in pool.starts
    assert all(trial.objective is not None for trial in state.trials)


def test_a_proxy_that_always_diverges_ends_the_sweep():
    def diverging(config, start):
        return (
            curve(config, start) if config["width"] > 8 else [WorkerResult(divergence="NaN", has_exited=True)]
        )

    with pytest.raises(RunError, match=r"the first 9 trials of the proxy width=8 .*NaN"):
        run_script(job_with(trials=30), diverging)


def test_a_failed_trial_runs_again_at_its_own_size(tmp_path):
    def failing_once(config, start):
        return curve(config | {"width": 1} if config["x"] == 0.5 else config, start)

    state, _ = run_script(job := job_with(), failing_once)
    failed, before = [t.id for t in state.at_size(0) if t.status == "failed"], widths(state)
    state, pool = run_script(job, curve, resumed(state, tmp_path, job, retry_failed=True))
    assert failed and {*failed} <= {*pool.starts} and widths(state) == before


@pytest.mark.parametrize("costs", [[], [0.01], [0.5], [0.001, 0.1, 2.0]])
@pytest.mark.parametrize("trials", [1, 2, 7, 64, 10**9])
def test_the_planned_trials_add_up_and_leave_the_full_size_its_share(costs, trials):
    counts = planned_trials(costs, trials)
    assert sum(counts) == trials and min(counts) >= 0 and counts[-1] >= 0.15 * trials
    assert len(counts) == len(costs) + 1


@pytest.mark.parametrize(
    ("proxy", "full", "cost", "time"),
    [
        ((1, True), (100, True), "1.0% of a full training", "about "),
        ((1, True), (20, False), "under 5.0% of a full training", "more than "),
        ((20, False), (20, False), "12.5% of the full size's time for a report", "more than "),
    ],
)
def test_the_dry_run_quotes_what_it_has_measured(proxy, full, cost, time, monkeypatch):
    def measure(segment, pack):
        (seconds, is_whole), pace = (full, 8) if segment.proxy is None else (proxy, 1)
        return Measurement([], seconds, seconds, is_whole, report_seconds=pace)

    job = job_with(trials=None)
    monkeypatch.setattr(job.trainable, "measure", measure)
    lines = dict(line.split(":", 1) for line in dry_run.quote(job, Request(no_ray=True))[1:])
    assert lines["The proxy width=8"].endswith(f"each at {cost}") and time in lines["Time"]
    counts = [int(lines[name].split()[1]) for name in ("The proxy width=8", "The full size width=256")]
    share = float(cost.split("%")[0].split()[-1]) / 100
    assert sum(counts) == 64 or counts[1] == 12
    assert f"{sum(counts) / (share * counts[0] + counts[1]):.1f} times as long" in lines["Saving"]
