"""`status`, `stop`, `add` and `raytrain.results`, as a user calls them."""

import json
import os
import shutil
import subprocess
import sys
from importlib import import_module

import pytest

import raytrain
from raytrain.search.dimensions import Choice, Normal, Range
from raytrain.state.objective import Objective
from raytrain.state.spec import Axis, SweepSpec
from raytrain.state.state_file import read_state, write_state
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import RAW, ConfigSegment, Evaluation, Trial
from raytrain.storage.folder import Folder
from raytrain.storage.requests import pending
from tests.reporting.browsing import CHROMIUM, chromium, new_tab
from tests.support.projects import finish, while_running
from tests.support.running import ROOT, contents, rows, start

FORMATS = ROOT / "tests/formats"
_SCRIPT = """
import os, sys, time
print("loss", sys.argv[1], flush=True)
while not os.path.exists(sys.argv[2]):
    time.sleep(0.05)
"""


@pytest.fixture
def run(capsys):
    def run(name, *arguments, status=0):
        assert import_module(f"raytrain.{name}").main(list(map(str, arguments))) == status
        return "".join(capsys.readouterr())

    return run


@pytest.fixture
def killed(tmp_path):
    """It has a baseline that has completed, and a proxy's trial that was running."""
    space = {
        "lr": Range(1e-4, 0.1, log=True).axis(),
        "layers": Range(1, 4, step=1).axis(),
        "opt": Choice(["adam", "sgd", "no", None, 1]).axis(),
        "decay": Choice([0, Range(0.1, 0.9)]).axis(),
        "shift": Normal(0, 1).axis(),
        "momentum": Axis(**vars(Range(0.5, 0.9).axis()) | {"only_if": {"opt": ["sgd"]}}),
        "width": Axis("a function of the other values"),
    }
    spec = SweepSpec("tune", {"seed": 0}, Objective("loss", "min"), "train.py", space=space, trials=4)
    spec.proxies, spec.average_over = [{"epochs": 1}], {"fold": [0, 1]}
    params, state = {"lr": 0.01, "layers": 2, "opt": "adam", "decay": 0, "shift": 0}, SweepState("id", spec)
    for name, loss, proxy in [("t000", 0.5, None), ("t001", 0.1, 0)]:
        scored = Evaluation(1, 1, {RAW: {"loss": loss}}, RAW, loss, {})
        own = params | {"opt": "a\x1b[2Jb"} if proxy == 0 else params
        trial = Trial(name, [ConfigSegment(own, own, proxy=proxy)], proxy is None, evaluations=[scored])
        trial.status, trial.best_index, trial.weights = "running" if proxy == 0 else "completed", 0, "file"
        state.trials.append(trial)
    state.in_training = ["t001"]
    write_state(Folder(tmp_path), state)
    return tmp_path


def test_a_script_is_steered_interrupted_and_resumed(tmp_path, run):
    def status():
        return json.loads(run("status", out, "--json"))

    (project := tmp_path / "project").mkdir()
    (project / "train.py").write_text(_SCRIPT)
    out, tune = tmp_path / "out", ["tune", "--space=x=uniform(1,2)", "--objective=loss:min", "--trials=2"]
    tune += ["--no-ray", "--out", out, r"--pattern=loss (\S+)", "--", sys.executable, "train.py", "{x}"]
    process = start(*tune, go := tmp_path / "go", cwd=project)
    try:
        while_running(process, lambda: (out / "sweep.json").exists() and status()["trials"])
        while_running(process, lambda: status()["trials"][0]["objective"])
        first = {"trial_id": "t000", "status": "running", "step": 1, "objective": 1.5, "params": {"x": 1.5}}
        assert status() == {"state": "running", "best": None, "trials": [first]}
        assert "t001 runs next: x=0.5" in (added := run("add", out, "x=.5")) and "outside its range" in added
        assert run("stop", out, "t000") == "t000 is stopped at step 1, with loss 1.5\n"
        assert raytrain.results(out).trials["status"][0] == "stopped"
        assert run("stop", out).startswith("Interrupted after")
        finish(process, 130)
    finally:
        process.kill()
    assert "Nothing is running" in run("stop", out)
    go.touch()
    finish(start(*tune, go, cwd=project))
    found = status()
    assert [trial["status"] for trial in found["trials"]] == ["stopped", "completed", "completed"]
    assert found["state"] == "finished" and found["best"] == raytrain.results(out).summary
    stored = json.loads((out / "best/summary.json").read_text())
    assert found["best"] | {"internal": stored["internal"]} == stored and stored["objective"] == 0.5


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("add rl=0.1", "'rl' is not swept"),
        ("add lr", "expected KEY=VALUE"),
        ("add lr=0.1 lr=0.2", "given twice"),
        ("add lr=fast", "lr must be a number"),
        ("add lr=true", "lr must be a number"),
        ("add lr=.nan", "lr must be a number"),
        ("add lr=-0.1", "cannot be negative"),
        ("add layers=2.5", "whole number"),
        ("add opt=adan", "did you mean 'adam'"),
        ("add opt=true", "opt cannot be 'true'"),
        ("add momentum=0.8", "only if opt is sgd"),
        ("add width=8", "follows from the other values"),
        ("add fold=1", "runs with each fold"),
        ("add lr=1e-2 layers=2.0", "t000 has these values already"),
        ("stop t000 t7", "no trial 't7': the trials so far are t000 to t001"),
    ],
)
def test_a_bad_request_is_refused_and_nothing_is_written(killed, run, words, cause):
    before, (name, *rest) = contents(killed), words.split()
    assert cause in run(name, killed, *rest, status=2)
    assert contents(killed) == before


def test_requests_to_a_killed_sweep_wait_for_its_resume(killed, run):
    for words in ("opt=no layers=3.0", "opt=None decay=0.3 shift=-4", "opt=sgd momentum=0.8"):
        assert run("add", killed, *words.split()).startswith("The sweep is not running")
    assert "added already" in run("add", killed, "layers=3", "opt=no", status=2)
    assert "waits until" in run("stop", killed, "t001")
    assert run("stop", killed, "t000") == "t000 had already completed\n"
    assert [repr(request.add) for request in pending(Folder(killed))[:2]] == [
        "{'opt': 'no', 'layers': 3}",
        "{'opt': None, 'decay': 0.3, 'shift': -4}",
    ]
    assert "Waiting to be added: opt=sgd momentum=0.8\nWaiting to be stopped: t001" in run("status", killed)


def test_a_killed_sweep_is_interrupted_and_a_proxys_score_does_not_lead(killed, run):
    found, text = json.loads(run("status", killed, "--json")), run("status", killed)
    assert (found["state"], found["best"]["trial_id"]) == ("interrupted", "t000")
    assert [(t["status"], t["proxy"]) for t in found["trials"]] == [("completed", None), ("paused", 0)]
    assert text.index("t000 baseline") < text.index("t001 proxy 0") and "\x1b" not in text


@pytest.mark.parametrize(
    ("stored", "error", "shown"), [("interrupted", "no disk", "failed"), ("out_of_time", None, "out_of_time")]
)
def test_status_says_why_a_sweep_has_ended(killed, run, stored, error, shown):
    state = read_state(Folder(killed))
    state.status, state.error = stored, error
    write_state(Folder(killed), state)
    assert json.loads(run("status", killed, "--json"))["state"] == shown
    assert (error or "larger --time-budget") in run("status", killed)


def test_a_folder_without_a_sweep_is_refused_and_not_made(tmp_path, run):
    for name, *rest in (["status"], ["stop"], ["stop", "t000"], ["add", "x=1"]):
        assert "is not the folder of a sweep" in run(name, tmp_path / "none", *rest, status=2)
    with pytest.raises(ValueError, match="is not the folder of a sweep"):
        raytrain.results(tmp_path / "none")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["1/finished", "1/interrupted", "2/finished", "2/interrupted"])
def test_results_of_a_stored_sweep_have_every_metric_and_write_nothing(tmp_path, name):
    before = contents(out := shutil.copytree(FORMATS / name, tmp_path / "out"))
    found, stored = raytrain.results(out), json.loads((out / "best/summary.json").read_text())
    winner = found.trials.set_index("trial_id").loc[stored["trial_id"]]
    assert (
        {metric: winner[f"val.{metric}"] for metric in stored["val"]} == stored["val"] == found.summary["val"]
    )
    assert list(found.history["objective"]) == [row["objective"] for row in rows(out, "history")]
    assert len(found.training) == (len(rows(out, "training")) if name[0] == "2" else 0)
    assert stored["trial_id"] in repr(found) and "<iframe" in found._repr_html_() and contents(out) == before


@pytest.mark.parametrize("name", ["1/finished", "2/finished", "2/interrupted", "pdmp_flow"])
def test_the_quick_reading_gives_the_same_state(name):
    quick, checked = (read_state(Folder(FORMATS / name), is_checked=each) for each in (False, True))
    quick.events = list(map(tuple, quick.events))
    assert quick == checked


def test_a_reader_that_has_left_gets_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:
        command = [sys.executable, "-m", "raytrain", "status", FORMATS / "2/finished"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 0 and "BrokenPipeError" not in done.stderr


def test_status_and_results_need_neither_torch_nor_ray():
    code = f"""
import sys, raytrain, raytrain.status
raytrain.status.main([out := {str(FORMATS / "2/finished")!r}])
found = raytrain.results(out)
assert not {{"pandas", "scipy"}} & sys.modules.keys()
found.trials, found.history, found.training, found._repr_html_()
assert not {{"torch", "ray"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
def test_a_notebook_shows_the_verdict_and_a_report_that_can_be_clicked(tmp_path):
    (notebook := tmp_path / "notebook.html").write_text(
        raytrain.results(FORMATS / "2/finished")._repr_html_()
    )
    with chromium() as browser:
        page, troubles = new_tab(browser)
        page.goto(notebook.as_uri())
        assert "Winner: t00" in page.locator("p").first.inner_text()
        report = page.frame_locator("iframe")
        report.locator(".chart").first.scroll_into_view_if_needed()
        report.locator(".chart .main-svg").first.wait_for()
        report.locator("#row-t001 button").click()
        assert report.locator("#chosen h2").inner_text().startswith("t001")
        # By now the report would have looked for a newer self.
        page.wait_for_timeout(3500)
    assert troubles == []
