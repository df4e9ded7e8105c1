"""Whole sweeps of a real model, with slots in this process."""

import json

import pytest
from ray import tune
from ray.tune.schedulers import PopulationBasedTraining

from raytrain.errors import InputError, RunError
from raytrain.results.archive import Archive
from raytrain.results.using import evaluate
from raytrain.search.schedulers.choosing import NAMES
from raytrain.search.searchers.choosing import SEARCHES
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.runner import Runner
from tests.support.running import record_in, rows, sweep_here, train_here

RATES = {"optim.lr": tune.loguniform(1e-3, 0.3)}
SPACE = {**RATES, "ema.decay": tune.choice([0.3, 0.6])}


def summary(out):
    return json.loads((out / "best/summary.json").read_text())


@pytest.mark.parametrize(
    ("scheduler", "search"), [(name, "zoom") for name in NAMES] + [("asha", name) for name in SEARCHES]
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
    record = sweep_here(tmp_path, space, "nan.policy=stop", scheduler="fifo")
    assert record.trials[1].best.objective < record.trials[0].objective
    assert summary(tmp_path)["trial_id"] == "t000"


def test_failing_trials_do_not_end_the_sweep_and_show_their_traceback_once(tmp_path, capsys):
    record = sweep_here(tmp_path, {"model.raise_at": tune.grid_search([1, 2, 3, 999])})
    assert [trial.status for trial in record.trials] == [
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
    with pytest.raises(RunError, match="first 3 trials failed alike: ZeroDivisionError"):
        sweep_here(out, RATES, *overrides, trials=9)
    assert len(rows(out, "trials")) == 3
    error = capsys.readouterr().err
    assert error.count("Traceback") == 1
    assert "toy.py" in error
    assert "runner.py" not in error
    switch.unlink()
    assert len(sweep_here(out, RATES, *overrides, trials=9).ranking()) == 9


def test_a_clone_gets_its_donors_whole_state_and_uses_its_new_values_from_the_first_step(
    tmp_path, monkeypatch
):
    run, handed, saved = Runner.run, [], {}

    def spy(runner, order):
        if getattr(order, "checkpoint", None):
            handed.append((order.trial_id, order.checkpoint))
        outcome = run(runner, order)
        if outcome.checkpoint:
            saved[order.trial_id, outcome.step] = outcome.checkpoint
        return outcome

    monkeypatch.setattr(Runner, "run", spy)
    space = {**RATES, "loss_weights.size": tune.loguniform(0.01, 1), "ema.decay": tune.uniform(0.1, 0.9)}
    schedule = ["optim.schedule.name=step", "optim.schedule.period=1", "optim.schedule.gamma=0.9"]
    record = sweep_here(
        tmp_path / "sweep", space, *schedule, "train.steps=9", trials=6, scheduler="pbt", track_decays=False
    )
    clones = [(trial, n, phase) for trial in record.trials for n, phase in enumerate(trial.phases) if n]
    assert len(clones) >= 8
    for trial, index, phase in clones:
        assert (trial.id, saved[phase.donor, phase.step]) in handed
        first = next(evaluation for evaluation in trial.evaluations if evaluation.phase == index)
        assert first.step == phase.step + 1
        assert first.training["lr"] == phase.params["optim.lr"]
        assert first.training["effective_lr"] == pytest.approx(phase.params["optim.lr"] * 0.9**phase.step)
        assert f"ema_{phase.params['ema.decay']}" in first.scores
    assert {name.split("/")[0][:3] for name in Checkpoint.from_bytes(handed[0][1]).tensors} == {
        "wei",
        "opt",
        "ema",
    }


def test_train_replays_the_schedule_of_a_pbt_winner_exactly(tmp_path):
    space = {**SPACE, "loss_weights.size": tune.loguniform(0.01, 1), "model.dropout": tune.uniform(0, 0.3)}
    record = sweep_here(tmp_path / "sweep", space, "optim.schedule.name=cosine", trials=9, scheduler="pbt")
    winner = record.winner()
    assert len(winner.best_phase.values["train.changes"]) >= 2
    train_here(tmp_path / "again", config=tmp_path / "sweep/best/config.yaml")
    (replayed,) = (
        e for e in record_in(tmp_path / "again").trials[0].evaluations if e.step == winner.best.step
    )
    assert replayed.scores[winner.best.weights] == winner.best.scores[winner.best.weights]


@pytest.fixture
def files_at_each_save(monkeypatch):
    """Saves after every event, and counts the checkpoints and weights on disk."""
    counts = []

    def save(archive, record):
        archive._save(record.snapshot(), archive._unwritten.copy())
        unfinished = sum(trial.status == "running" for trial in record.trials)
        counts.append(
            (unfinished, len(archive.folder.names("checkpoints")), len(archive.folder.names("weights")))
        )

    monkeypatch.setattr(Archive, "save_when_due", save)
    monkeypatch.setattr("raytrain.results.archive.parquet_files", lambda record: {})
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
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
def test_fifty_clones_miss_no_checkpoint_and_stay_within_the_disk_bound(
    tmp_path, capsys, files_at_each_save, scheduler, trials
):
    record = sweep_here(tmp_path, RATES, "train.steps=8", trials=trials, scheduler=scheduler, concurrency=3)
    assert sum(len(trial.phases) - 1 for trial in record.trials) >= 50
    assert "missing" not in capsys.readouterr().err
    assert {trial.status for trial in record.trials} == {"completed"}
    assert all(checkpoints <= 3 * unfinished for unfinished, checkpoints, _ in files_at_each_save)


def test_disk_use_does_not_grow_with_the_trials(tmp_path, files_at_each_save):
    sweep_here(tmp_path, RATES, trials=20, concurrency=2)
    # Two trials train, and up to three wait at each of two rungs.
    assert max(unfinished for unfinished, _, _ in files_at_each_save) <= 2 + 3 * 2
    assert all(checkpoints <= 2 * unfinished for unfinished, checkpoints, _ in files_at_each_save)
    assert all(weights <= unfinished + 5 for unfinished, _, weights in files_at_each_save)
    assert files_at_each_save[-1][:2] == (0, 0)


def test_the_time_budget_stops_trials_where_they_stand_and_a_larger_one_goes_on(tmp_path, capsys):
    arguments = (tmp_path, RATES, "model.step_seconds=0.01")
    record = sweep_here(*arguments, trials=4, scheduler="fifo", budget_seconds=0.25)
    assert record.state == "out_of_time"
    assert record.wall_seconds < 3
    assert rows(tmp_path, "trials")[-1]["status"] == "stopped"
    assert "time budget is spent" in capsys.readouterr().err
    steps = [trial.step for trial in record.trials]
    assert [
        trial.step for trial in sweep_here(*arguments, trials=4, scheduler="fifo", budget_seconds=0.25).trials
    ] == steps
    assert [
        trial.step for trial in sweep_here(*arguments, trials=4, scheduler="fifo", budget_seconds=99).trials
    ] == [36] * 4


def test_data_that_differs_between_processes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "raytrain.search.preflight.Inspection.data_checksum",
        property(lambda _: "other", lambda *_: None),
        raising=False,
    )
    with pytest.raises(InputError, match="seed its random choices"):
        sweep_here(tmp_path, RATES, trials=5)
