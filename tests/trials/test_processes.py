"""Warm parents and their children: what is loaded how often, what is logged, and what is left behind."""

import os
import shutil
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
from ray import tune

from raytrain import Sweep
from raytrain.trainables import fork_safety
from raytrain.trainables.family.workload import FamilyWorkload
from raytrain.trials import parents
from tests.support.projects import Gate, make_project
from tests.support.running import TOY, rows, start, state_in, sweep_here, wait_until
from tests.support.toy import Toy

FAMILY = """
import _thread, atexit, ctypes, os, socket, subprocess, tempfile, time
from pathlib import Path
import torch
from toy import Toy

def note(event):
    with Path(__file__).with_name("events").open("a") as file:
        print(event, file=file)

def native_pool():
    ctypes.CDLL(None).prctl(15, b"polars-0")
    time.sleep(60)

note("import")
AT_IMPORT

class Noting(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        IN_CONSTRUCTOR

    @staticmethod
    def load_data(config):
        global HELD
        note("load")
        IN_LOAD
        return Toy.load_data(config)

    def evaluate(self, data, rng):
        return super().evaluate(data, rng) | {"pid": os.getpid(), "threads": torch.get_num_threads()}
"""
RATES = {"optim.lr": tune.grid_search([0.01, 0.03, 0.1])}


@pytest.fixture
def swept(tmp_path):
    """Gives the state, and how often the module was imported and the data loaded."""

    def swept(*overrides, space=RATES, concurrency=1, **parts):
        source = FAMILY
        for name in ("AT_IMPORT", "IN_CONSTRUCTOR", "IN_LOAD"):
            source = source.replace(name, parts.get(name, "pass"))
        shutil.copy(TOY.with_suffix(".py"), tmp_path)
        (tmp_path / "noting.py").write_text(source)
        settings = f"family={tmp_path}/noting.py:Noting", "train.eval_every_steps=18", *overrides
        state = sweep_here(tmp_path / "out", space, *settings, scheduler="fifo", concurrency=concurrency)
        assert {trial.status for trial in state.trials} == {"completed"}
        events = (tmp_path / "events").read_text().split()
        # The driver imports the module too.
        return state, events.count("import") - 1, events.count("load")

    return swept


@pytest.mark.parametrize("concurrency", [1, 3])
def test_each_trial_has_a_process_and_all_share_one_import_and_one_load(swept, tmp_path, concurrency):
    assert swept(concurrency=concurrency)[1:] == (1, 1)
    pids = {row["trial_id"]: row["pid"] for row in rows(tmp_path / "out", "history")}
    assert len({*pids.values(), os.getpid()}) == 4
    assert not any(psutil.pid_exists(int(pid)) for pid in pids.values())


def test_another_value_of_a_key_that_load_data_has_read_gives_a_new_parent(swept):
    state, imports, loads = swept(space={"model.items": tune.grid_search([50, 20])})
    assert imports == 1 and loads > 1
    assert [trial.epoch_steps for trial in state.trials] == [7, 3]


def test_trials_run_at_the_same_time_without_ray(swept, tmp_path):
    meet = f"Path('{tmp_path}', f'here-{{config.optim.lr}}').touch()"
    wait = (
        f"while config.optim.lr > 0.02 and len(list(Path('{tmp_path}').glob('here-*'))) < 3: time.sleep(0.01)"
    )
    space = {"optim.lr": tune.grid_search([0.01, 0.03, 0.1])}
    assert len(swept(space=space, concurrency=3, IN_CONSTRUCTOR=f"{meet}\n        {wait}")[0].trials) == 3


@pytest.mark.parametrize(
    ("part", "code", "reason"),
    [
        ("IN_LOAD", "HELD = socket.socketpair()", "has opened a connection"),
        ("IN_LOAD", "HELD = subprocess.Popen(['sleep', '60'])", "has started a process"),
        ("IN_LOAD", "_thread.start_new_thread(native_pool, ()); time.sleep(0.1)", "the thread polars-0"),
        ("AT_IMPORT", "HELD = socket.socketpair()", "has opened a connection"),
        ("IN_LOAD", "torch.set_num_threads(2); torch.ones(10**6).exp()", "computed with several threads"),
    ],
)
def test_where_forking_is_unsafe_trials_start_cold_and_the_sweep_says_why_once(
    swept, capsys, monkeypatch, part, code, reason
):
    monkeypatch.setattr(parents, "_PROBE_SECONDS", 2)
    _, imports, loads = swept("scaling.cpus_per_worker=2", **{part: code})
    assert loads > 3 and (imports > 3) == (part == "AT_IMPORT")
    assert capsys.readouterr().err.count(reason) == 1


@pytest.mark.slow
@pytest.mark.parametrize("is_linux", [True, False])
def test_without_reuse_or_on_another_system_each_trial_starts_from_nothing(
    swept, capsys, monkeypatch, is_linux
):
    if not is_linux:
        monkeypatch.setattr(fork_safety, "sys", SimpleNamespace(platform="darwin"))
    _, imports, loads = swept(
        f"scaling.reuse_workers={not is_linux}", space={"optim.lr": tune.grid_search([0.01])}
    )
    assert imports == loads > 2 and ("only Linux can fork" in capsys.readouterr().err) != is_linux


def test_a_trial_gets_its_threads_and_its_log_has_what_c_code_prints(swept, tmp_path):
    state, *_ = swept(
        "scaling.cpus_per_worker=2", IN_CONSTRUCTOR=r"ctypes.CDLL(None).write(2, b'from C\n', 7)"
    )
    assert state.trials[1].best.metrics["threads"] == 2
    assert "t001 starts: optim.lr=0.03\nfrom C\n" in (tmp_path / "out/trials/t001/log.txt").read_text()


def test_a_child_runs_its_own_exit_handlers_and_flushes_files_but_leaves_its_parents_folder(swept, tmp_path):
    swept(
        IN_LOAD=f"HELD = tempfile.TemporaryDirectory(dir='{tmp_path}'), open('{tmp_path}/own.log', 'a')",
        IN_CONSTRUCTOR="os.listdir(HELD[0].name); print(config.optim.lr, file=HELD[1]); "
        "atexit.register(note, 'exit')",
    )
    assert {"0.01", "0.03", "0.1"} <= set((tmp_path / "own.log").read_text().split())
    assert (tmp_path / "events").read_text().count("exit") >= 3
    assert not list(tmp_path.glob("tmp*"))


def test_the_timeout_holds_for_the_checks_too(tmp_path, children):
    children.setattr(Toy, "evaluate", lambda *given: time.sleep(3600))
    settings = "family=tests.support.toy:Toy", "objective={metric: mse, mode: min}"
    with pytest.raises(RuntimeError, match="could not be checked: it was silent for over 2 s"):
        Sweep(TOY, RATES).run(*settings, out=tmp_path, no_ray=True, trial_timeout=2)


def test_packages_that_cannot_be_imported_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(FamilyWorkload, "preload", "no_such_package")
    with pytest.raises(RuntimeError, match=r"cannot import its packages: .*no_such_package"):
        sweep_here(tmp_path, RATES)


def test_a_parent_that_is_killed_is_replaced(swept):
    killing = "config.optim.lr == 0.03 and HELD == os.getppid() and os.kill(HELD, 9)"
    assert swept(IN_LOAD="HELD = os.getpid()", IN_CONSTRUCTOR=killing)[2] > 1


def test_a_killed_driver_leaves_no_process_and_no_folder_even_of_a_trial_that_hangs(tmp_path):
    project, gate = make_project(tmp_path / "project"), Gate(tmp_path / "gate")
    (temporary := tmp_path / "tmp").mkdir()
    flags = "--no-ray", "--concurrency", 2, "--out", "out"
    driver = start("tune", "space.py", gate.setting, *flags, cwd=project, env={"TMPDIR": str(temporary)})
    for pid in gate.wait_for(2, driver):
        os.kill(pid, signal.SIGSTOP)
    descendants = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    driver.communicate(timeout=30)
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in descendants), 30)
    assert not list(temporary.rglob("*spool*"))


DEBUGGED = """
from toy import Toy

class Debugged(Toy):
    def forward(self, batch):
        if self.training and self.calls == 6:
            answer = 6 * 7
            TROUBLE
        return super().forward(batch)
"""


# Each case has the trouble, the flag, what is typed after `p answer`, and the exit status.
SESSIONS = {
    "continued": ("breakpoint()", "--no-ray", "c", 0),
    "quit": ("breakpoint()", "--no-ray", "q", 130),
    "post-mortem": ("1 / 0", "--pdb", "c", 1),
}
ALL_SESSIONS = f"""
import os
from pathlib import Path
from raytrain.train import main

keyboard, typing = os.pipe()
os.dup2(keyboard, 0)
for name, (_, flag, typed, _) in {SESSIONS}.items():
    os.write(typing, f"p answer\\n{{typed}}\\n".encode())
    for descriptor, stream in enumerate(["stdout", "stderr"], 1):
        os.dup2(os.open(f"{{name}}/{{stream}}", os.O_WRONLY | os.O_CREAT), descriptor)
    status = main([{str(TOY)!r}, f"family={{name}}/debugged.py:Debugged", flag, "--out", f"{{name}}/out"])
    Path(name, "status").write_text(str(status))
"""


@pytest.fixture(scope="module")
def debugged(tmp_path_factory):
    """Trials read the stdin that their program had at its first sweep, so the sessions need a new program."""
    folder = tmp_path_factory.mktemp("debugged")
    for name, (trouble, *_) in SESSIONS.items():
        (folder / name).mkdir()
        shutil.copy(TOY.with_suffix(".py"), folder / name)
        (folder / name / "debugged.py").write_text(DEBUGGED.replace("TROUBLE", trouble))
    subprocess.run([sys.executable, "-u", "-c", ALL_SESSIONS], cwd=folder, check=True, timeout=240)
    return folder


@pytest.mark.parametrize("session", SESSIONS)
def test_a_debugger_works_in_a_trials_process(debugged, session):
    folder, status = debugged / session, SESSIONS[session][-1]
    ended, stdout, stderr = ((folder / name).read_text() for name in ("status", "stdout", "stderr"))
    assert (int(ended), "(Pdb) 42" in stdout) == (status, True), stderr
    assert (state_in(folder / "out").trials[0].status == "completed") == (status == 0)
    assert stderr.splitlines()[-1].startswith("error: the run failed: ZeroDiv") == (status == 1)
