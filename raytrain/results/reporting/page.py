"""The report as one page of HTML that needs no other file."""

import base64
from collections import defaultdict
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from raytrain.config.typed import is_number
from raytrain.errors import Failure
from raytrain.results.archive import read_checked
from raytrain.results.record import Record
from raytrain.results.reporting.advice import Advice
from raytrain.results.reporting.charts.drawing import roles
from raytrain.results.reporting.comparing import all_axes
from raytrain.results.reporting.sections import search_sections, time_section
from raytrain.results.storage import Folder
from raytrain.results.tables import shown_status, swept_values
from raytrain.results.verdict import tally, verdict
from raytrain.results.wording import duration, number

_STATES = {
    "running": "Unfinished: it is still running, or was killed.",
    "interrupted": "Unfinished: it was interrupted.",
    "out_of_time": "The time budget ran out before the last trial ended.",
}
_MAX_TRIALS_WITH_FIGURES = 3


@dataclass(frozen=True)
class _Cell:
    text: str
    # What the column is sorted by, if not the text.
    order: float | None = None


def render(
    record: Record, folder: Folder, advice: list[Advice], next_space: str | None, is_saved: bool
) -> str:
    """`is_saved` says whether `next_space` is what the folder's `next_space.py` holds."""
    setup = record.setup
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or "", "page_parts"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    columns, rows = _table(record)
    return environment.get_template("report.html").render(
        name=Path(setup.space_file or setup.config_file).stem,
        record=record,
        is_sweep=setup.command == "tune",
        state=_STATES.get(record.state),
        tally=tally(record),
        verdict=verdict(record),
        advice=advice,
        next_space=next_space,
        is_saved=is_saved,
        search_sections=list(search_sections(record)),
        time_sections=list(time_section(record)),
        figures=_figures(record, folder),
        columns=columns,
        rows=rows,
        failures=_failures(record),
        axes=all_axes(record),
        plotly=(files("plotly") / "package_data/plotly.min.js").read_text("utf-8"),
    )


def _figures(record: Record, folder: Folder) -> list[tuple[str, str]]:
    """Captions and PNG files in base 64: the winner's, or else the best trials' latest."""
    winner, final = record.winner(), record.final_of(record.winner())
    if winner and final and final.figures:
        sources = {f"{winner.id}, best weights": final.figures}
    else:
        trials = [trial for trial in record.ranking() or record.trials if trial.figures]
        sources = {f"{trial.id}, latest": trial.figures for trial in trials[:_MAX_TRIALS_WITH_FIGURES]}
    found = []
    for source, figures in sources.items():
        for name, file in figures.items():
            try:
                content = read_checked(folder, file)
            except FileNotFoundError:
                # A running sweep has just replaced it.
                continue
            if content:
                found.append((f"{name} ({source})", base64.b64encode(content).decode()))
    return found


def _table(record: Record) -> tuple[list[str], list[tuple[str, list[_Cell]]]]:
    """The headings, and each trial's role and cells, best first."""
    keys, role, objective = list(record.setup.space), roles(record), record.setup.objective
    columns = ["trial", "status", objective.metric, "weights", "best step", "step", *keys]
    rows = []
    for trial in sorted(record.trials, key=lambda trial: objective.cost(trial.objective)):
        values, best, seconds = swept_values(record, trial), trial.best, sum(trial.seconds.values())
        tags = ["winner"] * (role[trial.id] == "winner") + ["baseline"] * trial.is_baseline
        shown: list[Any] = [" ".join([trial.id, *tags]), shown_status(record, trial), trial.objective]
        shown += [best and best.weights, best and best.step, trial.step, *(values[key] for key in keys)]
        cells = [_Cell(number(v), v if is_number(v) else None) for v in [*shown, len(trial.reset_steps)]]
        rows.append((role[trial.id], [*cells, _Cell(duration(seconds), seconds)]))
    return [*columns, "NaN resets", "time"], rows


def _failures(record: Record) -> list[tuple[Failure, list[str]]]:
    """Each kind of failure once, with the trials that had it."""
    by_kind = defaultdict(list)
    for trial in record.trials + record.repeats:
        if trial.failure:
            by_kind[trial.failure.signature or trial.failure.message].append((trial.failure, trial.id))
    return [(cases[0][0], [trial_id for _, trial_id in cases]) for cases in by_kind.values()]
