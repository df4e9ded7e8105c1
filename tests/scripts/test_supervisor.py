"""What a script's process inherits, and how it is stopped."""

import json
import os
import signal
import socket
import sys
from contextlib import closing

import psutil
import pytest

from raytrain.trainables.script import process
from tests.support.processes import Node
from tests.support.running import wait_until

SAVING = """
import signal, sys, time
def save(*_):
    time.sleep(float(sys.argv[1]))
    print("saved")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
print("training")
time.sleep(600)
"""


@pytest.fixture
def node(tmp_path, monkeypatch):
    with closing(Node(tmp_path, monkeypatch)) as node:
        node.write("train.py", SAVING)
        yield node


@pytest.mark.parametrize("system", ["linux", "darwin"])
@pytest.mark.parametrize(
    ("seconds", "grace_seconds", "printed"), [(0.3, 20, "saved"), (600, 0.2, "training")]
)
def test_a_script_behind_a_shell_has_its_time_to_save(
    node, monkeypatch, system, seconds, grace_seconds, printed
):
    *python, file = process._SUPERVISOR
    code = f"import ctypes, runpy, subprocess, sys; sys.platform = {system!r}; "
    code += f"runpy.run_path({file!r}, run_name='__main__')"
    monkeypatch.setattr(process, "_SUPERVISOR", [*python, "-c", code])
    command = "sh", "-c", f"{sys.executable} train.py {seconds}; true"
    with node.started(*command, grace_seconds=grace_seconds) as run:
        run.until(lambda run: "\n" in run.out and run.process.pid())
        (script,) = psutil.Process(run.process.pid()).children()
        run.process.ask_to_stop()
        assert run.until().out.split()[-1] == printed
    wait_until(lambda: not script.is_running() or script.status() == psutil.STATUS_ZOMBIE, timeout=10)


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, None])
def test_a_script_is_interrupted_only_by_a_signal_to_its_supervisor(node, is_warm, number):
    with node.started("PYTHON", "train.py", 0, is_warm=is_warm) as run:
        run.until(lambda run: "\n" in run.out and run.process.pid())
        if number:
            os.kill(psutil.Process(run.process.pid()).ppid(), number)
        else:
            run.process.ask_to_stop()
        ended = run.until().process.exit
    assert (run.out, ended.code, ended.is_interrupted) == ("training\nsaved\n", 0, bool(number))


def test_each_trial_has_a_free_port_and_sees_no_launcher(node, monkeypatch):
    launchers = ["SLURM_NTASKS", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "GROUP_RANK", "OMPI_COMM_WORLD_SIZE"]
    launchers += ["PMI_RANK", "PMIX_NAMESPACE", "WORLD_SIZE", "MASTER_ADDR"]
    for name in (*launchers, "MASTER_PORT", "SLURM_TMPDIR", "LORA_RANK"):
        monkeypatch.setenv(name, "29500")
    node.write("train.py", "import json, os\nprint(json.dumps(dict(os.environ)))")
    seen = [json.loads(node.run("PYTHON", "train.py").out) for _ in range(3)]
    assert len({each["MASTER_PORT"] for each in seen} - {"29500"}) == 3
    for variables in seen:
        assert variables.keys().isdisjoint(launchers) and {"SLURM_TMPDIR", "LORA_RANK"} < set(variables)
        socket.create_server(("", int(variables["MASTER_PORT"]))).close()
