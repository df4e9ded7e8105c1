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
from raytrain.reporting.side_by_side import Sweeps, goal_of
from raytrain.state.sweep_state import SweepState


def render_comparison(sweeps: Sweeps) -> bytes:
    colours, rows = dict(zip(sweeps, itertools.cycle(SERIES), strict=False)), []
    for goal in dict.fromkeys(map(goal_of, sweeps.values())):
        if group := {
            name: state for name, state in sweeps.items() if goal_of(state) == goal and state.winner()
        }:
            rows.append(("", _charts(group, colours)))
    note = "On the left, trials count in the order in which they began, each with all of its worker time."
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
        axis = ObjectiveAxis(next(iter(sweeps.values())), (y for trace in data for y in trace["y"]), ends)
        layout = {
            "xaxis": titled_axis(x_title, rangemode="tozero"),
            "yaxis": axis.layout(),
            "showlegend": True,
        }
        return Chart(title, data, layout, 380)

    unit, divisor = time_unit(max(sum(sum(t.seconds.values()) for t in s.trials) for s in sweeps.values()))
    best = {name: _best_so_far(state, divisor) for name, state in sweeps.items()}
    curves: dict[str, list[Mark]] = {
        name: [
            (e.step, e.objective, hover(f"{name}, step {e.step}: {number(e.objective)}"))
            for _, e in ancestry(state, winner)
        ]
        for name, state in sweeps.items()
        if (winner := state.winner())
    }
    return [
        chart("The best score so far", best, f"worker time in {unit}", "hv"),
        chart("The winners' learning curves", curves, "step", "linear"),
    ]


def _best_so_far(state: SweepState, divisor: float) -> list[Mark]:
    ranks = {trial.id: rank for rank, trial in enumerate(state.ranking())}
    points: list[Mark] = []
    leader, seconds = None, 0.0
    for trial in state.trials:
        seconds += sum(trial.seconds.values())
        if trial.id in ranks and (not leader or ranks[trial.id] < ranks[leader.id]):
            leader = trial
        if leader and (leader is trial or trial is state.trials[-1]):
            words = hover(f"{leader.id}: {number(leader.objective)} after {duration(seconds)}")
            points.append((seconds / divisor, leader.objective, words))
    return points
