"""Whole sweeps of a real model, with slots in this process."""

import json
import random
from contextlib import closing
from types import SimpleNamespace

import pytest
import yaml
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining
from torch.utils.data import Subset

from raytrain.driver.checks import Checks
from raytrain.driver.recorder import Recorder
from raytrain.driver.writer import StateWriter
from raytrain.errors import InputError, RunError
from raytrain.model.inference import evaluate
from raytrain.search.schedulers.registry import NAMES
from raytrain.search.searchers.registry import SEARCHES
from raytrain.storage.folder import Folder
from raytrain.trials.parents import Parents
from tests.support.running import rows, state_in, sweep_here, train_here
from tests.support.toy import Toy

pytestmark = pytest.mark.in_process

RATES = {"optim.lr": tune.loguniform(1e-3, 0.3)}
SPACE = {**RATES, "ema.decay": tune.choice([0.3, 0.6])}


def summary(out):
    return json.loads((out / "best/summary.json").read_text())


@pytest.mark.parametrize(
    ("scheduler", "search"),
    sorted({(name, "sobol") for name in NAMES} | {("asha", name) for name in SEARCHES}),
)
def test_every_scheduler_and_search_exports_weights_that_reproduce_the_best_score(
    tmp_path, scheduler, search
):
    space = SPACE | ({"optim.lr": tune.qloguniform(0.01, 0.2, 0.01)} if search == "grid" else {})
    trials = 5 if scheduler == "pb2" else 10
    length = ["train.eval_every_steps=9"] * (scheduler == "pb2")
    sweep_here(tmp_path, space, *length, trials=trials, scheduler=scheduler, search=search, concurrency=2)
    table, history, best = rows(tmp_path, "trials"), rows(tmp_path, "history"), summary(tmp_path)
    assert len(table) == trials
    assert best["objective"] == min(row["objective"] for row in table) < best["baseline_objective"]
    assert evaluate(tmp_path / "best", [], "val")["objective"] == best["objective"]
    assert evaluate(tmp_path / "best", [], "test")["objective"] == best["test"]["mse"]
    assert len({(row["trial_id"], row["step"], row["weights"]) for row in history}) == len(history)
    for row in table:
        assert row["objective"] == min(h["objective"] for h in history if h["trial_id"] == row["trial_id"])


def test_the_tables_have_the_documented_columns(tmp_path):
    sweep_here(tmp_path, SPACE, trials=3)
    baseline, history = rows(tmp_path, "trials")[0], rows(tmp_path, "history")
    expected = {"trial_id": "t000", "status": "completed", "is_baseline": True, "step": 36, "optim.lr": 0.01}
    assert baseline.items() >= (expected | {"ema_decay": None, "ema.decay": None, "nan_resets": 0}).items()
    assert baseline["seconds"] > baseline["compute_seconds"] > 0
    assert [row["weights"] for row in history[:5]] == ["raw", "ema_0.3", "ema_0.5", "ema_0.6", "ema_0.9"]
    assert history[0].keys() >= {
        "trial_id",
        "step",
        "objective",
        "lr",
        "mse",
        "size",
        "train_mse",
        "train_size",
    }


def test_the_exported_config_trains_to_the_winners_score(tmp_path):
    sweep_here(tmp_path / "sweep", SPACE, trials=8)
    again = train_here(tmp_path / "again", config=tmp_path / "sweep/best/config.yaml")
    assert again["objective"] == summary(tmp_path / "sweep")["objective"]


def test_one_trial_of_eight_diverges_and_the_others_finish(tmp_path):
    space = {"optim.lr": tune.grid_search([0.02, 0.03, 1e30, 0.04, 0.05, 0.06, 0.07])}
    sweep_here(tmp_path, space, "optim.name=sgd", scheduler="fifo")
    table = rows(tmp_path, "trials")
    assert [row["status"] for row in table] == ["completed"] * 3 + ["diverged"] + ["completed"] * 4
    assert (table[3]["objective"], table[3]["nan_resets"]) == (None, 3)


def test_a_metric_that_stays_nan_ends_every_trial_at_its_first_report_with_no_winner(tmp_path):
    with pytest.raises(RunError, match=r"no winner: 8 trials .*8 diverged"):
        sweep_here(tmp_path, RATES, "model.nan_metric=true", trials=8)
    assert {(row["status"], row["step"]) for row in rows(tmp_path, "trials")} == {("diverged", 4)}
    assert not (tmp_path / "best").exists()


def test_a_leader_that_diverges_late_is_not_the_winner(tmp_path):
    space = {"optim.lr": tune.grid_search([0.08]), "model.nan_loss_at": tune.grid_search([[35]])}
    state = sweep_here(tmp_path, space, "nan.policy=stop", scheduler="fifo")
    assert state.trials[1].best.objective < state.trials[0].objective
    assert summary(tmp_path)["trial_id"] == "t000"


def test_failing_trials_do_not_end_the_sweep_and_show_their_traceback_once(tmp_path, capsys):
    state = sweep_here(tmp_path, {"model.raise_at": tune.grid_search([1, 2, 3, 999])})
    assert [trial.status for trial in state.trials] == [
        "completed",
        "failed",
        "failed",
        "failed",
        "completed",
    ]
    assert rows(tmp_path, "trials")[1]["error"] == "ZeroDivisionError: the toy broke"
    assert capsys.readouterr().err.count("Traceback") == 1


def test_three_first_failures_alike_end_the_sweep_and_the_mended_one_starts_afresh(tmp_path, capsys):
    out, switch = tmp_path / "out", tmp_path / "broken"
    switch.touch()
    overrides = ["model.raise_at=2", f"model.only_while={switch}"]
    with pytest.raises(RunError, match="first 3 trials failed with the same error: ZeroDivisionError"):
        sweep_here(out, RATES, *overrides, trials=9)
    assert len(rows(out, "trials")) == 3
    error = capsys.readouterr().err
    assert error.count("Traceback") == 1
    assert "toy.py" in error
    assert "runner.py" not in error
    switch.unlink()
    assert len(sweep_here(out, RATES, *overrides, trials=9).ranking()) == 9


def test_a_clone_gets_its_parents_whole_state_and_uses_its_new_values_from_the_first_step(
    tmp_path, monkeypatch
):
    handed, start_request = [], Recorder.start_request

    def spy(store, trial, wait_at):
        if (request := start_request(store, trial, wait_at)).checkpoint:
            handed.append((trial.id, *request.checkpoint.name.removeprefix("checkpoints/").split("-")[:2]))
        return request

    monkeypatch.setattr(Recorder, "start_request", spy)
    space = {**RATES, "loss_weights.size": tune.loguniform(0.01, 1), "ema.decay": tune.uniform(0.1, 0.9)}
    schedule = ["optim.schedule.name=step", "optim.schedule.period=1", "optim.schedule.gamma=0.9"]
    state = sweep_here(
        tmp_path / "sweep", space, *schedule, "train.steps=9", trials=6, scheduler="pbt", track_decays=False
    )
    clones = [(trial, n, segment) for trial in state.trials for n, segment in enumerate(trial.segments) if n]
    assert len(clones) >= 8
    for trial, index, segment in clones:
        assert (trial.id, segment.parent_trial, str(segment.step)) in handed
        first = next(evaluation for evaluation in trial.evaluations if evaluation.segment == index)
        assert first.step == segment.step + 1
        assert first.training["lr"] == segment.params["optim.lr"]
        assert first.training["effective_lr"] == pytest.approx(segment.params["optim.lr"] * 0.9**segment.step)
        assert f"ema_{segment.params['ema.decay']}" in first.scores
    # Unless the optimizer and the EMA came along too, a run of its own would score otherwise.
    trial, index, _ = clones[-1]
    (config := tmp_path / "clone.yaml").write_text(yaml.safe_dump(state.config_of(trial.segments[index])))
    train_here(tmp_path / "replay", config=config)
    assert state_in(tmp_path / "replay").trials[0].evaluations[-1].scores == trial.evaluations[-1].scores


def test_train_replays_the_schedule_of_a_pbt_winner_exactly(tmp_path):
    space = {**SPACE, "loss_weights.size": tune.loguniform(0.01, 1), "model.dropout": tune.uniform(0, 0.3)}
    # Under this seed, the winner descends from several clones.
    settings = "optim.schedule.name=cosine", "seed=8"
    state = sweep_here(tmp_path / "sweep", space, *settings, trials=9, scheduler="pbt", search="sobol")
    winner = state.winner()
    assert len(winner.best_segment.values["train.changes"]) >= 2
    train_here(tmp_path / "again", config=tmp_path / "sweep/best/config.yaml")
    (replayed,) = (
        e for e in state_in(tmp_path / "again").trials[0].evaluations if e.step == winner.best.step
    )
    assert replayed.scores[winner.best.weights] == winner.best.scores[winner.best.weights]


@pytest.fixture
def files_at_each_save(monkeypatch, tmp_path):
    """Makes saves as frequent as they can be, and counts the checkpoints and weights on disk after each.

    It leaves out the ended trials that may yet win, which keep one of each, and the pause check's checkpoint.
    """
    counts, received, adopt = [], set(), StateWriter.adopt

    def save_and_count(writer, state):
        writer.once_saved(lambda: None)
        writer.flush_actions(state)
        unfinished, out = sum(trial.status == "running" for trial in state.trials), Folder(tmp_path)
        kept = sum(trial.status != "running" and bool(trial.weights) for trial in state.trials)
        assert kept <= 5
        # Trials write while a save is under way, so a file counts from when the driver hears of it.
        checkpoints, weights = (received.intersection(out.names(kind)) for kind in ("checkpoints", "weights"))
        of_checks = sum("checks-" in name for name in checkpoints)
        assert of_checks <= 1
        counts.append((unfinished, len(checkpoints) - of_checks - kept, len(weights) - kept))

    monkeypatch.setattr(StateWriter, "adopt", lambda writer, name: (received.add(name), adopt(writer, name)))
    monkeypatch.setattr(StateWriter, "save_when_due", save_and_count)
    return counts


@pytest.mark.parametrize(
    ("scheduler", "trials"),
    [
        ("pbt", 30),
        (
            PopulationBasedTraining("step", None, None, 1, hyperparam_mutations=RATES, quantile_fraction=0.5),
            21,
        ),
    ],
)
@pytest.mark.slow
def test_fifty_clones_miss_no_checkpoint_and_stay_within_the_disk_bound(
    tmp_path, capsys, files_at_each_save, scheduler, trials
):
    state = sweep_here(tmp_path, RATES, "train.steps=8", trials=trials, scheduler=scheduler, concurrency=3)
    assert sum(len(trial.segments) - 1 for trial in state.trials) >= 50
    assert "missing" not in capsys.readouterr().err
    assert {trial.status for trial in state.trials} == {"completed"}
    assert all(checkpoints <= 3 * unfinished for unfinished, checkpoints, _ in files_at_each_save)


@pytest.mark.slow
def test_disk_use_does_not_grow_with_the_trials(tmp_path, files_at_each_save):
    sweep_here(tmp_path, RATES, trials=20, concurrency=2)
    # Two trials train, and up to eight wait.
    assert max(unfinished for unfinished, _, _ in files_at_each_save) <= 2 + 8
    assert all(checkpoints <= 2 * unfinished for unfinished, checkpoints, _ in files_at_each_save)
    assert all(weights <= unfinished for unfinished, _, weights in files_at_each_save)
    assert len(files_at_each_save) > 5
    assert files_at_each_save[-1] == (0, 0, 0)
    assert not list(tmp_path.glob("checkpoints/checks-*"))


def test_the_time_budget_stops_trials_where_they_stand_and_a_larger_one_goes_on(
    tmp_path, capsys, monkeypatch
):
    # Only evaluations move the sweep's clock, so that a slow start cannot spend the budget.
    evaluations, record_result = [], Recorder.record_result

    def spy(recorder, trial, result):
        evaluations.extend([result.evaluation] if result.evaluation else [])
        return record_result(recorder, trial, result)

    monkeypatch.setattr(Recorder, "record_result", spy)
    monkeypatch.setattr("raytrain.stopping.time", SimpleNamespace(monotonic=lambda: 0.3 * len(evaluations)))
    arguments = (tmp_path, RATES, "model.step_seconds=0.03")
    state = sweep_here(*arguments, trials=4, scheduler="fifo", budget_seconds=0.25)
    assert state.status == "out_of_time"
    # Each step sleeps, so the baseline is stopped long before its end.
    assert [trial.step < 36 for trial in state.trials] == [True]
    assert rows(tmp_path, "trials")[-1]["status"] == "stopped"
    assert "time budget is spent" in capsys.readouterr().err
    steps = [trial.step for trial in state.trials]
    assert [
        trial.step for trial in sweep_here(*arguments, trials=4, scheduler="fifo", budget_seconds=0.25).trials
    ] == steps
    assert [
        trial.step for trial in sweep_here(*arguments, trials=4, scheduler="fifo", budget_seconds=99).trials
    ] == [36] * 4


class Unsteady(Toy):
    @staticmethod
    def load_data(config):
        return {
            name: Subset(data, random.SystemRandom().sample(range(21), 20))
            for name, data in Toy.load_data(config).items()
        }


def test_data_that_differs_between_processes_is_refused(tmp_path, monkeypatch):
    # As on Ray, the workers load the data for themselves.
    monkeypatch.setattr(
        Checks, "parents", lambda checks, trainable: checks._stack.enter_context(closing(Parents()))
    )
    with pytest.raises(InputError, match="seed its random choices"):
        sweep_here(tmp_path, RATES, f"family={__name__}:Unsteady", trials=5)
