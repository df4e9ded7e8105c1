import copy
import subprocess
import sys

import pytest

from raytrain.errors import InputError, RunError
from raytrain.storage import locking
from raytrain.storage.folder import Folder
from raytrain.storage.locking import LOCK_FILE, locked
from tests.support.running import wait_until

_HOLDER = """
import sys
from raytrain.storage.locking import locked
from raytrain.storage.folder import Folder
with locked(Folder(sys.argv[1])):
    print("locked", flush=True)
    input()
"""


@pytest.fixture
def remote(monkeypatch):
    monkeypatch.setattr(locking, "_BEAT_SECONDS", 0.05)
    monkeypatch.setattr(locking, "_MISSED_BEATS", 20)
    return Folder("mock:///out")


def test_a_local_folder_is_refused_until_its_holder_is_killed(tmp_path):
    arguments = [sys.executable, "-c", _HOLDER, tmp_path]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"locked\n"
        with pytest.raises(InputError, match="another raytrain process is writing"), locked(Folder(tmp_path)):
            pass
        holder.kill()
    with locked(Folder(tmp_path)):
        pass


def test_a_remote_folder_is_refused_while_its_holder_lives(remote):
    with (
        locked(remote),
        pytest.raises(InputError, match="another raytrain process"),
        locked(copy.copy(remote)),
    ):
        pass
    assert not remote.has(LOCK_FILE)


def test_an_abandoned_lease_is_taken_over(remote):
    remote.write(LOCK_FILE, b"of a dead process")
    with locked(remote):
        assert remote.read(LOCK_FILE) != b"of a dead process"


def test_a_holder_that_was_taken_over_changes_nothing_more(remote):
    successor = copy.copy(remote)
    with locked(remote):
        wait_until(lambda: successor.write(LOCK_FILE, b"the successor's") or remote.refusal)
        with pytest.raises(RunError, match="taken over"):
            remote.write("sweep.json", b"stale")
        with pytest.raises(RunError, match="taken over"):
            remote.delete("checkpoints")
    assert remote.read(LOCK_FILE) == b"the successor's"
