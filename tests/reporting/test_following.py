"""What a sweep writes while it runs: the page, its estimate, and a folder for each trial."""

import os
import signal
import subprocess
import time
from dataclasses import replace
from statistics import fmean

import pytest
from ray import tune
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raytrain import Sweep, report
from raytrain.driver import writer
from raytrain.messages import WorkerResult
from raytrain.reporting import live
from raytrain.reporting.progress import Progress
from raytrain.reporting.tables import parquet_files
from raytrain.reporting.time_left import estimate
from raytrain.reporting.trial_folders import TrialFolders
from raytrain.state.sweep_state import SweepState
from raytrain.storage.folder import Folder
from raytrain.storage.locking import locked
from raytrain.storage.trial_logs import TrialLogs
from raytrain.trials.output import Output
from tests.reporting.recorded import RATES, by_rate, cut_short, page_of, recorded
from tests.reporting.replayed import bowl, replayed
from tests.support.curves import play, script_job
from tests.support.running import contents, rows, sweep_here, train_here, wait_until

pytestmark = pytest.mark.in_process
SPACE = {"optim.lr": tune.loguniform(1e-3, 0.1), "ema.decay": tune.choice([0.3, 0.6])}
TALKER = """
import sys
from tests.support.toy import Toy

class Talker(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.rate = config.optim.lr

    def evaluate(self, *arguments):
        print("printed", self.rate)
        print("logged", self.rate, file=sys.stderr)
        return super().evaluate(*arguments)
"""


def scalars(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


@pytest.mark.parametrize("scheduler", ["forecast", "pbt"])
def test_a_trials_config_trains_it_again_and_tensorboard_has_its_scores(tmp_path, scheduler):
    state = sweep_here(tmp_path / "out", SPACE, trials=5, scheduler=scheduler)
    trial = max((t for t in state.trials[1:] if t.status == "completed"), key=lambda t: len(t.segments))
    folder = tmp_path / "out/trials" / trial.id
    train_here(tmp_path / "again", config=folder / "config.yaml")
    assert (
        rows(tmp_path / "again", "history")[-1]["objective"]
        == rows_of(tmp_path / "out", trial)[-1]["objective"]
    )
    raw = [
        (row["step"], pytest.approx(row["mse"]))
        for row in rows_of(tmp_path / "out", trial)
        if row["weights"] == "raw"
    ]
    assert scalars(folder, "val_raw/mse") == raw
    assert scalars(folder, "val/mse") == [(e.step, pytest.approx(e.objective)) for e in trial.evaluations]
    assert scalars(folder, "train/loss") == [
        (p.step, pytest.approx(p.values["loss"])) for p in trial.log_points
    ]
    before = contents(tmp_path / "out/trials")
    (folder / ".killed.raytrain.partial").touch()
    sweep_here(tmp_path / "out", SPACE, trials=5, scheduler=scheduler)
    assert contents(tmp_path / "out/trials") == before


def rows_of(out, trial):
    return [row for row in rows(out, "history") if row["trial_id"] == trial.id]


def test_tensorboard_follows_a_file_that_it_holds_open(tmp_path):
    state, early = recorded(RATES, by_rate, 1), recorded(RATES, by_rate, 1)
    cut_short(early.trials[0], 2)
    TrialFolders(Folder(tmp_path), lambda *trial: {}).update(early)
    board = EventAccumulator(str(tmp_path / "trials/t000"))
    assert len(board.Reload().Scalars("val/mse")) == 2
    state.events = [("end", "t000")]
    TrialFolders(Folder(tmp_path), lambda *trial: {}).update(state)
    assert [event.step for event in board.Reload().Scalars("val/mse")] == list(range(4, 37, 4))


def test_tensorboard_shows_only_the_latest_start_of_a_script(tmp_path):
    state = recorded(RATES, by_rate, 1)
    (trial,), folders = state.trials, TrialFolders(Folder(tmp_path), lambda *trial: {})
    folders.update(state)
    trial.latest_run = [
        replace(each, scores={each.weights: {"mse": 7.0}}, seconds=each.seconds + 60)
        for each in trial.evaluations
    ]
    folders.update(state)
    assert scalars(tmp_path / "trials/t000", "val/mse") == [(step, 7.0) for step in range(4, 37, 4)]


@pytest.mark.forks
def test_each_trial_of_a_pack_has_its_own_log(tmp_path):
    (tmp_path / "talker.py").write_text(TALKER)
    family = f"family={tmp_path}/talker.py:Talker"
    state = sweep_here(tmp_path / "out", SPACE, family, trials=3, scheduler="fifo", concurrency=3)
    for trial in state.trials:
        lines = (tmp_path / "out/trials" / trial.id / "log.txt").read_text().splitlines()
        rate = trial.segments[0].params["optim.lr"]
        assert lines[0].endswith(f"{trial.id} starts: optim.lr={rate:.3g}")
        assert {line for line in lines if trial.id not in line} == {f"printed {rate}", f"logged {rate}"}
        assert sum(" scores mse " in line for line in lines) == len(trial.evaluations)
        assert any(line.endswith(f"{trial.id} completed at step 36") for line in lines)


def test_a_log_goes_on_after_a_resume_and_a_failed_write_and_stays_bounded(tmp_path):
    first, folder = TrialLogs(Folder(tmp_path)), Folder(tmp_path)
    first.add("t000", "one\n10%\r100%\n")
    first.flush()
    logs, folder.refusal = TrialLogs(folder), OSError("full")
    logs.add("t000", "two", is_last=True)
    with pytest.raises(OSError, match="full"):
        logs.flush()
    folder.refusal = None
    logs.add("t000", "three\n")
    logs.flush()
    assert logs.ends(["t000", "t001"]) == {"t000": "one\n100%\ntwo\nthree\n", "t001": ""}
    logs.add("t000", "a long line\n" * 100_000 + "last\n")
    logs.flush()
    text = (tmp_path / "trials/t000/log.txt").read_text()
    assert text.startswith("one\n") and text.endswith("last\n") and len(text) < 400_000


def test_a_host_records_whole_lines_and_the_last_state_of_a_bar_and_says_what_it_leaves_out():
    output = Output("t001", is_echoed=False, is_verbose=False)
    with open(output.descriptors[0], "wb", buffering=0, closefd=False) as stdout:
        stdout.write("a line\n10%\rcafé".encode()[:-1])
        assert output.take(WorkerResult(goes_on=True)) == "a line\n"
        stdout.write("é".encode()[1:])
        assert output.take(WorkerResult()) == "café\n"
        for _ in range(100):
            stdout.write(b"a line\n" * 1000)
    assert output.take(None).count("lines are left out]") == 1
    output.let_go()


@pytest.mark.forks
def test_a_trial_is_saved_as_ended_only_after_its_whole_log(tmp_path, monkeypatch):
    checked, write_state = [], writer.write_state

    def checking(folder, state):
        for trial in [trial for trial in state.trials if trial.status != "running"]:
            checked.append(
                f"{trial.id} {trial.status} at" in (tmp_path / f"trials/{trial.id}/log.txt").read_text()
            )
        write_state(folder, state)

    monkeypatch.setattr(writer, "write_state", checking)
    monkeypatch.setattr(writer, "_LOCAL_GAP_SECONDS", 0)
    monkeypatch.setattr(writer, "_GAP_PER_CPU_SECOND", 0)
    sweep_here(tmp_path, {"optim.lr": tune.loguniform(1e-3, 0.3)}, trials=8, concurrency=2)
    assert len(checked) > 8 and all(checked)


@pytest.mark.forks
def test_a_sweep_that_starts_afresh_keeps_no_old_logs(tmp_path):
    def sweep(program, trials):
        command, space = ["python", "-c", program, "{x}"], {"x": tune.uniform(0, 1)}
        Sweep(command=command, space=space, objective=("loss", "min"), pattern=r"loss (\S+)").run(
            out=tmp_path, no_ray=True, trials=trials
        )

    with pytest.raises(RuntimeError):
        sweep("raise SystemExit(3)", 3)
    assert ">Failed<" in page_of(tmp_path) and "the first 3 trials failed" in page_of(tmp_path)
    sweep("print('loss 1')", 1)
    assert [path.name for path in (tmp_path / "trials").iterdir()] == ["t000"]


@pytest.mark.forks
def test_a_scripts_trial_has_the_command_that_runs_it_again(tmp_path):
    program = "import sys; print('loss', sys.argv[1])"
    space = {"x": tune.grid_search([1, 2])}
    sweep = Sweep(
        command=["python", "-c", program, "{x}"],
        space=space,
        objective=("loss", "min"),
        pattern=r"loss (\S+)",
    )
    sweep.run(out=tmp_path, no_ray=True)
    for row in rows(tmp_path, "trials"):
        folder = tmp_path / "trials" / row["trial_id"]
        assert subprocess.check_output(["sh", folder / "command.sh"], text=True) == f"loss {row['x']}\n"
        assert f"loss {row['x']}" in (folder / "log.txt").read_text()
        assert [value for _, value in scalars(folder, "val/loss")] == [row["x"]]


def test_an_interrupted_resume_no_longer_names_a_winner(tmp_path, monkeypatch):
    sweep_here(tmp_path, SPACE, trials=2, scheduler="fifo")
    assert "Winner: t" in page_of(tmp_path)
    monkeypatch.setattr(Progress, "evaluated", lambda *trial: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        sweep_here(tmp_path, SPACE, trials=5, scheduler="fifo")
    page = page_of(tmp_path)
    assert "Winner" not in page and "Best so far: t" in page and ">Interrupted<" in page
    assert "2 of 5 trials ended" in page and "sweep.run(" in page and "out=" in page


def test_the_command_tells_a_killed_sweep_from_a_running_one(tmp_path):
    state = recorded(RATES, by_rate, 3)
    state.status, state.in_training = "running", ["t001"]
    cut_short(state.trials[1], 2)
    cut_short(state.trials[2], 1)
    for name, content in {"sweep.json": state.to_json(), **parquet_files(state)}.items():
        (tmp_path / name).write_bytes(content)
    with locked(Folder(tmp_path)):
        assert not report.main([str(tmp_path)]) and ">Running<" in page_of(tmp_path)
    assert [row["status"] for row in rows(tmp_path, "trials")] == ["completed", "running", "paused"]
    assert not report.main([str(tmp_path)]) and ">Interrupted<" in page_of(tmp_path)
    assert [row["status"] for row in rows(tmp_path, "trials")] == ["completed", "paused", "paused"]
    assert '"running"' not in page_of(tmp_path)


def test_the_page_is_written_seldom_enough_to_cost_under_two_percent(tmp_path, monkeypatch):
    def slow_page(*arguments):
        written.append(time.monotonic())
        until = time.thread_time() + 0.005
        while time.thread_time() < until:
            continue

    written, state = [], recorded(RATES, by_rate, 2)
    state.status = "running"
    monkeypatch.setattr(live, "write_page", slow_page)
    monkeypatch.setattr(live, "_LOCAL_GAP_SECONDS", 0.01)
    follower = live.LiveReport(Folder(tmp_path), state, lambda *trial: {})
    wait_until(lambda: follower.update(state.snapshot()) or len(written) == 3)
    follower.close()
    assert 2 * 0.005 / (written[2] - written[0]) < 0.02


def test_the_time_left_follows_from_the_work_left():
    state = recorded(RATES, lambda values: 0, 4)
    state.status, state.wall_seconds, state.idle_seconds, state.spec.trials = "running", 120, 20, 10
    cut_short(state.trials[3], 3)
    state.trials[3].seconds = {"compute": state.trials[0].worker_seconds / 3}
    found = estimate(state)
    assert (found.share_done, found.seconds_left) == pytest.approx((1 / 3, 200))
    state.spec.extra_trainings = 10
    assert estimate(state).seconds_left == pytest.approx(500)
    state.spec.budget_seconds = 150
    assert estimate(state).seconds_left == 30


@pytest.mark.parametrize("kind", ["script", "one score", "family", "proxy"])
def test_the_time_left_is_mostly_within_half_again_after_the_first_quarter(kind):
    def watch(state):
        state.wall_seconds, state.idle_seconds = sum(trial.worker_seconds for trial in state.trials), 0
        moments.append((state.wall_seconds, estimate(state)))

    ratios = []
    for seed in range(4):
        moments, curve = [], bowl({"x": 0.3, "y": 0.6}, noise=0.02)
        if kind in ("family", "proxy"):
            proxies = [{"width": 16}] * (kind == "proxy")
            state = replayed(curve, "xyz", seed, proxies, watch=watch, trials=40)
        else:
            space = {key: tune.uniform(0, 1) for key in "xyz"}
            job = script_job(space, lambda params: 9 if kind == "script" else 1, seed=seed, trials=30)
            state = SweepState("timed", job.spec)
            play(job, lambda *asked, state=state, curve=curve: watch(state) or curve(*asked), state)
        total = sum(trial.worker_seconds for trial in state.trials)
        ratios += [
            found.seconds_left / (total - at) for at, found in moments if found and 0.25 < at / total < 0.7
        ]
    assert len(ratios) > 30 and fmean(2 / 3 < ratio < 1.5 for ratio in ratios) > 0.6
