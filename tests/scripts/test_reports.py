"""How reports become evaluations, also over several processes of one trial."""

import json
import random
from itertools import pairwise
from statistics import fmean

import pytest

from raytrain.state.objective import Objective
from raytrain.trainables.script.logged import ReportsFile
from raytrain.trainables.script.reports import Reports


def run(*processes, score="last"):
    """Each process is a list of steps with their losses."""
    saved = None
    for process in processes:
        reports = Reports(Objective("loss", "min", score=score), saved)
        for step, loss in process:
            reports.add({"loss": loss}, step)
        reports.finish()
        saved = json.loads(json.dumps(reports.saved()))
    return [(each.number, each.step, each.objective) for each in reports.evaluations]


def curve(steps, first=None):
    return [(step if first is None else first + n, 10 - step) for n, step in enumerate(steps)]


@pytest.mark.parametrize(
    "processes",
    [
        [curve([1, 2, 3]), curve([4, 5])],
        [curve([1, 2, 3]), curve([2, 3, 4, 5])],
        [curve([1, 2, 3]), curve([1, 2, 3, 4, 5])],
        [curve([1]), curve([1, 2]), curve([3, 4, 5])],
        [curve([1, 2, 3, 4]), curve([2, 3]), curve([4, 5])],
        [curve([1, 2, 3, 4, 5]), []],
        [curve([1, 2, 3, 4, 5]), curve([5])],
        [[], curve([1, 2, 3, 4, 5])],
        [curve([1, 2, 3]), curve([4, 5], first=1)],
        [curve([1]), curve([2, 3], first=1), curve([4, 5], first=1)],
        [[(None, 9), (None, 8)], [(None, 7), (None, 6), (None, 5)]],
    ],
)
def test_a_continued_script_has_the_evaluations_of_one_that_ran_through(processes):
    assert run(*processes) == run(curve([1, 2, 3, 4, 5]))


def test_steps_that_start_from_0_in_each_process_are_numbered_on():
    assert run(curve([0, 1, 2]), curve([3, 4], first=0)) == run(curve([0, 1, 2, 3, 4]))


def test_a_script_that_ends_on_a_repeat_with_another_score_has_that_score():
    assert run(curve([1, 2, 3]), [(2, 0.5), (3, 0.25)])[-1][1:] == (3, 0.25)


@pytest.mark.parametrize("cut", [0, 131, 700])
def test_thinning_keeps_each_kind_of_score(cut):
    draw = random.Random(0).random
    losses = [draw() for _ in range(1001)]
    whole = list(enumerate(losses, 1))
    last, best, mean = (run(whole[:cut], whole[cut:], score=score) for score in ("last", "best", "mean"))
    assert len(last) < 330
    assert last[-1] == (1001, 1001, losses[-1])
    assert min(loss for *_, loss in best) == min(losses)
    weights = [b - a for a, b in pairwise([0, *(number for number, *_ in mean)])]
    assert sum(w * loss for w, (*_, loss) in zip(weights, mean, strict=True)) / 1001 == pytest.approx(
        fmean(losses)
    )


def test_saving_in_the_middle_of_a_group_changes_nothing_and_loses_nothing():
    reports = Reports(objective := Objective("loss", "min", score="last"))
    for step in range(1, 132):
        reports.add({"loss": 1 / step})
    count = len(reports.evaluations)
    assert Reports(objective, reports.saved()).evaluations[-1].objective == 1 / 131
    assert len(reports.evaluations) == count


def told(path, lines, follows_summary=False, metric="loss"):
    reports = Reports(Objective(metric, "min", score="last"))
    file = ReportsFile(path, reports, True, follows_summary)
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    file.finish()
    file.close()
    reports.finish()
    return [each.objective for each in reports.evaluations]


@pytest.mark.parametrize(("returned", "expected"), [(0.5, [0.25, 0.75, 0.5]), (0.75, [0.25, 0.75])])
def test_a_returned_value_is_the_last_evaluation(tmp_path, returned, expected):
    lines = [
        ["log", {"loss": 0.25}, None],
        ["log", {"loss": 0.75}, None],
        ["returned", {"loss": returned}, None],
    ]
    assert told(tmp_path / "reports", lines) == expected


LOGGED, SET = ["log", {"loss": 0.75}, None], ["final", {"loss": 0.25}, None]


@pytest.mark.parametrize(
    ("lines", "follows_summary", "last"),
    [
        ([LOGGED, SET], True, 0.25),
        ([SET, LOGGED], True, 0.75),
        ([LOGGED, SET], False, 0.75),
        ([SET], False, 0.25),
    ],
)
def test_a_wandb_sweep_scores_what_the_summary_holds_in_the_end(tmp_path, lines, follows_summary, last):
    assert told(tmp_path / "reports", lines, follows_summary)[-1] == last


@pytest.mark.parametrize(
    ("metric", "glob", "rules", "last"),
    [
        ("loss", "loss", "min", 1),
        ("loss", "l*", "max, best", 1),
        ("loss", "loss", "mean", 3),
        ("loss", "loss", "last", 2),
        ("loss", "accuracy", "max", 2),
        ("loss.max", "loss", "min,max", 6),
    ],
)
def test_a_wandb_sweep_follows_define_metric(tmp_path, metric, glob, rules, last):
    lines = [[f"summary={rules}", {glob: None}, None], *(["log", {"loss": v}, None] for v in (6, 1, 2))]
    assert told(tmp_path / "reports", lines, True, metric)[-1] == last


def test_epochs_show_repeats_where_there_are_no_steps():
    saved = None
    for epochs in ([0, 1, 2], [2, 3]):
        reports = Reports(Objective("loss", "min"), saved)
        for epoch in epochs:
            reports.add({"epoch": epoch, "loss": 9 - epoch})
        saved = reports.saved()
    assert [(e.number, e.objective) for e in reports.evaluations] == [(1, 9), (2, 8), (3, 7), (4, 6)]
