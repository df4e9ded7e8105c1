"""No value, name or fault in the tables ends a sweep."""

import json
import os

import pytest
from ray import tune

from raytrain.errors import Failure, InputError
from raytrain.reporting.tables import parquet_files
from raytrain.storage.folder import Folder
from tests.support.running import rows, sweep_here
from tests.support.toy import Toy

pytestmark = pytest.mark.in_process
# These tests need a trial's row, and hardly any training.
BRIEF = "train.steps=4"
RATES = {"optim.lr": tune.grid_search([0.01, 0.1])}
LATIN_1 = os.fsdecode(b"caf\xe9.png")
ESCAPED = r"caf\udce9.png"


class Unreadable(Toy):
    def __init__(self, config, train):
        super().__init__(config, train)
        self.is_broken = config.optim.lr == 0.1

    def forward(self, batch):
        if self.is_broken:
            raise ValueError(f"cannot decode {LATIN_1}")
        return super().forward(batch)


def test_a_swept_integer_beyond_64_bits_is_kept_exactly(tmp_path, capsys):
    out = tmp_path / "modèle"
    for _ in ("run", "resume"):
        space = {"model.raise_at": tune.grid_search([10**6, 2**70])}
        sweep_here(out, space, BRIEF, "ema.decay=0.3", scheduler="fifo")
    assert {row["model.raise_at"] for row in rows(out, "trials")} == {None, "1000000", str(2**70)}
    warnings = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert all("same curve" in line for line in warnings)


def test_a_file_name_that_is_not_utf8_fails_only_its_trial(tmp_path):
    for _ in ("run", "resume"):
        state = sweep_here(tmp_path, RATES, BRIEF, f"family={__name__}:Unreadable")
    expected = [None, f"ValueError: cannot decode {ESCAPED}"]
    assert [row["error"] for row in rows(tmp_path, "trials")] == expected
    assert state.trials[1].failure.traceback.endswith(ESCAPED)

    # A stored sweep may hold the message unescaped.
    state.trials[1].failure = Failure(f"ValueError: cannot decode {LATIN_1}")
    (tmp_path / "trials.parquet").write_bytes(parquet_files(state)["trials.parquet"])
    assert [row["error"] for row in rows(tmp_path, "trials")] == expected


def test_a_folder_whose_name_is_not_utf8_is_refused(tmp_path):
    with pytest.raises(InputError, match="needs a path that is UTF-8"):
        Folder(tmp_path / LATIN_1)


@pytest.mark.parametrize("error", [TypeError("no such type"), OSError("no such type")])
def test_a_fault_in_the_tables_warns_once_and_a_resume_mends_them(tmp_path, monkeypatch, capsys, error):
    def broken(state):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr("raytrain.reporting.outputs.parquet_files", broken)
        patch.setattr("raytrain.storage.retry.LIMIT_SECONDS", 0)
        patch.setattr("raytrain.storage.retry.PAUSE_SECONDS", 0)
        state = sweep_here(tmp_path, RATES, BRIEF)
    assert state.status == "finished"
    assert json.loads((tmp_path / "best/summary.json").read_text())["trial_id"] == state.winner().id
    assert capsys.readouterr().err.count("Each save tries again") == 1
    sweep_here(tmp_path, RATES, BRIEF)
    assert [row["trial_id"] for row in rows(tmp_path, "trials")] == ["t000", "t001"]
