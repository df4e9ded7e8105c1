"""One writer, and no lock that outlives its holder. None of this may need `flock`."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from raytrain.errors import InputError
from raytrain.storage import locking
from raytrain.storage.folder import Folder
from raytrain.storage.layout import LOCKS
from raytrain.storage.locking import exclusive, holder, is_in_use, locked

_BEAT_SECONDS = 0.05
_HOLDER = """
import fcntl, socket, sys
from raytrain.storage import locking
from raytrain.storage.folder import Folder
location, host, locking._BEAT_SECONDS, locking._LEASE_SECONDS = *sys.argv[1:3], *map(float, sys.argv[3:])
del fcntl.flock, fcntl.lockf
if host:
    socket.gethostname = lambda: host
with locking.locked(folder := Folder(location)):
    print("locked", flush=True)
    input()
    folder.write("sweep.json", b"the holder's")
"""


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(locking, "_BEAT_SECONDS", _BEAT_SECONDS)
    monkeypatch.setattr(locking, "_POLL_SECONDS", 0.02)


@contextmanager
def holding(location, host=""):
    arguments = [sys.executable, "-c", _HOLDER, location, host, str(_BEAT_SECONDS), "0.5"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(arguments, text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline() == "locked\n", holder.stderr.read()
            yield holder
        finally:
            holder.kill()


def test_on_one_machine_a_suspended_holder_keeps_the_lock_and_a_dead_one_frees_it_at_once(
    location, monkeypatch
):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 1e6)
    with holding(location) as holder:
        holder.send_signal(signal.SIGSTOP)
        with (
            pytest.raises(InputError, match=f"is writing .* process {holder.pid} on"),
            locked(Folder(location)),
        ):
            pass
    with locked(folder := Folder(location)):
        assert is_in_use(Folder(location))
    assert not is_in_use(folder) and not [name for name in folder.names(LOCKS) if "partial" not in name]


def test_another_node_is_refused_until_the_holder_is_killed(location, monkeypatch):
    with holding(location, "node-2"), pytest.raises(InputError, match="on node-2"), locked(Folder(location)):
        pass
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 0.3)
    with locked(folder := Folder(location)):
        folder.write("sweep.json", b"resumed")
        assert not any("node-2" in name for name in folder.names(LOCKS))


@pytest.mark.parametrize("has_ended", [False, True])
def test_a_holder_that_wakes_after_it_was_taken_over_writes_nothing(location, has_ended, monkeypatch):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 0.5)
    with holding(location, "node-2") as holder:

        def wake():
            holder.send_signal(signal.SIGCONT)
            return holder.communicate("\n")[1]

        holder.send_signal(signal.SIGSTOP)
        time.sleep(0.1)
        with locked(folder := Folder(location)):
            folder.write("sweep.json", b"the successor's")
            error = "" if has_ended else wake()
        assert "another raytrain process has taken over" in (error or wake())
    assert folder.read("sweep.json") == b"the successor's"


def test_of_those_that_start_together_exactly_one_gets_the_lock(location):
    def contend(_):
        start.wait()
        with suppress(InputError), locked(Folder(location)):
            end.wait()
            return True
        end.wait()
        return False

    start, end = threading.Barrier(4, timeout=100), threading.Barrier(4, timeout=100)
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(contend, range(4))) == 1


def test_a_copy_of_a_locked_folder_is_not_locked(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "_LEASE_SECONDS", 0.1)
    with holding(str(tmp_path / "out")) as holder:
        holder.send_signal(signal.SIGSTOP)
        time.sleep(0.1)
        assert not is_in_use(Folder(shutil.copytree(tmp_path / "out", tmp_path / "copy")))


@pytest.mark.parametrize(("age_seconds", "wait_seconds"), [(0, 0), (3600, 1), (-3600, 12)])
def test_a_claims_age_shortens_a_readers_wait(tmp_path, monkeypatch, age_seconds, wait_seconds):
    def watched(folder, seconds):
        waits.append(seconds)
        return None, {}

    with holding(str(tmp_path), "node-2"):
        waits = [0]
    (claim,) = (tmp_path / LOCKS).glob("node-2*")
    os.utime(claim, (at := time.time() - age_seconds, at))
    monkeypatch.setattr(locking, "_BEAT_SECONDS", 0.5)
    monkeypatch.setattr(locking, "_watched", watched)
    assert (bool(holder(Folder(tmp_path))), waits[-1]) == (not age_seconds, wait_seconds)


def test_a_reader_whose_clock_is_wrong_still_finds_a_live_holder(location, monkeypatch):
    monkeypatch.setattr(locking, "_BEAT_SECONDS", 1)
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 600)
    with holding(location, "node-2"):
        assert holder(Folder(location)).startswith("node-2")


def test_a_holder_outlasts_a_full_disk_and_can_make_room(tmp_path, monkeypatch):
    def full(lease):
        raise OSError("no space left on device")

    with locked(folder := Folder(tmp_path)):
        folder.write("large", b"1")
        monkeypatch.setattr(locking._Lease, "_write", full)
        monkeypatch.setattr(locking, "_LEASE_SECONDS", 0)
        folder.delete("large")
        assert folder.names() == [LOCKS]


def test_those_that_wait_for_a_lock_take_turns_also_after_a_kill(tmp_path):
    def count(_):
        with exclusive(tmp_path / "locks"):
            before = len(turns)
            time.sleep(0.01)
            turns.append(before)

    with holding(str(tmp_path / "locks")):
        turns = []
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(8)))
    assert turns == list(range(8))
