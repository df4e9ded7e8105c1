import threading
import time

import pytest

from raytrain.storage import breaker
from raytrain.storage.breaker import Breaker
from tests.support.running import wait_until


@pytest.fixture
def is_up(monkeypatch):
    monkeypatch.setattr(breaker, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(breaker, "_PAUSE_SECONDS", 0)
    yield (event := threading.Event())
    event.set()


def passes(guard):
    try:
        return guard.call(lambda: True)
    except OSError:
        return False


def test_storage_that_hangs_is_given_up_and_left_alone_until_it_answers(is_up):
    guard = Breaker(is_up.wait)
    with pytest.raises(TimeoutError):
        guard.call(is_up.wait)
    assert not passes(guard)
    is_up.set()
    wait_until(lambda: passes(guard), timeout=10)


def test_a_long_call_is_waited_for_while_checks_are_answered(is_up):
    assert Breaker(lambda: None).call(lambda: time.sleep(0.5) or "written") == "written"


def test_a_small_write_that_hangs_is_given_up_although_checks_are_answered(is_up):
    with pytest.raises(TimeoutError, match="too slow"):
        Breaker(lambda: None).call(is_up.wait, size_bytes=1000)


def test_a_missing_file_is_no_outage(is_up, tmp_path):
    guard = Breaker(is_up.wait)
    with pytest.raises(FileNotFoundError):
        guard.call((tmp_path / "absent").read_bytes)
    assert passes(guard)
