"""Scripts rely on these names. One may be added, with its entry in the manual, but none may go."""

import json
import re

import pytest
from ray import tune

from tests.support.running import ROOT, rows, sweep_here

pytestmark = pytest.mark.in_process
TRIALS = """trial_id status is_baseline proxy step objective best_step ema_decay nan_resets error
parameter_count seconds setup_seconds data_seconds compute_seconds evaluation_seconds figures_seconds
checkpoint_seconds items_per_second peak_memory_bytes"""
HISTORY = "trial_id step weights objective lr effective_lr updates clones"
TRAINING = "trial_id step clones loss effective_lr grad_norm"
SUMMARY = """format_version objective metric mode score baseline_objective baseline_test trial_id status step
ema_decay post_hoc params val test runs confirmation pareto_front proxies parameter_count versions
data_fingerprint internal"""
CONFIRMATION = "verdict seeds contenders"
CONTENDER = "trial_id objectives mean deviation gain interval weight_sets"


@pytest.fixture
def out(tmp_path_factory, in_process):
    """The first test that asks for this sweep runs it, and the others only read it."""
    if not (out := tmp_path_factory.getbasetemp() / "names").exists():
        sweep_here(
            out, {"optim.lr": tune.choice([0.03])}, "train.steps=8", trials=2, scheduler="fifo", confirm=2
        )
    return out


def test_the_tables_have_their_columns(out):
    assert list(rows(out, "trials")[0]) == [*TRIALS.split(), "optim.lr"]
    own = {"train_mse", "train_size", "mse", "size", "items"}
    assert rows(out, "history")[0].keys() == {*HISTORY.split(), *own}
    assert list(rows(out, "training")[0]) == [*TRAINING.split(), "train_mse", "train_size"]


def test_the_summary_has_its_fields_and_agrees_with_the_winners_row(out):
    summary = json.loads((out / "best/summary.json").read_text())
    assert list(summary) == SUMMARY.split()
    assert list(summary["confirmation"]) == CONFIRMATION.split()
    assert list(summary["confirmation"]["contenders"][0]) == CONTENDER.split()
    [row] = [row for row in rows(out, "trials") if row["trial_id"] == summary["trial_id"]]
    for name in row.keys() & summary.keys():
        assert summary[name] == row["best_step" if name == "step" else name]


@pytest.mark.parametrize(
    ("heading", "names"),
    [
        ("trials.parquet", TRIALS),
        ("history.parquet", HISTORY),
        ("training.parquet", TRAINING),
        ("summary.json", f"{SUMMARY} {CONFIRMATION} {CONTENDER}"),
    ],
    ids=["trials", "history", "training", "summary"],
)
def test_each_files_table_in_the_manual_has_its_names(heading, names):
    section = (ROOT / "docs/results.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    table = "".join(line for line in section.splitlines() if line.startswith("|"))
    assert set(names.split()) <= set(re.findall(r"`(\w+)`", table))
