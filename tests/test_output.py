"""What a sweep prints."""

import logging

import pytest
from ray import tune

from raytrain.formatting import retyped
from tests.support.running import sweep_here, train_here

pytestmark = pytest.mark.in_process

# It draws a warning.
SPACE = {"optim.lr": tune.grid_search([0.1, 0.2]), "model.width": tune.randint(2, 9)}


@pytest.fixture
def logger(monkeypatch):
    logger = logging.getLogger("raytrain")
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    yield logger
    logger.setLevel(logging.INFO)


@pytest.mark.parametrize("terminal", ["0", "1"])
@pytest.mark.parametrize(("level", "lines"), [(logging.WARNING, ["Warning:"]), (logging.ERROR, [])])
def test_a_caller_can_silence_a_sweep(tmp_path, capfd, monkeypatch, logger, terminal, level, lines):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    logger.setLevel(level)
    sweep_here(tmp_path, SPACE, trials=3)
    stdout, stderr = capfd.readouterr()
    assert (stdout, [line.split()[0] for line in stderr.splitlines()]) == ("", lines)


def test_a_caller_can_send_it_all_to_a_file(tmp_path, capfd, logger):
    logger.handlers = [logging.FileHandler(tmp_path / "log.txt")]
    sweep_here(tmp_path / "out", SPACE, trials=3)
    logger.handlers[0].close()
    assert tuple(capfd.readouterr()) == ("", "")
    assert all(words in (tmp_path / "log.txt").read_text() for words in ("t001 ", "Winner: ", "grid_search"))


def test_a_family_that_sets_up_its_own_logging_silences_nothing(tmp_path, capsys, monkeypatch):
    for known in logging.root.manager.loggerDict.values():
        monkeypatch.setattr(known, "disabled", False, raising=False)
    source = (
        "import logging.config\nfrom tests.support.toy import Toy\nlogging.config.dictConfig({'version': 1})"
    )
    (tmp_path / "noisy.py").write_text(source)
    train_here(tmp_path / "out", f"family={tmp_path}/noisy.py:Toy")
    stdout, stderr = capsys.readouterr()
    assert ("Best: mse" in stdout, "step 36/36" in stderr) == (True, True)


@pytest.mark.parametrize(
    "typed", ["a.py --out old -- run --out=x", "--out=old a.py -- run --out=x", "a.py -- run --out=x"]
)
def test_a_retyped_flag_stands_once_and_ahead_of_a_swept_command(typed):
    command = retyped("tune", typed.split(), {"--out": "a b"})
    assert command == "python -m raytrain.tune a.py --out 'a b' -- run --out=x"
