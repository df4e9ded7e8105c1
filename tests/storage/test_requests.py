"""Requests reach a sweep through its folder."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import raytrain
from raytrain.errors import InputError
from raytrain.storage import requests
from raytrain.storage.folder import Folder
from raytrain.storage.layout import REQUESTS
from raytrain.storage.locking import holder, locked
from raytrain.storage.requests import Inbox, SteeringRequest, ask, interrupt, pending
from tests.support.clusters import kill_tree
from tests.support.projects import Gate, finish, make_project, while_running
from tests.support.running import command, start, state_in, wait_until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    for name in ("_LOCAL_LOOK_SECONDS", "_REMOTE_LOOK_SECONDS", "_WAIT_SECONDS"):
        monkeypatch.setattr(requests, name, 0.02)


def test_requests_that_come_at_once_each_get_their_own_answer(location):
    with (
        locked(folder := Folder(location)),
        closing(Inbox(folder, print)) as inbox,
        ThreadPoolExecutor() as users,
    ):
        asked = [users.submit(ask, Folder(location), SteeringRequest({"x": x})) for x in range(3)]
        taken = []
        wait_until(lambda: taken.extend(inbox.take()) or len(taken) == 3)
        for name, request in taken:
            inbox.answer(name, f"x is {request.add['x']}", is_refusal=request.add["x"] == 2)
        assert [each.result() for each in asked[:2]] == ["x is 0", "x is 1"]
        with pytest.raises(InputError, match="x is 2"):
            asked[2].result()
    assert not folder.names(REQUESTS)


def test_a_request_waits_until_some_driver_has_answered_it(folder):
    folder.write(f"{REQUESTS}/0.request", b'{"of a later release": 1}')
    assert ask(folder, request := SteeringRequest({"x": 1})) is None
    for is_killed in (True, False):
        assert pending(folder) == [request]
        with closing(Inbox(folder, print)) as inbox:
            ((name, _),) = inbox.take()
            if not is_killed:
                inbox.answer(name, "done", is_refusal=False)
    assert not pending(folder)


def test_an_interrupt_reaches_only_the_command_that_it_was_meant_for(location):
    folder, is_interrupted = Folder(location), threading.Event()
    assert not interrupt(folder)
    with locked(folder):
        requests._send(folder, SteeringRequest(interrupt=holder(folder)))
    with ThreadPoolExecutor() as user:
        with locked(folder), closing(Inbox(folder, is_interrupted.set)):
            assert not is_interrupted.is_set() and not pending(folder)
            stopping = user.submit(interrupt, Folder(location))
            assert is_interrupted.wait(30) and not stopping.done()
        assert stopping.result() and not pending(folder)


def test_an_outage_holds_up_no_driver_and_loses_no_request(tmp_path, monkeypatch):
    def hang_and_fail(inside):
        is_back.wait()
        monkeypatch.undo()
        raise OSError("no route")

    folder, is_back = Folder(tmp_path), threading.Event()
    with closing(Inbox(folder, print)) as inbox:
        monkeypatch.setattr(folder, "listing_once", hang_and_fail)
        threading.Event().wait(0.1)
        ask(Folder(tmp_path), request := SteeringRequest({"x": 1}))
        assert not inbox.take()
        is_back.set()
        assert wait_until(inbox.take, 10)[0][1] == request


_ELSEWHERE = """
import socket, sys, raytrain.__main__
socket.gethostname = lambda: "laptop"
sys.exit(raytrain.__main__.main())
"""


@pytest.mark.ray
@pytest.mark.slow
def test_a_sweep_on_ray_and_s3_is_steered_killed_and_resumed(s3_server, tmp_path):
    def elsewhere(name, *words):
        return subprocess.check_output([sys.executable, "-c", _ELSEWHERE, name, out, *words], text=True)

    def fates():
        return {trial.id: (trial.status, trial.step, trial.objective) for trial in state_in(out).trials}

    project, gate = make_project(tmp_path / "project"), Gate(tmp_path / "gate")
    out = f"s3://bucket/steered?{s3_server.options}"
    tune = ["tune", project / "space.py", gate.setting, "--concurrency", "1", "--out", out]
    process = start(*tune)
    try:
        gate.wait_for(1, process)
        while_running(process, lambda: state_in(out).trials[0].evaluations[1:])
        assert elsewhere("status").startswith("Running")
        assert elsewhere("add", "optim.lr=0.0123") == "t001 runs next: optim.lr=0.0123\n"
        assert elsewhere("stop", "t000").startswith("t000 is stopped at step 8, with ")
        # The baseline is still held, so it is killed, and the added trial takes its worker.
        gate.wait_for(2, process)
    finally:
        kill_tree(process)
    assert command("status", out).stdout.startswith("Interrupted")
    stopped = fates()["t000"]
    assert "waits until" in elsewhere("add", "optim.lr=0.0456")
    gate.open()

    finish(start(*tune))
    assert fates()["t000"] == stopped and stopped[0] == "stopped" and stopped[2] is not None
    trials = raytrain.results(out).trials
    assert list(trials["status"]) == ["stopped", *["completed"] * 4]
    assert list(trials["optim.lr"][:3]) == [0.01, 0.0123, 0.0456] and not pending(Folder(out))
