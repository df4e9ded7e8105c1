"""Wherever a user looks, a proxy's scores stay apart from those at full size."""

import json
from dataclasses import replace
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from raytrain.reporting import side_by_side
from raytrain.reporting.html.sections import key_sections, outcome_sections
from raytrain.reporting.lessons import lessons_of
from raytrain.reporting.progress import Progress
from raytrain.reporting.summary import summary_of
from raytrain.reporting.tables import parquet_files
from raytrain.reporting.trial_folders import TrialFolders
from raytrain.reporting.verdict import verdict
from raytrain.storage.folder import Folder
from tests.reporting.replayed import PROXY_COST, bowl, replayed, sized


@cache
def sweep():
    return replayed(sized(*[bowl({"x": 0.3})] * 2), proxies=[{"width": 16}, {"width": 64}], trials=40)


@pytest.fixture
def state():
    return sweep().snapshot()


def test_the_verdict_names_only_full_size_trials_and_what_each_size_cost(state):
    text = "\n".join(verdict(state))
    assert state.ranking(0)[0].objective < state.winner().objective and state.winner().proxy is None
    assert not [trial.id for trial in state.trials if trial.proxy is not None and trial.id in text]
    for proxy, where in {
        0: "on the proxy width=16",
        1: "on the proxy width=64",
        None: "at full size",
    }.items():
        assert f" s for {len(state.at_size(proxy))} trials {where}" in text
    assert f"as much as {state.wall_seconds / 9:.1f} full trainings" in text


def test_a_proxy_is_never_the_best_so_far(state):
    state.trials = [trial for trial in state.trials if trial.proxy is not None]
    assert "none has a score at full size" in verdict(state)[0]
    assert (
        verdict(replace(state, status="running"))[0] == "No trial at full size has a score that counts yet."
    )


def test_the_table_and_the_summary_give_each_size(state):
    rows = pq.read_table(pa.BufferReader(parquet_files(state)["trials.parquet"])).to_pylist()
    assert [row["proxy"] for row in rows] == [trial.proxy for trial in state.trials]
    first, _ = summary_of(state, state.winner())["proxies"]
    seconds = PROXY_COST * sum(trial.step for trial in state.at_size(0))
    assert first == {
        "values": {"width": 16},
        "trials": len(state.at_size(0)),
        "seconds": pytest.approx(seconds),
    }


def test_no_chart_mixes_sizes_and_each_key_is_drawn_at_each(state):
    sizes, drawn = {trial.id: trial.proxy for trial in state.trials}, set()
    for section in [*outcome_sections(state), *key_sections(state, lessons_of(state))]:
        for chart in (chart for _, row in section.rows for chart in row):
            (size,) = {sizes[name] for trace in chart.data for name in trace.get("customdata", []) if name}
            drawn.add((chart.layout["xaxis"].get("title", {}).get("text"), size))
            json.dumps(vars(chart), allow_nan=False)
    assert drawn >= {(key, size) for key in ("x", "y", "step") for size in (0, 1, None)}


def test_tensorboard_has_tags_of_their_own_for_a_proxy(state, tmp_path):
    TrialFolders(Folder(tmp_path), lambda *trial: {}).update(state)
    for proxy, tag in {None: "val/loss", 1: "proxy_1/val/loss"}.items():
        board = EventAccumulator(str(tmp_path / "trials" / state.ranking(proxy)[0].id)).Reload()
        assert board.Tags()["scalars"] == [tag]


def test_progress_names_each_trials_size(state, capsys, monkeypatch):
    Progress(state).ended(state.ranking(0)[0])
    assert "on the proxy width=16: loss" in capsys.readouterr().err
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)
    progress = Progress(state)
    progress.show()
    progress.close()
    table = capsys.readouterr().err
    assert table.index(state.winner().id) < table.index("proxy 1") < table.index("proxy 0")


def test_a_comparison_counts_the_proxies_time_and_not_their_scores(state):
    sweeps = {"small first": state, "plain": replayed(bowl({"x": 0.3}), trials=6)}
    results, differences = dict(side_by_side.results(sweeps)), dict(side_by_side.differences(sweeps))
    assert results["its score"][0] == f"{state.winner().objective:.4g}"
    assert results["trials"] == [f"40, {len(state.at_size())} at full size", "6"]
    assert differences["the proxies"] == ["width=16; width=64", "-"]
    assert max(side_by_side.scored_after(state).values()) == pytest.approx(state.wall_seconds)
