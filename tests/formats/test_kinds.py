"""Each kind of sweep that a release wrote still opens, resumes and grows. The archives are never edited."""

import json
import runpy
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raytrain.report
from raytrain.model.inference import evaluate
from raytrain.reporting.tables import parquet_files
from raytrain.storage.files import is_intact
from tests.formats.earlier import as_earlier, rows
from tests.support.running import state_in, timeless

ARCHIVES = sorted(Path(__file__).parent.glob("kinds-*.tar.xz"))
KINDS = ["script", "pbt", "hyperband", "median", "pareto", "warm_start", "snapshots", "frozen"]
KINDS += ["stream", "stateful_stream"]
TABLES = ["trials", "history", "training"]

pytestmark = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def unpacked(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    with tarfile.open(request.param) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def stored(unpacked, kind, tmp_path):
    """The other kinds are left behind, so a warm start has to do without its earlier sweep."""
    for entry in unpacked.iterdir():
        if entry.is_file():
            shutil.copy(entry, tmp_path)
    return shutil.copytree(unpacked / kind, tmp_path / kind)


@pytest.mark.parametrize("name", ["finished", "killed"])
def test_a_sweep_opens(stored, kind, name, capsys):
    out = stored / name
    state = state_in(out)
    assert all(is_intact(file, [(out / file).read_bytes()]) for file in state.files())
    # The reader of a later release must find in the state what the stored tables say.
    for table, content in parquet_files(state).items():
        ours = as_earlier(pq.read_table(pa.BufferReader(content)).to_pylist())
        assert_alike(ours, rows(out, Path(table).stem))
    assert raytrain.report.main([str(out)]) == 0
    page = (out / "report.html").read_text()
    assert all(trial.id in page for trial in state.trials)
    assert_results_open(out, kind)
    assert_no_complaint(capsys)


def test_a_killed_sweep_goes_on_to_the_end_of_its_twin(stored, kind, capsys):
    out, twin = stored / "killed", stored / "finished"
    before = state_in(out)
    assert before.status == "running"
    assert {"running", "completed"} <= {trial.status for trial in before.trials}
    run(kind, out)
    assert_no_complaint(capsys)
    if before.spec.search == "gp" and len(before.trials) < before.spec.trials:
        assert_drawn_trials_go_on_alike(before, state_in(out), state_in(twin))
    else:
        for table in TABLES:
            assert_alike(timeless(rows(out, table)), timeless(rows(twin, table)))
        assert_alike(results(out), results(twin))
    assert_results_open(out, kind)

    # Training again from the start would give the same scores, but at other times.
    for old, new in zip(before.trials, state_in(out).trials, strict=False):
        if kind != "script" or old.status != "running":
            assert new.evaluations[: len(old.evaluations)] == old.evaluations
    for ours, theirs, _ in zip(state_in(out).trials, state_in(twin).trials, before.trials, strict=False):
        assert ours.items == theirs.items or ours.step != theirs.step


def assert_drawn_trials_go_on_alike(before, after, twin):
    """Today's default search draws other trials than an earlier release's, and may stop others."""
    assert after.status == "finished" and len(after.trials) == len(twin.trials) and after.winner()
    for ours, theirs, _ in zip(after.trials, twin.trials, before.trials, strict=False):
        assert ours.segments[0].params == theirs.segments[0].params and ours.status != "failed"
        for new, old in zip(ours.curve, theirs.curve, strict=False):
            assert (new.step, new.objective) == (old.step, pytest.approx(old.objective, rel=1e-4))


@pytest.mark.slow
def test_a_finished_sweep_grows(stored, kind, capsys):
    out = stored / "finished"
    before = state_in(out)
    run(kind, out, trials=len(before.trials) + 2)
    after = state_in(out)
    assert after.status == "finished"
    assert len(after.trials) == len(rows(out, "trials")) == len(before.trials) + 2
    assert all(trial.objective is not None for trial in after.trials)
    for old, new in zip(before.trials, after.trials, strict=False):
        assert (new.status, new.segments, new.evaluations) == (old.status, old.segments, old.evaluations)
    for field in ("search", "scheduler", "objective", "warm_start"):
        assert getattr(after.spec, field) == getattr(before.spec, field)
    assert_results_open(out, kind)
    assert_no_complaint(capsys)


def run(kind, out, **flags):
    runpy.run_path(str(out.parents[1] / "sweeps.py"))["run"](kind, out, **flags)


def results(out):
    """The summaries of `best/`, `refined/` and the Pareto front, by folder."""
    fields = (
        "trial_id",
        "step",
        "objective",
        "params",
        "ema_decay",
        "post_hoc",
        "val",
        "test",
        "pareto_front",
    )
    summaries = {file.parent: json.loads(file.read_text()) for file in out.rglob("summary.json")}
    return {
        folder.relative_to(out): {field: summary[field] for field in fields}
        for folder, summary in summaries.items()
    }


def assert_results_open(out, kind):
    found = results(out)
    assert Path("best") in found
    for folder, summary in found.items():
        if kind == "script":
            score = (1 - float((out / folder / "files/weight.txt").read_text())) ** 2
        else:
            score = evaluate(out / folder, [], "val")["objective"]
        assert_alike(score, summary["objective"])


def assert_no_complaint(capsys):
    printed = capsys.readouterr().err
    assert [word for word in ("damaged", "afresh", "has changed", "exactly") if word in printed] == []


def assert_alike(found, expected):
    assert found == roughly(expected)


def roughly(value):
    """Another processor or version of torch rounds differently."""
    if isinstance(value, dict):
        return {key: roughly(each) for key, each in value.items()}
    if isinstance(value, list):
        return [roughly(each) for each in value]
    return pytest.approx(value, rel=1e-3, abs=1e-6) if isinstance(value, float) else value
