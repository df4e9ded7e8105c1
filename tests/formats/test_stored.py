"""What each released format version wrote still opens. The stored folders are never edited."""

import json
import re
import shutil
from pathlib import Path

import pytest

import raytrain
import raytrain.report
import raytrain.train
from raytrain.errors import InputError
from raytrain.model.inference import evaluate
from raytrain.model.lookup import BUILT_IN
from raytrain.training.checkpoints import Checkpoint
from tests.formats.earlier import rows
from tests.formats.store import sweep
from tests.support.running import state_in


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize("name", ["finished/best", *(f"models/{family}" for family in BUILT_IN)])
def test_a_model_folder_reproduces_its_score(stored, name, capsys):
    summary = json.loads((stored / name / "summary.json").read_text())
    assert sum(p.numel() for p in raytrain.load(stored / name).parameters()) == summary["parameter_count"]
    assert evaluate(stored / name, [], "val")["objective"] == pytest.approx(summary["objective"], rel=0.01)
    assert "data has changed" not in capsys.readouterr().err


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
    # The earlier releases had another search, so only the trials that they had drawn are the same.
    assert [trial.status != "running" for trial in state_in(out).trials] == [True] * 5
    for ours, stored_trial in zip(
        state_in(out).trials[:2], state_in(stored / "finished").trials, strict=False
    ):
        for new, old in zip(ours.evaluations, stored_trial.evaluations, strict=False):
            assert (new.step, new.objective) == (old.step, pytest.approx(old.objective, rel=1e-4))


def test_a_finished_sweep_grows(stored):
    before, began = rows(stored / "finished", "trials"), state_in(stored / "finished").spec
    sweep(stored, stored / "finished", trials=8)
    after = rows(stored / "finished", "trials")
    assert (len(after), after[:5]) == (8, before)
    spec = state_in(stored / "finished").spec
    assert (spec.search, spec.scheduler) == (began.search, began.scheduler)


@pytest.mark.parametrize("saved_as", [1, 2])
def test_a_pdmp_flow_of_format_1_keeps_its_shallower_network(tmp_path, capsys, saved_as):
    """`pdmp_published` has since gained a layer and another slope. A resume by 0.2 added neither key."""
    out = shutil.copytree(Path(__file__).with_name("pdmp_flow"), tmp_path / "out")
    state = json.loads((out / "sweep.json").read_text())
    (out / "sweep.json").write_text(json.dumps(state | {"format_version": saved_as}))
    stored = json.loads((out / "best/summary.json").read_text())
    assert evaluate(out / "best", [], "val")["mmd"] == pytest.approx(stored["objective"], rel=1e-4)
    model = "model={process: rhmc, flow: {transforms: 1, layers: 1, width: 8}, "
    model += "eval_samples: 200, sampler: {steps: 4}}"
    for steps in (12, 18):
        train = f"train={{steps: {steps}, eval_every_steps: 6, batch_size: 64}}"
        assert raytrain.train.main(["pdmp_published", model, train, "--no-ray", "--out", str(out)]) == 0
    assert state_in(out).trials[0].parameter_count == stored["parameter_count"]
    assert capsys.readouterr().err.count("Applied") == 2


@pytest.fixture
def with_f_string(tmp_path):
    """Written in format 1 by Python 3.11. The digest of its family differs in Python 3.12.1 and 3.13.0."""
    return shutil.copytree(Path(__file__).with_name("f_string"), tmp_path / "stored")


@pytest.mark.parametrize("is_other_python", [False, True])
def test_a_sweep_grows_under_any_python_unless_its_code_was_edited(with_f_string, is_other_python):
    out, family = with_f_string / "out", with_f_string / "family.py"
    if is_other_python:
        forget_digest(out)
    family.write_text((code := family.read_text()).replace("SiLU", "ReLU"))
    with pytest.raises(InputError, match="your code has changed"):
        sweep(with_f_string, out)
    family.write_text(code)
    sweep(with_f_string, out)
    assert len(rows(out, "trials")) == 5
    assert not any("the code" in edit for edit in state_in(out).edits)

    # From now on, it has a copy of its own.
    shutil.rmtree(out / "best")
    forget_digest(out)
    sweep(with_f_string, out, trials=6)
    assert len(rows(out, "trials")) == 6


def test_without_any_copy_of_the_code_a_differing_digest_is_refused(with_f_string):
    shutil.rmtree(with_f_string / "out/best")
    forget_digest(with_f_string / "out")
    with pytest.raises(InputError, match="your code has changed"):
        sweep(with_f_string, with_f_string / "out")


def forget_digest(out):
    file = out / "sweep.json"
    file.write_text(re.sub(r'"code_digest":"\w+"', '"code_digest":"0123456789abcdef"', file.read_text()))
