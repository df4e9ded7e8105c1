"""What each released format version wrote still opens. The stored folders are never edited."""

import json
import shutil
from pathlib import Path

import pytest

import raytrain
import raytrain.report
from raytrain.model.inference import evaluate
from raytrain.model.lookup import BUILT_IN
from raytrain.training.checkpoints import Checkpoint
from tests.formats.store import sweep
from tests.support.running import rows, state_in, timeless


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("name", ["finished/best", *(f"models/{family}" for family in BUILT_IN)])
def test_a_model_folder_reproduces_its_score(stored, name):
    summary = json.loads((stored / name / "summary.json").read_text())
    assert sum(p.numel() for p in raytrain.load(stored / name).parameters()) == summary["parameter_count"]
    assert evaluate(stored / name, [], "val")["objective"] == pytest.approx(summary["objective"], rel=0.01)


def test_a_finished_sweep_gives_its_tables_and_its_report(stored):
    assert rows(stored / "finished", "trials") == json.loads((stored / "trials.json").read_text())
    assert raytrain.report.main([str(stored / "finished")]) == 0
    assert "fresh seeds" in (stored / "finished/report.html").read_text()


def test_an_interrupted_sweep_goes_on_from_its_checkpoint_to_the_same_end(stored, capsys):
    out = stored / "interrupted"
    (name,) = state_in(out).trials[1].checkpoints
    assert Checkpoint.from_bytes((out / name).read_bytes()).metadata["counters"]["step"] == 2
    sweep(stored, out)
    assert "damaged" not in capsys.readouterr().err
    for row, expected in zip(
        timeless(rows(out, "trials")), timeless(rows(stored / "finished", "trials")), strict=True
    ):
        # Another processor rounds differently.
        assert row == {
            k: pytest.approx(v, rel=1e-4) if isinstance(v, float) else v for k, v in expected.items()
        }
