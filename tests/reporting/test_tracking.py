import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
from pyarrow import fs
from ray import tune

from raytrain.config.schema import WandbConfig
from raytrain.errors import InputError
from raytrain.storage.folder import Folder
from raytrain.tracking import tracker as tracking
from raytrain.tracking.destination import check_tracking, destination_of
from raytrain.tracking.sync_state import SyncState
from raytrain.tracking.tracker import Tracker
from tests.support.running import ROOT, TOY, rows, state_in, sweep_here, train_here, wait_until
from tests.support.wandb_runs import Service, offline_runs, values

pytestmark = pytest.mark.in_process
KEY = "0123456789abcdef" * 3
RATES = {"optim.lr": tune.loguniform(1e-3, 0.3)}
OFFLINE, ONLINE = WandbConfig("offline"), WandbConfig("online")
COLUMNS = ("trial_id", "status", "is_baseline", "objective", "best_step", "ema_decay", "nan_resets", "error")
DRAWING_FAMILY = """
from matplotlib.figure import Figure
from tests.support.toy import Toy

class Drawing(Toy):
    def figures(self, data, rng):
        figure = Figure((1, 1))
        figure.text(0, 0, str(self.head.bias.item()))
        return {"bias": figure}
"""


@pytest.fixture(autouse=True)
def silent_server(tmp_path, monkeypatch):
    """W&B's only address is a port of the test's own, which accepts and never answers."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name in "NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_CREDENTIALS_FILE":
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    # On a busy machine the client's start alone can outlast the usual wait.
    monkeypatch.setattr(tracking, "_INTERRUPTED_CLOSE_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield server


def steps(points):
    return [(point["_step"], point["step"]) for point in points]


def expected_steps(trial):
    entries = sorted((entry.segment, entry.step) for entry in trial.evaluations + trial.log_points)
    return [(index, step) for index, (_, step) in enumerate(entries)]


def send(config, folder, state):
    tracker = Tracker(config, folder, state)
    tracker.update(state)
    tracker.close()


def earlier(state, evaluations):
    """A single run's state, as it was when Ctrl-C came after that many evaluations."""
    state = state.snapshot()
    [trial] = state.trials
    trial.evaluations, trial.best_index = trial.evaluations[:evaluations], 0
    trial.log_points = [point for point in trial.log_points if point.step <= trial.evaluations[-1].step]
    trial.status, state.status = "running", "interrupted"
    return state


def holds_key(folder):
    return any(KEY.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())


def test_a_sweep_gives_one_full_run_per_trial_and_the_winner_once(tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setenv("WANDB_MODE", "offline")
    # On SageMaker, W&B would choose the ids and the group, and add to the config.
    monkeypatch.setenv("SM_TRAINING_ENV", '{"hyperparameters": {"own": 1}}')
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    (tmp_path / "drawing.py").write_text(DRAWING_FAMILY)
    out = tmp_path / "out"
    settings = ["family=drawing.py:Drawing", "wandb.project=p", "wandb.tags=[a]", "loss_weights.size=0.5"]
    state = sweep_here(out, RATES, *settings, trials=6, concurrency=2, confirm=2)

    runs = offline_runs(out)
    assert sorted(runs) == [trial.id for trial in state.trials]
    assert {trial.status for trial in state.trials} == {"completed", "stopped"}
    assert len({start.run_group for run in runs.values() for start in run.starts}) == 1
    for trial, row in zip(state.trials, rows(out, "trials"), strict=True):
        run, last = runs[trial.id], trial.evaluations[-1]
        [start] = run.starts
        assert (start.project, list(start.tags)) == ("p", ["a", "baseline"] if trial.is_baseline else ["a"])
        assert values(start.config.update) == state.config_of(trial.segments[0]) | {"_wandb": {}}
        assert (steps(run.points), run.axes["*"], run.exit_code) == (expected_steps(trial), "step", 0)
        assert run.points[-1]["train_size"] == last.training["train_size"]
        assert run.points[-2]["train/loss"] == trial.log_points[-1].values["loss"]
        for weights in "raw", "ema_0.5", "ema_0.9":
            assert run.points[-1][f"{weights}/mse"] == last.scores[weights]["mse"]
        assert {column: run.summary[column] for column in COLUMNS} == {c: row[c] for c in COLUMNS}
        assert any(key.startswith("figures/bias") for key in run.summary) == bool(trial.figures)
        assert len(run.artifacts) == (trial is state.winner())
    winner = runs[state.winner().id]
    sent = {
        entry.path: Path(entry.local_path).read_bytes() for entry in winner.artifacts[0].manifest.contents
    }
    assert sent == {name[5:]: (out / name).read_bytes() for name in Folder(out).names("best", recursive=True)}
    assert winner.summary["test/mse"] == state.test_result.test["mse"]
    pictures = {file.read_bytes() for file in out.glob("wandb/*/files/media/**/*.png")}
    assert pictures == {(out / name).read_bytes() for name in state.files() if name.endswith(".png")}
    assert not holds_key(out)
    printed = capfd.readouterr()
    assert "wandb:" not in printed.out + printed.err
    assert "W&B lacks" not in printed.err

    sweep_here(out, RATES, *settings, trials=6, confirm=2)
    assert offline_runs(out) == runs


def test_a_proxys_run_is_marked_and_has_no_score_under_a_full_sizes_name(tmp_path):
    state = sweep_here(tmp_path / "out", RATES, "wandb.mode=offline", trials=4, proxies=[{"model.width": 2}])
    runs, [own, *_] = offline_runs(tmp_path / "out"), state.at_size(0)
    run, full = runs[own.id], runs[state.winner().id]
    assert list(run.starts[0].tags) == ["proxy"] and run.summary["proxy0/objective"] == own.objective
    scores = {"objective", "raw/mse"}
    assert scores <= {*full.points[-1]} and not scores & {*run.summary, *run.points[-1]}
    assert steps(run.points) == expected_steps(own) and not (run.artifacts or own.weights or own.checkpoints)


@pytest.mark.slow
def test_a_clone_keeps_its_run_and_a_failure_is_shown(tmp_path):
    space = RATES | {"optim.eps": tune.loguniform(1e-9, 1e-7)}
    state = sweep_here(tmp_path / "out", space, trials=5, scheduler="pbt")
    state.trials[1].status = "diverged"
    send(OFFLINE, Folder(tmp_path / "out"), state)
    runs = offline_runs(tmp_path / "out")
    assert any(len(trial.segments) > 1 for trial in state.trials)
    assert [steps(runs[t.id].points) for t in state.trials] == [expected_steps(t) for t in state.trials]
    assert [run.exit_code for _, run in sorted(runs.items())] == [0, 1, 0, 0, 0]


@pytest.mark.slow
def test_resuming_after_a_kill_sends_every_point_under_its_own_index(tmp_path):
    out = tmp_path / "out"
    train_here(out, "train.steps=120", "train.eval_every_steps=1")
    state = state_in(out)
    send(OFFLINE, Folder(out), earlier(state, 100))
    [run] = offline_runs(out).values()
    assert (run.summary["status"], run.exit_code) == ("paused", 255)
    # A kill leaves a file that ends in mid-record, and no wandb.json.
    [file] = out.glob("wandb/*/*.wandb")
    file.write_bytes(file.read_bytes()[:70_000])
    (out / "wandb.json").unlink()
    assert 0 < len(offline_runs(out)["t000"].points) < 133

    send(OFFLINE, Folder(out), state)
    [run] = offline_runs(out).values()
    assert sorted(set(steps(run.points))) == expected_steps(state.trials[0])
    assert [(start.run_id, start.resume) for start in run.starts] == [(f"{state.id}-t000", True)] * 2


@pytest.mark.slow
def test_a_remote_sweep_goes_on_from_another_machine_and_uploads_its_winner(tmp_path, monkeypatch):
    train_here(tmp_path / "out")
    state, folder = state_in(tmp_path / "out"), Folder(tmp_path / "out")
    folder.local, folder._files, folder._root = (
        None,
        fs.SubTreeFileSystem(str(tmp_path), folder._files),
        "out",
    )
    for machine, saved in ("first", earlier(state, 4)), ("second", state):
        monkeypatch.setenv("WANDB_DIR", str(tmp_path / machine))
        send(OFFLINE, folder, saved)
    first, second = (offline_runs(tmp_path / machine)["t000"] for machine in ("first", "second"))
    assert steps(first.points + second.points) == expected_steps(state.trials[0])
    assert not first.artifacts
    assert "weights.safetensors" in [entry.path for entry in second.artifacts[0].manifest.contents]


def begun_anew(state, evaluations, shift):
    """The state after its script has started again, and has scored this much higher."""
    state = state.snapshot()
    [trial] = state.trials
    trial.latest_run = [replace(e, objective=e.objective + shift) for e in trial.evaluations[:evaluations]]
    trial.best_index = 0
    return state


@pytest.mark.parametrize(
    ("evaluations", "shift", "attempt"), [(4, 0, 1), (9, 0, 1), (9, 1, 2), (4, 1, 2), (2, 0, 2)]
)
def test_a_trial_keeps_its_run_while_its_curve_only_grows(tmp_path, evaluations, shift, attempt):
    train_here(tmp_path / "out")
    state, folder = state_in(tmp_path / "out"), Folder(tmp_path / "out")
    # The first command is killed, so it finishes no run.
    for saved in earlier(state, 4), begun_anew(state, evaluations, shift):
        (synced := SyncState(folder, state.id, destination_of(OFFLINE))).follow(saved.trials)
    assert synced.attempt_of(state.trials[0]) == attempt


@pytest.mark.slow
def test_a_new_attempt_has_a_run_of_its_own_with_its_whole_curve(tmp_path):
    train_here(tmp_path / "out")
    state, folder = state_in(tmp_path / "out"), Folder(tmp_path / "out")
    tracker = Tracker(OFFLINE, folder, state)
    tracker.update(earlier(state, 4))
    wait_until(lambda: tracker._runs and "t000" in tracker._runs._open and tracker._runs._open["t000"].points)
    tracker.update(begun_anew(state, 9, 1))
    tracker.close()
    runs, scores = offline_runs(tmp_path / "out"), [e.objective for e in state.trials[0].evaluations]
    curves = {name: [p["objective"] for p in run.points if "objective" in p] for name, run in runs.items()}
    assert curves == {"t000": scores[:4], "t000_2": [score + 1 for score in scores]}
    assert (runs["t000"].summary["status"], runs["t000"].summary["objective"]) == ("restarted", None)


@pytest.mark.slow
def test_a_run_that_was_deleted_is_sent_whole_under_a_new_id(tmp_path, monkeypatch, capfd):
    train_here(tmp_path / "out")
    state, folder = state_in(tmp_path / "out"), Folder(tmp_path / "out")
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.lines, server.is_refusing, server.deleted = {}, False, [f"{state.id}-t000"]
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        send(ONLINE, folder, earlier(state, 9))
        server.shutdown()
    assert "W&B lacks" not in capfd.readouterr().err
    assert steps(map(json.loads, server.lines.values())) == expected_steps(state.trials[0])
    assert SyncState(folder, state.id, destination_of(ONLINE)).attempt_of(state.trials[0]) == 2


def test_sync_states_hold_only_for_their_own_sweep_and_project(tmp_path):
    train_here(tmp_path / "out")
    state, folder = state_in(tmp_path / "out"), Folder(tmp_path / "out")
    here, there = (destination_of(WandbConfig("offline", project)) for project in "ab")
    [trial] = state.trials
    SyncState(folder, "one", here).add(state, trial, trial.weights)
    found = [SyncState(folder, *key) for key in [("one", here), ("two", here), ("one", there)]]
    assert [synced.pending_trials(state) for synced in found] == [[], [trial], [trial]]
    assert [synced.pending_winner(state) for synced in found] == [None, trial, trial]


def test_damaged_sync_states_are_done_without_and_newer_ones_are_refused(tmp_path):
    out = tmp_path / "out"
    train_here(out)
    state = state_in(out)
    (out / "wandb.json").write_text('{"format_ver')
    assert SyncState(Folder(out), state.id, destination_of(OFFLINE)).pending_trials(state) == state.trials
    (out / "wandb.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match=r"wandb\.json.*format 2.*newer raytrain"):
        train_here(out, "wandb.mode=offline")
    assert (out / "wandb.json").read_text() == '{"format_version": 2}'


@pytest.mark.parametrize(
    ("config", "variable"),
    [
        (WandbConfig(), "online"),
        (WandbConfig(entity="e"), "offline"),
        (WandbConfig("disabled", "p"), "online"),
        (WandbConfig(project="p"), "disabled"),
    ],
)
def test_tracking_is_off_unless_the_config_asks_for_it(tmp_path, monkeypatch, config, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    monkeypatch.setattr(subprocess, "Popen", None)
    check_tracking(config)
    assert not Tracker(config, Folder(tmp_path), None).is_on


@pytest.mark.slow
def test_a_single_run_without_tracking_imports_neither_wandb_nor_the_reports_libraries(tmp_path):
    code = (
        "import sys; from raytrain.train import main;"
        f"main([{str(TOY)!r}, '--no-ray', '--out', {str(tmp_path / 'out')!r}]);"
        "print(sys.modules.keys() & {'wandb', 'jinja2', 'scipy.special', 'scipy.linalg', 'plotly'})"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout
    assert printed.endswith("set()\n")
    assert (tmp_path / "out/best").is_dir()
    assert not list(tmp_path.glob("out/wandb*"))


def test_what_cannot_work_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"no API key.*wandb\.mode=offline"):
        train_here(tmp_path / "out", "wandb.project=p")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=r"wandb\.entity"):
        check_tracking(WandbConfig("offline", "team/project"))
    with pytest.raises(InputError, match=r"wandb\.tags"):
        check_tracking(WandbConfig("offline", tags=["x" * 65]))
    monkeypatch.setenv("WANDB_API_KEY", "mistyped")
    with pytest.raises(InputError, match="WANDB_API_KEY invalid") as caught:
        check_tracking(ONLINE)
    assert "mistyped" not in str(caught.value)


@pytest.mark.parametrize("installed", ["0.16.0", "0.4.1", "0.31.9rc1"])
def test_an_older_wandb_is_refused_only_for_tracking(monkeypatch, installed):
    monkeypatch.setattr("raytrain.tracking.destination.version", lambda package: installed)
    check_tracking(WandbConfig())
    with pytest.raises(InputError, match=rf"wandb 0\.32.*{installed}.*--upgrade wandb"):
        check_tracking(OFFLINE)


@pytest.mark.parametrize("source", ["variable", "netrc"])
def test_the_key_is_found_without_the_server_and_no_settings_file_changes(
    tmp_path, monkeypatch, silent_server, source
):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_RELOGIN", "true")
    # `wandb.login` would rewrite a file that has `anonymous`.
    text = "# Mine.\n[default]\nanonymous = never\n"
    files = dict.fromkeys([tmp_path / "wandb_config_dir/settings", tmp_path / "wandb/settings"], text)
    if source == "variable":
        monkeypatch.setenv("WANDB_API_KEY", KEY)
    else:
        files[tmp_path / "netrc"] = f"machine 127.0.0.1:{silent_server.getsockname()[1]} password {KEY}\n"
    for file, content in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(content)
    check_tracking(ONLINE)
    assert {file: file.read_text() for file in files} == files
    assert (tmp_path / "netrc").exists() == (source == "netrc")
    silent_server.setblocking(False)
    with pytest.raises(BlockingIOError):
        silent_server.accept()


@pytest.mark.slow
def test_a_hanging_service_holds_up_nothing_and_the_loss_is_named(
    tmp_path, monkeypatch, capfd, silent_server
):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(tracking, "_CLOSE_SECONDS", 1)
    summary = train_here(tmp_path / "out", "wandb.mode=online")
    assert summary["status"] == "completed"
    assert "W&B lacks all or part of 1 trial: t000, and the winner's artifact" in capfd.readouterr().err
    assert not holds_key(tmp_path / "out")
    assert "wandb" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("when", ["during training", "during the wait"])
@pytest.mark.slow
def test_ctrl_c_cuts_the_wait_for_a_hanging_service_short(tmp_path, monkeypatch, capfd, silent_server, when):
    monkeypatch.setenv("WANDB_API_KEY", KEY)
    monkeypatch.setattr(tracking, "_INTERRUPTED_CLOSE_SECONDS", 0.2)
    train_here(tmp_path / "out")
    state = (
        earlier(state_in(tmp_path / "out"), 4) if when == "during training" else state_in(tmp_path / "out")
    )
    tracker = Tracker(ONLINE, Folder(tmp_path / "out"), state)
    tracker.update(state)
    silent_server.settimeout(60)
    with silent_server.accept()[0]:
        started = time.monotonic()
        tracker.update(state)
        if when == "during the wait":
            threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        tracker.close()
    assert time.monotonic() - started < 4
    assert "W&B lacks all or part of 1 trial" in capfd.readouterr().err


@pytest.mark.slow
def test_online_the_server_says_where_to_go_on_and_an_outage_is_caught_up(tmp_path, monkeypatch, capfd):
    train_here(tmp_path / "out")
    state, folder = state_in(tmp_path / "out"), Folder(tmp_path / "out")
    monkeypatch.setattr(tracking, "_RETRY_SECONDS", 0.1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.lines, server.is_refusing = {}, True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        tracker = Tracker(ONLINE, folder, earlier(state, 6))
        tracker.update(earlier(state, 6))
        wait_until(lambda: "Training goes on" in capfd.readouterr().err, 60)
        server.is_refusing = False
        tracker.close()
        assert len(server.lines) == 6 + 24
        # The server has less than wandb.json says.
        del server.lines[29], server.lines[28]
        send(ONLINE, folder, earlier(state, 9))
        server.shutdown()
    assert steps(map(json.loads, server.lines.values())) == expected_steps(state.trials[0])
    # `earlier` makes the first evaluation the best.
    assert server.summary["objective"] == state.trials[0].evaluations[0].objective
    assert "W&B lacks" not in capfd.readouterr().err
    assert not holds_key(tmp_path / "out")
