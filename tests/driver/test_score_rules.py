"""Which evaluation is a trial's score, and which trials can win."""

from statistics import fmean

import pytest
from ray import tune

from raytrain import Sweep
from raytrain.errors import InputError
from raytrain.model.inference import evaluate
from raytrain.reporting.verdict import verdict
from raytrain.state.objective import Objective
from raytrain.state.trial import RAW, Evaluation, score_of
from raytrain.stopping import StopCondition
from tests.driver.scripted import report, run_script, script_job
from tests.support.running import TOY, rows, state_in

CURVES = {0: [9, 9, 2], 1: [9, 1, 8], 2: [3, 3, 3]}
GRID = {"x": tune.grid_search(list(CURVES))}


def curves(config, start):
    return CURVES[config["x"]]


@pytest.mark.parametrize(
    ("rule", "winner", "scores", "others"),
    [
        (None, "t000", [2, 8, 3], "best, t001 would win with 1. With --score mean, t002 would win with 3."),
        ("best", "t001", [2, 1, 3], "last, t000 would win with 2. With --score mean, t002"),
        ("mean", "t002", [20 / 3, 6, 3], "last, t000 would win with 2. With --score best, t001"),
    ],
)
def test_the_rule_picks_the_winner_and_the_verdict_names_those_of_the_others(rule, winner, scores, others):
    state, _ = run_script(script_job(GRID, score=rule, scheduler="fifo"), curves)
    assert ([trial.objective for trial in state.trials], state.winner().id) == (scores, winner)
    assert f"by their {rule or 'last'} loss. With --score {others}" in "\n".join(verdict(state))


def test_rules_that_agree_are_not_mentioned():
    state, _ = run_script(script_job(GRID, scheduler="fifo"), lambda config, start: [9, config["x"]])
    assert "--score" not in "".join(verdict(state))


def test_a_thinned_evaluation_weighs_as_much_as_its_reports():
    curve = [report(number, loss).evaluation for number, loss in [(0, 7), (1, 1), (2, 4), (6, 0.5)]]
    assert score_of(curve, Objective("loss", "min", score="mean")).objective == fmean([7, 1, 4, *[0.5] * 4])


def test_a_mean_keeps_a_constant_metric_and_one_that_comes_only_at_the_end():
    metrics = [{"loss": 1, "size": 0.1}] * 2 + [{"loss": 4, "size": 0.1, "latency": 5}]
    curve = [Evaluation(n, n, {RAW: each}, RAW, each["loss"], {}) for n, each in enumerate(metrics, 1)]
    mean = score_of(curve, Objective("loss", "min", score="mean"))
    assert mean.metrics == {"loss": 2, "size": 0.1, "latency": 5}


def test_a_confirmation_follows_the_rule():
    def noisy(config, start):
        return [0.3 - config["x"] / 5, 0.3 + config["x"] / 20 + config["seed"] / 1000]

    job = script_job({"x": tune.grid_search([0, 1])}, baseline={"x": 0}, scheduler="fifo")
    assert run_script(job, noisy, confirm=3)[0].confirmation.verdict == "baseline"


@pytest.mark.parametrize("rule", ["last", "best", "mean"])
@pytest.mark.parametrize("objective", [("loss", "min"), [("loss", "min"), ("size", "min")]])
def test_a_script_that_is_cut_off_while_it_leads_does_not_beat_a_completed_one(rule, objective):
    stop = StopCondition(0)

    def script(config, start):
        for number in (1, 2):
            result = report(number, 0.1 if config["x"] else 0.5)
            result.evaluation.metrics["size"] = 1
            if config["x"]:
                stop._stop = 0
                stop.grace_seconds = float("inf")
            yield result

    job = script_job(GRID, score=rule, objective=objective, scheduler="fifo")
    state, _ = run_script(job, script, stop=stop)
    assert [(t.status, bool(t.weights)) for t in state.trials] == [("completed", True), ("running", True)]
    assert state.winner().id == "t000" and state.trials[1] not in state.pareto_front()
    assert "t001 was ahead with 0.1, but has not completed" in "".join(verdict(state))


@pytest.mark.in_process
@pytest.mark.parametrize("rule", ["last", "mean"])
def test_a_family_keeps_its_last_weights_and_its_rule(tmp_path, rule, capsys):
    def run(**more):
        # The aim is reversed, so that the best evaluation is an early one.
        space = {"optim.lr": tune.choice([0.003]), "ema.decay": tune.choice([0.5, 0.9])}
        sweep = Sweep(TOY, space, objective=("mse", "max"), trials=2, scheduler="fifo", **more)
        return sweep.run(out=tmp_path, no_ray=True)

    summary, winner = run(score=rule), state_in(tmp_path).winner()
    scores = [evaluation.objective for evaluation in winner.evaluations]
    assert max(scores) > scores[-1] and (summary["step"], summary["score"]) == (winner.total_steps, rule)
    assert summary["objective"] == pytest.approx(scores[-1] if rule == "last" else fmean(scores))
    assert summary["objective"] in [row["objective"] for row in rows(tmp_path, "trials")]
    assert evaluate(tmp_path / "best", [], "val")["objective"] == pytest.approx(scores[-1], rel=1e-5)
    assert "Do not trust" not in capsys.readouterr().out
    assert run() == summary
    with pytest.raises(InputError, match=f"a trial's score was its {rule}, now its best"):
        run(score="best")
