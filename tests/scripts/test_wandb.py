"""A script's own W&B calls: which of them count, and where its runs go."""

import json
import os
import subprocess
import threading
from contextlib import closing
from http.server import ThreadingHTTPServer

import pytest

from raytrain.trainables.script.environment import REPORTS_FILE, rerun_exports
from raytrain.trainables.script.wandb_account import offline_variables
from tests.support.processes import PYTHONS, Node
from tests.support.wandb_runs import Service

KEY = "0123456789" * 4
LOGGING = """
import sys, wandb
run = wandb.init(config={"lr": 1}, **eval(sys.argv[1]))
wandb.config.update({"lr": 2})
wandb.define_metric("loss", summary="min")
for step in (10, 20):
    wandb.log({"loss": run.config.lr / step, "val": {"count": 3}}, step=step)
run.summary["best"] = 7
run.finish()
"""
LOGGED = [["log", {"loss": 0.5 / step, "val.count": 3}, step] for step in (10, 20)]


@pytest.fixture(autouse=True)
def no_account(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path / "config"))
    # Nothing listens there.
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")


@pytest.fixture
def node(tmp_path, monkeypatch):
    with closing(Node(tmp_path, monkeypatch)) as node:
        node.write("train.py", LOGGING)
        yield node


def reported(run, kind):
    assert run.code == 0, run.err
    lines = map(json.loads, (run.place.scratch / REPORTS_FILE).read_text().splitlines())
    return [line for line in lines if line[0] == kind]


@pytest.mark.slow
@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize(
    "command",
    [
        "{} train.py dict(mode='online')",
        "{} train.py dict(mode='disabled')",
        "sh wrapper.sh {} train.py dict()",
        "sh wrapper.sh {} train.py dict(dir='sub')",
    ],
)
def test_without_an_account_the_swept_values_arrive_and_the_logs_count(node, python, command):
    node.write("wrapper.sh", 'export PYTHONPATH=.\nmkdir sub\n"$@"')
    run = node.run(*command.format(python).split())
    assert reported(run, "log") == LOGGED and reported(run, "config")
    assert reported(run, "final")[-1][1]["best"] == 7
    assert "wrapper" in command or reported(run, "summary=min") == [["summary=min", {"loss": None}, None]]


@pytest.mark.slow
@pytest.mark.parametrize("python", PYTHONS)
def test_a_spawned_rank_with_a_disabled_run_gets_the_values_and_is_not_scored(node, python):
    source = """
    import multiprocessing, wandb
    def train(rank):
        run = wandb.init(config={"lr": 1}, mode="disabled" if rank else None)
        assert run.config.lr == 0.5
        wandb.log({"loss": rank})
        run.finish()
    if __name__ == "__main__":
        for rank in (1, 0):
            (process := multiprocessing.get_context("spawn").Process(target=train, args=[rank])).start()
            process.join()
            assert not process.exitcode
    """
    node.write("train.py", source)
    assert reported(node.run(python, "train.py"), "log") == [["log", {"loss": 0}, None]]


@pytest.mark.slow
@pytest.mark.parametrize("python", PYTHONS)
def test_a_script_that_only_fills_the_config_has_not_read_it(node, python):
    node.write(
        "train.py", "import wandb\nwandb.init(config={'a': 1}).config.update({'b': 2})\nwandb.log({'x': 1})"
    )
    run = node.run(python, "train.py")
    assert reported(run, "log") and not reported(run, "config")


def test_a_wandb_that_cannot_be_adapted_is_left_alone(node):
    node.install("wandb", "def init():\n    print('its own')")
    node.write("train.py", "import wandb\nwandb.init()")
    run = node.run("PYTHON", "train.py")
    assert (run.out, run.code) == ("its own\n", 0)


@pytest.mark.slow
def test_a_user_who_is_logged_in_keeps_online_runs_in_the_sweeps_group(node, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.lines, server.is_refusing = {}, False
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password {KEY}\n")
        node.write("train.py", LOGGING.replace("run.finish()", "print(run.offline, run.group, run.name)"))
        run = node.run("PYTHON", "train.py", "{}")
        server.shutdown()
    assert reported(run, "log") == LOGGED and run.out == "False the-sweep t1\n"
    assert [json.loads(line)["loss"] for line in server.lines.values()] == [0.05, 0.025]


@pytest.mark.parametrize(
    ("variables", "files", "is_online"),
    [
        ({}, {}, False),
        ({"WANDB_MODE": "online"}, {}, False),
        ({"WANDB_API_KEY": KEY}, {}, True),
        ({"WANDB_API_KEY": KEY, "WANDB_MODE": "disabled"}, {}, False),
        ({"WANDB_API_KEY": KEY}, {"wandb/settings": "[default]\nmode = offline"}, False),
        ({"WANDB_API_KEY": KEY}, {"config/settings": "[default]\nmode = disabled"}, False),
        ({}, {"netrc": f"machine 127.0.0.1:9 login user password {KEY}"}, True),
        ({}, {"netrc": f"machine elsewhere login user password {KEY}"}, False),
        ({}, {"netrc": "no netrc at all", "wandb/settings": "no settings"}, False),
    ],
)
def test_a_trial_and_its_rerun_are_online_only_with_an_account(
    tmp_path, monkeypatch, variables, files, is_online
):
    monkeypatch.chdir(tmp_path)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    rerun = "\n".join([*rerun_exports(), "echo $WANDB_MODE"])
    assert (not offline_variables(tmp_path)) == is_online and KEY not in rerun
    assert subprocess.check_output(["sh", "-c", rerun]) == (b"\n" if is_online else b"offline\n")
