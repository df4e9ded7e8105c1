"""The report as one page of HTML that needs no other file."""

import base64
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from raytrain.config.typed import is_number
from raytrain.errors import Failure
from raytrain.formatting import duration, number
from raytrain.reporting.advice.rules import Advice
from raytrain.reporting.comparisons import all_axes
from raytrain.reporting.html.charts.drawing import roles
from raytrain.reporting.html.sections import search_sections, time_section
from raytrain.reporting.verdict import tally, verdict
from raytrain.state.files import read_checked
from raytrain.state.storage import Folder
from raytrain.state.sweep_state import SweepState
from raytrain.state.tables import shown_status, swept_values

_STATUSES = {
    "running": "Unfinished: it is still running, or was killed.",
    "interrupted": "Unfinished: it was interrupted.",
    "out_of_time": "The time budget ran out before the last trial ended.",
}
_MAX_TRIALS_WITH_FIGURES = 3
# A table cell's text, and the number that its column is sorted by, if not the text.
_Cell = tuple[str, float | None]


def render(
    state: SweepState, folder: Folder, advice: list[Advice], next_space: str | None, is_saved: bool
) -> str:
    """`is_saved` says whether `next_space` is what the folder's `next_space.py` holds."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "page_parts"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    columns, rows = _table(state)
    return environment.get_template("report.html").render(
        name=Path(state.spec.space_file or state.spec.config_file).stem,
        state=state,
        status=_STATUSES.get(state.status),
        tally=tally(state),
        verdict=verdict(state),
        advice=advice,
        next_space=next_space,
        is_saved=is_saved,
        search_sections=search_sections(state),
        time_sections=time_section(state),
        figures=_figures(state, folder),
        columns=columns,
        rows=rows,
        failures=_failures(state),
        axes=all_axes(state),
        plotly=(files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
    )


def _figures(state: SweepState, folder: Folder) -> list[tuple[str, str]]:
    """Captions and PNG files in base 64: the winner's, or else the best trials' latest."""
    winner, result = state.winner(), state.test_result_of(state.winner())
    if winner and result and result.figures:
        sources = {f"{winner.id}, best weights": result.figures}
    else:
        trials = [trial for trial in state.ranking() or state.trials if trial.figures]
        sources = {f"{trial.id}, latest": trial.figures for trial in trials[:_MAX_TRIALS_WITH_FIGURES]}
    found = []
    for source, figures in sources.items():
        for name, file in figures.items():
            # A running sweep may have just replaced it.
            if content := read_checked(folder, file):
                found.append((f"{name} ({source})", base64.b64encode(content).decode()))
    return found


def _table(state: SweepState) -> tuple[list[str], list[tuple[str, list[_Cell]]]]:
    """The headings, and each trial's role and cells, best first."""
    keys, role, objective = list(state.spec.space), roles(state), state.spec.objective
    further, front = objective.metrics[1:], {trial.id for trial in state.pareto_front()}
    columns = ["trial", "status", objective.metric, "weights", "best step", "step", *further, *keys]
    rows = []
    for trial in sorted(state.trials, key=lambda t: (t.objective is None, t.standing(objective))):
        values, best, seconds = swept_values(state, trial), trial.best, sum(trial.seconds.values())
        name = f"{trial.id} winner" if role[trial.id] == "winner" else trial.id
        name += " baseline" if trial.is_baseline else ""
        name += " front" if trial.id in front else ""
        shown: list[Any] = [name, shown_status(state, trial), trial.objective]
        shown += [best and best.weights, best and best.step, trial.step]
        shown += [*(best and best.metrics.get(metric) for metric in further), *(values[key] for key in keys)]
        cells = [(number(v), v if is_number(v) else None) for v in [*shown, len(trial.reset_steps)]]
        rows.append((role[trial.id], [*cells, (duration(seconds), seconds)]))
    columns += ["NaN resets", "time"]
    # Of a script, raytrain knows no weight sets and no resets.
    kept = [n for n in range(len(columns)) if not (state.spec.script and n in (3, len(columns) - 2))]
    return [columns[n] for n in kept], [(role, [cells[n] for n in kept]) for role, cells in rows]


def _failures(state: SweepState) -> list[tuple[Failure, list[str]]]:
    """Each kind of failure once, with the trials that had it."""
    by_kind: dict[str, tuple[Failure, list[str]]] = {}
    for trial in state.trials + state.seed_runs:
        if failure := trial.failure:
            _, trial_ids = by_kind.setdefault(failure.signature or failure.message, (failure, []))
            trial_ids.append(trial.id)
    return list(by_kind.values())
