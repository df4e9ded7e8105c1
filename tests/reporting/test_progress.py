import pytest
from ray import tune

from tests.support.running import sweep_here

pytestmark = pytest.mark.in_process
SPACE = {"optim.lr": tune.loguniform(1e-3, 0.3), "model.only_while": tune.choice(["[/red]"])}


def test_a_pipe_gets_one_plain_line_for_each_trial(tmp_path, capsys):
    sweep_here(tmp_path, SPACE, "train.steps=12", trials=4)
    stderr = capsys.readouterr().err
    assert "\x1b" not in stderr
    ended = sorted(line[:4] for line in stderr.splitlines() if " at step " in line)
    assert ended == ["t000", "t001", "t002", "t003"]


def test_a_terminal_gets_a_live_table_in_which_values_stay_text(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    sweep_here(tmp_path, SPACE, "train.steps=12", trials=4)
    stdout, stderr = capsys.readouterr()
    assert all(text in stderr for text in ("\x1b[", "t000 baseline", "4 of 4 trials ended", "[/red]"))
    assert "\x1b" not in stdout
