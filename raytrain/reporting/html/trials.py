"""What the page's script needs for the table of trials, and for the panel of the chosen one."""

import math
import shlex
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from raytrain.config.typed import is_number
from raytrain.formatting import number, setting
from raytrain.reporting.html.charts.drawing import (
    SERIES,
    Json,
    best_first,
    escaped,
    role_name,
    roles,
    weight_set_lines,
)
from raytrain.reporting.sizes import size_name
from raytrain.reporting.status import trial_status
from raytrain.reporting.tables import result_of, swept_values
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial
from raytrain.storage.folder import Folder
from raytrain.storage.layout import COMMAND_FILE, CONFIG_FILE, TRIALS

# Each budget has a total for all trials, and a least and a most for one, so that the page stays small.
_LOG_CHARACTERS, _CURVE_POINTS = (1_000_000, 500, 8000), (15_000, 12, 300)
_MAX_METRICS = 20


def trial_table(state: SweepState, folder: Folder, logs: Mapping[str, str]) -> Json:
    """The trials come best first."""
    role = roles(state)
    front, count = {trial.id for trial in state.pareto_front()}, len(state.trials)
    log_length, point_count = _share(count, *_LOG_CHARACTERS), _share(count, *_CURVE_POINTS)
    columns: list[str] = []
    trials, failures = [], dict[str, int]()
    for trial in best_first(state):
        marks = {role_name(state, "winner"): role[trial.id] == "winner"}
        marks |= {"baseline": trial.is_baseline, "front": trial.id in front}
        name = " ".join([trial.id, *(mark for mark, holds in marks.items() if holds)])
        cells, log = [("trial", name, None), *_cells(state, trial)], logs.get(trial.id, "")
        columns = [column for column, _, _ in cells]
        trials.append(
            {
                "id": trial.id,
                "role": role[trial.id],
                "size": len(state.spec.proxies) - trial.proxy if trial.proxy is not None else 0,
                "cells": [text for _, text, _ in cells],
                # The cells are rounded, and the filter and the sorting go by these numbers.
                "numbers": [_finite(value) for _, _, value in cells],
                "details": _details(state, folder, trial),
                "curves": _curves(state, trial, point_count),
                "log": log
                if len(log) < log_length
                else log[-log_length:].partition("\n")[2] or log[-log_length:],
                "is_log_cut": len(log) >= log_length,
                "failure": trial.failure and failures.setdefault(trial.failure.in_full, len(failures)),
            }
        )
    scores = state.spec.objective.metrics
    return {"columns": columns, "scores": scores, "trials": trials, "failures": list(failures)}


def _finite(value: Any) -> float | None:
    return value if is_number(value) and math.isfinite(value) else None


def _share(trials: int, total: int, least: int, most: int) -> int:
    return min(max(total // max(trials, 1), least), most)


def _cells(state: SweepState, trial: Trial) -> list[tuple[str, str, Any]]:
    """Each cell's column, text and value. They are no dict, since a script's key may have a column's name."""
    spec, values = state.spec, swept_values(state, trial)
    metrics = trial.best.metrics if trial.best and trial.objective is not None else {}
    first: list[tuple[str, Any]] = [("status", trial_status(state, trial))]
    first += [("size", size_name(trial.proxy))] if spec.proxies else []
    first += [(spec.objective.metric, trial.objective)]
    first += [(name, metrics.get(name)) for name in spec.objective.metrics[1:]]
    # A script has no weight sets and no NaN resets that raytrain knows of.
    last: list[tuple[str, Any]] = [] if spec.script else [("weights", trial.best and trial.best.weights)]
    last += [("best step", trial.best and trial.best.step)] if spec.curve_objective.score == "best" else []
    last += [("runs" if spec.average_over else "step", trial.step)]
    last += [] if spec.script else [("NaN resets", result_of(state, trial)["nan_resets"])]
    seconds = float(trial.worker_seconds)
    return [
        *((name, number(value), value) for name, value in first),
        *((key, setting(values[key]), values[key]) for key in spec.space),
        *((name, number(value), value) for name, value in last),
        ("seconds", number(seconds, 3) if seconds < 100 else f"{seconds:.0f}", round(seconds, 3)),
    ]


def _details(state: SweepState, folder: Folder, trial: Trial) -> list[tuple[str, str]]:
    """The rows that the chosen trial's panel has beyond the table's."""
    metrics = trial.best.metrics if trial.best else {}
    own = {} if trial.proxy is None else state.spec.proxies[trial.proxy]
    facts = [(key, setting(value)) for key, value in own.items()]
    facts += [(run.run_name, number(run.objective)) for run in trial.runs if run.status == "completed"]
    facts += [
        (name, number(value)) for name, value in metrics.items() if name not in state.spec.objective.metrics
    ]
    files, script = f"{folder.local or 'OUT'}/{TRIALS}/{trial.id}", state.spec.script
    words = ["sh", f"{files}/{COMMAND_FILE}"] if script else ["raytrain", "train", f"{files}/{CONFIG_FILE}"]
    if left_out := len(facts[_MAX_METRICS:]):
        facts[_MAX_METRICS:] = [(f"{left_out} more", "in history.parquet")]
    return facts + ([("to run it again", shlex.join(words))] if not script or script.command else [])


def _curves(state: SweepState, trial: Trial, count: int) -> list[Json]:
    metric, evaluations = state.spec.objective.metric, _thinned(trial.curve, count)
    if trial.runs:
        share = max(count // len(trial.runs), 2)
        series = [
            _series(
                run.run_name, [(e.step, e.objective) for e in _thinned(run.curve, share)], {"color": colour}
            )
            for run, colour in zip(trial.runs, cycle(SERIES), strict=False)
        ]
        return [{"title": metric, "series": series}]
    scores = [
        _series(name, [(e.step, e.scores[name].get(metric)) for e in evaluations if name in e.scores], line)
        for name, line in weight_set_lines(evaluations).items()
    ]
    losses = [(point.step, point.values.get("loss")) for point in _thinned(trial.log_points, count)]
    curves = {metric: scores} if scores else {}
    curves |= {"The training loss": [_series("loss", losses, {})]} if losses else {}
    return [{"title": title, "series": series} for title, series in curves.items()]


def _thinned(points: Sequence[Any], count: int) -> list[Any]:
    return [*points[: -1 : math.ceil(len(points) / count) or 1], *points[-1:]]


def _series(name: str, points: list[tuple[int, float | None]], line: Json) -> list[Any]:
    values = [None if value is None else float(f"{value:.6g}") for _, value in points]
    return [escaped(name), [step for step, _ in points], values, line]
