"""Several sweeps on one page."""

import itertools

from raytrain.formatting import duration, number
from raytrain.reporting import side_by_side
from raytrain.reporting.equal_training import ancestry
from raytrain.reporting.html.charts.drawing import (
    SERIES,
    Chart,
    Mark,
    ObjectiveAxis,
    hover,
    scatter,
    time_unit,
    titled_axis,
)
from raytrain.reporting.html.sections import Section
from raytrain.reporting.html.templates import rendered
from raytrain.reporting.side_by_side import Sweeps, goal_of, scored_after
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial


def render_comparison(sweeps: Sweeps) -> bytes:
    colours, rows = dict(zip(sweeps, itertools.cycle(SERIES), strict=False)), []
    for goal in dict.fromkeys(map(goal_of, sweeps.values())):
        if group := {
            name: state for name, state in sweeps.items() if goal_of(state) == goal and state.winner()
        }:
            rows.append(("", _charts(group, colours)))
    note = "A star marks when a sweep found its winner. A line steps back if fresh seeds chose another trial."
    note += " An averaged winner's curve is its first run's." * any(
        s.spec.average_over for s in sweeps.values()
    )
    return rendered(
        "comparison.html",
        names=list(sweeps),
        findings=side_by_side.findings(sweeps),
        results=side_by_side.results(sweeps),
        sections=[Section("progress", "How they got there", note, rows)] if rows else [],
        values=side_by_side.winning_values(sweeps),
        differences=side_by_side.differences(sweeps),
    )


def _charts(sweeps: Sweeps, colours: dict[str, str]) -> list[Chart]:
    def chart(title: str, lines: dict[str, list[Mark]], x_title: str, shape: str) -> Chart:
        data = [
            scatter(
                name,
                points,
                "lines+markers",
                line={"color": colours[name], "shape": shape},
                marker={"size": 5},
            )
            for name, points in lines.items()
        ]
        ends = [points[-1][1] for points in lines.values() if points]
        axis = ObjectiveAxis(
            next(iter(sweeps.values())).spec.objective, (y for trace in data for y in trace["y"]), ends
        )
        layout = {
            "xaxis": titled_axis(x_title, rangemode="tozero"),
            "yaxis": axis.layout(),
            "showlegend": True,
        }
        return Chart(title, data, layout, 380)

    unit, divisor = time_unit(
        max(sum(t.worker_seconds for t in s.trials + s.seed_runs) for s in sweeps.values())
    )
    best = {name: _best_so_far(state, divisor) for name, state in sweeps.items()}
    curves: dict[str, list[Mark]] = {
        name: [
            (e.step, e.objective, hover(f"{name}, step {e.step}: {number(e.objective)}"))
            for _, e in ancestry(state, winner.runs[0] if winner.runs else winner)
        ]
        for name, state in sweeps.items()
        if (winner := state.winner())
    }
    progress = chart("The best score so far", best, f"worker time in {unit}", "hv")
    for name, state in sweeps.items():
        if winner := state.winner():
            found = [_mark(winner, scored_after(state)[winner.id], divisor)]
            star = {"symbol": "star", "size": 15, "color": colours[name]}
            label = {
                "text": [winner.id],
                "textposition": "top right",
                "cliponaxis": False,
                "showlegend": False,
            }
            progress.data.append(scatter(name, found, "markers+text", marker=star, **label))
    return [progress, chart("The winners' learning curves", curves, "step", "linear")]


def _best_so_far(state: SweepState, divisor: float) -> list[Mark]:
    """The line ends with the sweep, at its winner. Fresh seeds may have chosen one that did not lead."""
    winner, leaders = state.winner(), list[tuple[Trial, float]]()
    assert winner
    ranking = [t for t in state.ranking() if state.is_provisional(t) <= state.is_provisional(winner)]
    ranks = {trial.id: rank for rank, trial in enumerate(ranking)}
    for name, seconds in scored_after(state).items():
        if name in ranks and (not leaders or ranks[name] < ranks[leaders[-1][0].id]):
            leaders.append((ranking[ranks[name]], seconds))
    leaders.append((winner, sum(trial.worker_seconds for trial in state.trials + state.seed_runs)))
    return [_mark(trial, seconds, divisor) for trial, seconds in leaders]


def _mark(trial: Trial, seconds: float, divisor: float) -> Mark:
    words = hover(f"{trial.id}: {number(trial.objective)} after {duration(seconds)}")
    return seconds / divisor, trial.objective, words
