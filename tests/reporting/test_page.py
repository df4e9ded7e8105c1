import base64
import json
import re
import shutil
import subprocess
import sys
import time
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from plotly import graph_objects
from ray import tune

from raytrain import report
from raytrain.errors import Failure
from raytrain.formatting import number, setting
from raytrain.reporting.equal_training import ancestry
from raytrain.reporting.html.charts.curves import learning_curves
from raytrain.reporting.html.charts.drawing import ObjectiveAxis
from raytrain.reporting.html.sections import key_sections, outcome_sections
from raytrain.reporting.lessons import lessons_of
from raytrain.reporting.report_files import write_report
from raytrain.reporting.scales import Scale
from raytrain.state.findings import TestResult
from raytrain.state.objective import Objective
from raytrain.state.spec import Axis
from raytrain.storage.folder import Folder
from raytrain.storage.locking import locked
from tests.reporting.recorded import RATES, SPACE, by_rate, cut_short, page_of, recorded, with_more_keys
from tests.support.running import state_in, sweep_here, train_here

pytestmark = pytest.mark.in_process


def sections_in(folder):
    return re.findall(r'<section id="(\w+)"', page_of(folder))


@pytest.fixture
def population(tmp_path_factory, in_process):
    """The first test that asks for this sweep runs it, and the others only read it."""
    if not (out := tmp_path_factory.getbasetemp() / "population").exists():
        sweep_here(out, SPACE, scheduler="pbt", trials=6, confirm=2)
    return out


def test_a_sweep_ends_with_a_report_whose_charts_plotly_accepts(population):
    expected = ["verdict", "advice", "seeds", "curves", "trials", "lineage", "keys", "decay", "parallel"]
    assert sections_in(population) == [*expected, "time", "setup"]
    assert "On 2 fresh seeds" in page_of(population)
    charts = re.findall(r'<script type="application/json">(.*?)</script>', page_of(population))
    assert len(charts) >= 10
    for chart in charts:
        assert graph_objects.Figure(json.loads(re.sub(r'"--\w+"', '"black"', chart))).data


def test_a_clones_line_runs_unbroken_through_its_parents(population):
    state = state_in(population)
    lines = [ancestry(state, trial) for trial in state.trials]
    assert any(len({trial.id for trial, _ in line}) > 1 for line in lines)
    for trial, line in zip(state.trials, lines, strict=True):
        assert [evaluation.number for _, evaluation in line] == list(range(1, len(line) + 1))
        assert any(evaluation is trial.best for _, evaluation in line)


def test_the_command_needs_no_lock_no_ray_no_torch_and_no_family(population, tmp_path):
    moved = shutil.copytree(population, tmp_path / "moved")
    (moved / "report.html").unlink()
    stored = moved / "sweep.json"
    stored.write_text(stored.read_text().replace("toy.py:Toy", "gone.py:Gone"))
    program = "import sys; from raytrain.report import main; assert not main()"
    program += "; assert not {'ray', 'torch'} & sys.modules.keys()"
    with locked(Folder(moved)):
        done = subprocess.run(
            [sys.executable, "-c", program, f"file://{moved}"], capture_output=True, text=True
        )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Winner: t" in done.stdout and done.stdout.endswith(f"{moved}/report.html\n")
    assert sections_in(moved) == sections_in(population)


def test_a_folder_that_is_no_sweep_is_refused(tmp_path, capsys):
    assert report.main([str(tmp_path / "nothing")]) == 2
    assert "is not the folder of a sweep" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_report_that_cannot_be_written_fails_the_command_but_not_the_sweep(tmp_path, capsys):
    space = {"optim.lr": tune.loguniform(1e-3, 0.3)}
    sweep_here(tmp_path, space, "train.steps=4", trials=2, scheduler="fifo")
    (tmp_path / "report.html").unlink()
    (tmp_path / "report.html").mkdir()
    capsys.readouterr()
    sweep_here(tmp_path, space, "train.steps=4", trials=2, scheduler="fifo")
    printed = capsys.readouterr()
    assert "Warning: cannot write the report" in printed.err and "Winner: t00" in printed.out
    assert report.main([str(tmp_path)]) == 1


def test_a_single_run_has_no_sections_of_a_search(tmp_path):
    train_here(tmp_path)
    assert report.main([str(tmp_path)]) == 0
    assert sections_in(tmp_path) == ["verdict", "curves", "trials", "time"]


def test_sweeps_without_a_winner_say_so(tmp_path):
    state = recorded(SPACE, lambda values: None)
    write_report(state, Folder(tmp_path))
    assert "No winner" in page_of(tmp_path) and "the loss is not finite" in page_of(tmp_path)
    state.trials, state.status = [], "running"
    write_report(state, Folder(tmp_path))
    assert sections_in(tmp_path) == ["verdict", "advice", "setup"]
    assert "No trial has a score that counts yet" in page_of(tmp_path)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 12), min_size=1, max_size=11), st.sampled_from(["min", "max"]))
def test_a_sweep_can_be_drawn_at_any_moment(tmp_path_factory, evaluations, mode):
    space = SPACE | {"optim.name": tune.choice(["adam", "sgd"]), "optim.momentum": tune.uniform(0, 0.9)}
    only_if = {"optim.momentum": {"optim.name": "sgd"}}
    state = recorded(space, by_rate, len(evaluations), stop=True, mode=mode, only_if=only_if)
    for trial, count in zip(state.trials, evaluations, strict=True):
        if count < len(trial.evaluations):
            cut_short(trial, count)
    # The space was edited: a range is narrower, and a key is new.
    state.spec.space["optim.lr"].low = 0.01
    state.spec.space["model.width"] = Axis("4, 16", "tune.choice([4, 16])", options=[4, 16])
    folder = tmp_path_factory.getbasetemp() / "moment"
    write_report(state, Folder(folder))
    assert page_of(folder).count('"role":') == len(state.trials)
    for section in [*outcome_sections(state), *key_sections(state, lessons_of(state))]:
        for _, charts in section.rows:
            assert json.dumps([vars(chart) for chart in charts], allow_nan=False)


def test_off_has_a_slot_beside_a_log_scale():
    scale = Scale("optim.weight_decay", Axis("", low=0.01, high=1.0, log=True, options=[0.0]), [None, 0.1])
    assert scale.position(0.1) == pytest.approx(0.5)
    assert scale.position(0.0) < scale.position(None) < scale.position(0.01)
    assert list(scale.ticks().values()) == ["0", "unset", "0.01", "0.03", "0.1", "0.3", "1"]


def test_one_terrible_score_does_not_flatten_the_chart():
    axis = ObjectiveAxis(Objective("mse", "min"), [1.0, 1.1, 1.2, 1.3, 1.4, 1e30, None])
    assert (axis.low, axis.high) == (1.0, 1.4)
    assert 1.4 < axis.clip(1e30) < axis.layout()["range"][1]


def test_diverging_curves_do_not_flatten_the_others():
    state = recorded(RATES, lambda values: 1e20 * values["optim.lr"] if values["optim.lr"] > 0.02 else 0, 6)
    assert max(trial.objective for trial in state.trials) > 1e18
    assert learning_curves(state).layout["yaxis"]["range"][1] < 2


def test_figures_are_the_winners_or_else_the_latest_whole_ones(tmp_path):
    state, folder = recorded(RATES, by_rate, 4), Folder(tmp_path)
    names = {content: f"figures/{content.decode()}-{zlib.crc32(content):08x}.png" for content in (b"a", b"b")}
    for content, name in names.items():
        folder.write(name, content)
    state.winner().figures = {"samples": names[b"a"], "lost": "figures/lost-00000000.png"}
    for weights, expected in ((state.winner().weights, b"b"), ("an earlier winner's", b"a")):
        state.test_result = TestResult(weights, figures={"samples": names[b"b"]})
        write_report(state, folder)
        assert [base64.b64decode(png) for png in re.findall('base64,(.*?)"', page_of(tmp_path))] == [expected]


def test_a_thousand_trials_are_quick_and_show_what_matters(tmp_path):
    state = recorded(SPACE, by_rate, 1000, stop=True)
    started = time.process_time()
    write_report(state, Folder(tmp_path))
    assert time.process_time() - started < 20
    assert (tmp_path / "report.html").stat().st_size < 12e6
    key, good = next(iter(lessons_of(state).ranges.items()))
    assert key == "optim.lr" and good.effect > 0.9 and 5e-4 < good.ends[0] < 3e-3 < good.ends[1] < 2e-2


def test_fifty_keys_make_a_page_of_modest_size(tmp_path):
    write_report(with_more_keys(recorded(SPACE, by_rate, 100, stop=True), 48), Folder(tmp_path))
    assert (tmp_path / "report.html").stat().st_size < 5.5e6


def test_each_failure_stands_under_its_own_message_and_shows_in_the_charts(tmp_path):
    state = recorded(RATES, lambda values: 0, 4)
    for trial, name in zip(state.trials[1:], ["Swish", "Gelu", "Gelu"], strict=True):
        cut_short(trial, 0)
        trial.status, trial.failure = (
            "failed",
            Failure(f"no attribute {name}", "", "AttributeError family.py:9"),
        )
    write_report(state, Folder(tmp_path))
    listed = re.sub(r"<.*?>|\s", "", page_of(tmp_path).partition('id="failures"')[2])
    assert "t002,t003:noattributeGelut001:noattributeSwish" in listed
    (chart,) = next(key_sections(state, lessons_of(state))).rows[0][1]
    assert [t["customdata"] for t in chart.data if t["marker"]["symbol"] == "x"] == [["t001", "t002", "t003"]]


def test_scores_have_four_digits_unless_those_would_read_as_one():
    assert [number(value) for value in (0.99914704, 0.999996, 1.0)] == ["0.9991", "0.999996", "1"]
    assert setting(0.99925) == "0.99925"


@pytest.mark.parametrize(("best", "shown"), [(0, "none (raw weights)"), (0.6, "0.6")])
def test_the_verdict_names_the_winning_decay_or_the_raw_weights(tmp_path, best, shown):
    write_report(recorded(SPACE, by_rate, by_decay=lambda decay: abs((decay or 0) - best)), Folder(tmp_path))
    assert re.search(r"ema\.decay</t[hd]>\s*<td[^>]*>([^<]*)", page_of(tmp_path))[1] == shown
