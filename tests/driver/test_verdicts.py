"""What a finished sweep says and keeps: against the user's own config, under constraints, after an audit."""

import json
import shlex
import shutil

import pytest
from ray import tune

import raytrain
from benchmarks.replay import replay
from raytrain import Sweep
from raytrain.driver.request import Request
from raytrain.errors import InputError, RunError
from raytrain.model.inference import evaluate
from raytrain.reporting.verdict import verdict
from raytrain.tune import main
from tests.support.curves import bowl, job_for, reopened
from tests.support.running import TOY, rows, state_in, sweep_here, train_here
from tests.support.toy import Toy

pytestmark = pytest.mark.in_process

RATES = {"optim.lr": tune.loguniform(1e-3, 0.3)}


@pytest.fixture
def config(tmp_path):
    """Its rate is so high that a longer average does better than its own."""
    (tmp_path / "config.yaml").write_text(f"extends: {TOY}\nema: {{decay: 0.05}}\noptim: {{lr: 0.5}}")
    return tmp_path / "config.yaml"


def test_the_winner_is_compared_with_the_config_as_train_runs_it(tmp_path, config, capsys):
    alone = train_here(tmp_path / "alone", config=config)
    space = RATES | {"ema.decay": tune.choice([0.7, 0.9])}
    state = sweep_here(tmp_path / "out", space, config=config, trials=4)
    assert state.baseline.objective < alone["objective"]
    summary = json.loads((tmp_path / "out/best/summary.json").read_text())
    assert (summary["baseline_objective"], summary["baseline_test"]) == (alone["objective"], alone["test"])
    printed = capsys.readouterr().out
    assert f"against {alone['test']['mse']:.4g} for your config" in printed
    assert "Recommendation: a lead on one seed may be luck" in printed


def test_a_better_decay_alone_is_a_new_value_that_can_be_confirmed(tmp_path, config, capsys):
    state = sweep_here(tmp_path / "out", {"ema.decay": tune.choice([0.7, 0.9])}, config=config, confirm=6)
    written, challenger = state.confirmation.contenders
    assert written.objectives[0] == train_here(tmp_path / "alone", "seed=1", config=config)["objective"]
    assert challenger.weight_sets == [state.baseline.best.weights] and challenger.mean < written.mean
    assert "differs only in the decay" in capsys.readouterr().out


def test_a_decay_that_fresh_seeds_reject_does_not_stay_the_winner(tmp_path, config):
    state = sweep_here(
        tmp_path / "out", {"ema.decay": tune.choice([0.7, 0.9])}, config=config, trials=1, confirm=2
    )
    assert not state.is_unchanged_baseline(state.baseline)
    state.confirmation.verdict = "baseline"
    assert (state.winner().best, state.winner().weights) == (state.baseline_best(), state.baseline_weights())
    assert "That is the baseline, with your own values: no trial held up against it." in verdict(state)


def test_the_recommended_command_confirms_the_sweep(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["--config", str(TOY), "--space", "optim.lr=loguniform(0.04,0.1)", "train.steps=9"]
    assert main([*words, "--trials=2", "--no-ray", "--time-budget", "1h"]) == 0
    *_, last = capsys.readouterr().out.splitlines()
    assert main(shlex.split(last.partition("run: python -m raytrain.tune")[2])) == 0
    (out,) = (tmp_path / "runs").iterdir()
    assert len(state_in(out).confirmation.seeds) == 5
    assert capsys.readouterr().out.endswith("Recommendation: use the new values.\n")


def test_a_baseline_that_wins_is_to_be_kept(tmp_path, capsys):
    sweep_here(tmp_path, {"optim.lr": tune.choice([1e-5])}, trials=2)
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("Recommendation: keep your values, since no trial has beaten them. Their lead on")
    assert last.endswith(f"with out='{tmp_path}' and confirm=5")


class Sized(Toy):
    def evaluate(self, data, rng):
        return super().evaluate(data, rng) | {"norm": self.head.weight.norm(), "width": self.settings.width}


SIZED, WIDTHS = f"family={__name__}:Sized", RATES | {"model.width": tune.choice([1, 2, 4, 16])}


def test_the_exported_weights_are_the_best_that_meet_the_constraint(tmp_path):
    state = sweep_here(tmp_path, RATES, SIZED, trials=5, scheduler="fifo", constraints={"norm": ("<", 0.7)})
    history = rows(tmp_path, "history")
    best = min((row for row in history if row["norm"] < 0.7), key=lambda row: row["mse"])
    assert best["mse"] > min(row["mse"] for row in history if row["trial_id"] == best["trial_id"])
    assert state.winner().objective == best["mse"] == evaluate(tmp_path / "best", [], "val")["objective"]
    assert raytrain.load(tmp_path / "best").head.weight.norm() < 0.7
    with pytest.raises(InputError, match=r"the objective was the lowest mse, with norm < 0\.7, now"):
        sweep_here(tmp_path, RATES, SIZED, trials=5, scheduler="fifo", constraints={"norm": ("<", 2)})


def test_a_constraint_that_is_missed_on_fresh_seeds_is_named():
    def scores(params, number):
        is_large = "seed" in params and params["optim.lr"] != 0.01
        return {
            "raw": {"mse": bowl(params, number) + params.get("seed", 0) / 99, "size": 9 if is_large else 1}
        }

    job = job_for(RATES, trials=6, scheduler="fifo", constraints={"size": ("<=", 5)})
    lines = verdict(replay(job, scores, options=Request(confirm=2)))
    assert "missed size <= 5 on 2 of 2 seeds" in " ".join(lines) and "keep your values" in lines[-1]


def test_a_constraint_that_no_trial_meets_leaves_no_winner(tmp_path):
    with pytest.raises(RunError, match=r"none has width <= 0\. The nearest is t\d+ with mse .*, width 4"):
        sweep_here(tmp_path, {"model.width": tune.choice([4])}, SIZED, constraints={"width": ("<=", 0)})
    assert not (tmp_path / "best").exists()


def test_each_trial_of_the_pareto_front_has_a_model_folder(tmp_path, capsys):
    for trials in (4, 12):
        sweep_here(
            tmp_path,
            WIDTHS,
            SIZED,
            "train.steps=9",
            trials=trials,
            objective=[("mse", "min"), ("width", "min")],
        )
        points = {row["trial_id"]: (row["objective"], row["val.width"]) for row in rows(tmp_path, "trials")}
        front = {
            n
            for n, p in points.items()
            if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in points.values())
        }
        assert {row["trial_id"] for row in rows(tmp_path, "trials") if row["is_on_pareto_front"]} == front
        assert {folder.name for folder in (tmp_path / "pareto").iterdir()} == front
    assert len(front) > 1 and "Pareto front: " in capsys.readouterr().out
    for name in front:
        assert evaluate(tmp_path / "pareto" / name, [], "val")["objective"] == points[name][0]


def test_a_warm_start_begins_at_the_earlier_best_and_resumes_without_that_folder(tmp_path):
    earlier = sweep_here(tmp_path / "earlier", WIDTHS, trials=10)
    state = sweep_here(tmp_path / "out", WIDTHS, "seed=1", trials=3, warm_start=tmp_path / "earlier")
    assert state.trials[1].segments[0].params in [t.segments[0].params for t in earlier.ranking()[:3]]
    with pytest.raises(InputError, match=r"has swept optim\.lr, model\.width, and none of this space's keys"):
        job_for({"optim.weight_decay": tune.uniform(0, 1)}, warm_start=tmp_path / "earlier")
    shutil.rmtree(tmp_path / "earlier")
    grown = sweep_here(tmp_path / "out", WIDTHS, "seed=1", trials=5, warm_start=tmp_path / "earlier")
    assert grown.spec.warm_start == state.spec.warm_start and len(grown.trials) == 5


def test_audited_trials_end_as_they_would_have_without_early_stopping(tmp_path, capsys):
    def run(out, scheduler, **flags):
        Sweep(TOY, RATES, trials=8, search="sobol", scheduler=scheduler).run(out=out, no_ray=True, **flags)
        return state_in(out)

    whole = run(tmp_path / "whole", "fifo")
    assert len(run(tmp_path / "out", "asha", audit=2).audited) == 2
    state = run(tmp_path / "out", "asha", audit=99)
    assert [(t.status, t.objective) for t in state.trials] == [(t.status, t.objective) for t in whole.trials]
    assert "Audit: 2 stopped trials ran to the end" in capsys.readouterr().out
    assert evaluate(tmp_path / "out/best", [], "val")["objective"] == whole.winner().objective


@pytest.mark.parametrize("has_slow_starter", [True, False])
def test_an_audit_says_whether_a_better_trial_was_lost_and_the_sweep_still_grows(has_slow_starter):
    def curve(params, number):
        return -1 if has_slow_starter and number == 9 and params["optim.lr"] == 1e-4 else bowl(params, number)

    job = job_for(RATES, trials=12, initial=[{"optim.lr": 0.1}, {"optim.lr": 0.03}, {"optim.lr": 1e-4}])
    state = replay(job, curve, options=Request(audit=12))
    (line,) = (line for line in verdict(state) if line.startswith("Audit"))
    assert ("had lost t003 with mse -1" if has_slow_starter else "lost no better one") in line
    job = job_for(RATES, trials=14)
    assert len(replay(job, curve, reopened(state, job), options=Request()).trials) == 14
