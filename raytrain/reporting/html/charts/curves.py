"""Charts along the steps: learning curves, and a population's lineage."""

import itertools
import math

from raytrain.formatting import counted, number
from raytrain.reporting.equal_training import ancestry, cloned_from, has_clones
from raytrain.reporting.html.charts import drawing
from raytrain.reporting.html.charts.drawing import (
    COLOURS,
    Chart,
    Mark,
    ObjectiveAxis,
    hover,
    scatter,
    titled_axis,
)
from raytrain.reporting.scales import Scale
from raytrain.reporting.sizes import at_size
from raytrain.reporting.status import trial_status
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Evaluation, Trial

_GAP = (None, None, None)
# Curves other than the winner's and the baseline's are thinned to about this many points in all.
_POINT_BUDGET = 20_000
_MAX_RUNG_LINES = 12
_MARKS = {
    "stopped here": {"symbol": "square", "color": "#7d8898", "size": 7},
    "NaN reset": {"symbol": "triangle-up-open", "color": COLOURS["diverged"], "size": 8},
    "diverged here": {"symbol": "x", "color": COLOURS["diverged"], "size": 8},
    "failed here": {"symbol": "x", "color": COLOURS["failed"], "size": 8},
}


def learning_curves(state: SweepState, proxy: int | None = None) -> Chart:
    trials = state.at_size(proxy)
    winner, role = state.winner(), drawing.roles(state, not has_clones(state))
    drawn, count = drawing.drawn_trial_ids(state, proxy), sum(len(trial.curve) for trial in trials)
    kept = [t.best.objective for t in trials if t.best and (t is winner or t.is_baseline)]
    ranked = [trial for trial in state.ranking(proxy) or trials if trial.id in drawn]
    axis = ObjectiveAxis(state.spec.objective, (e.objective for t in ranked for e in t.curve), kept)
    data, stride = [], math.ceil(count / _POINT_BUDGET)
    if others := [trial for trial in trials if trial.id not in drawn]:
        points = [point for trial in others for point in _curve(state, trial, stride, with_values=False)]
        line = {"color": COLOURS["stopped"], "width": 0.5}
        data.append(
            scatter(
                f"the other {len(others)}",
                points,
                "lines",
                line=line,
                visible="legendonly",
                legendgroup="others",
            )
        )
    for name, colour in COLOURS.items():
        is_main = name in ("winner", "baseline")
        alike = [trial for trial in trials if role[trial.id] == name and trial.id in drawn]
        points = [point for trial in alike for point in _curve(state, trial, 1 if is_main else stride)]
        line = {"color": colour, "width": 2.5 if is_main else 1.2} | (
            {"dash": "dash"} if name == "baseline" else {}
        )
        if name == "winner" and winner and has_clones(state):
            points = [
                (e.step, e.objective, _score(trial, e), trial.id) for trial, e in ancestry(state, winner)
            ]
        if points:
            label = drawing.role_name(state, name)
            data.append(
                scatter(label, points, "lines+markers", line=line, marker={"size": 5 if is_main else 3})
            )
    for name, points in _events(state, [trial for trial in trials if trial.id in drawn], axis).items():
        data.append(scatter(name, points, "markers", marker=_MARKS[name], cliponaxis=False))
    rungs = state.spec.rungs if state.spec.rungs and len(state.spec.rungs) <= _MAX_RUNG_LINES else []
    shapes = [drawing.vertical_line(step) for step in rungs if proxy is None]
    steps = (
        titled_axis("runs", dtick=1) if state.spec.average_over else titled_axis("step", rangemode="tozero")
    )
    layout = {"xaxis": steps, "yaxis": axis.layout(), "shapes": shapes}
    where = f" {at_size(state, proxy)}" if state.spec.proxies else ""
    title = (
        f"{len(drawn)} of {len(trials)} trials{where}: the best, and a sample"
        if others
        else f"Every trial{where}"
    )
    return Chart(title, data, layout | {"showlegend": True}, 420 if proxy is None else 320)


def _curve(state: SweepState, trial: Trial, stride: int, with_values: bool = True) -> list[Mark]:
    """A clone's curve breaks where it takes its parent's weights."""
    points: list[Mark] = []
    for index, run in itertools.groupby(trial.curve, lambda evaluation: evaluation.segment):
        evaluations, segment = list(run), trial.segments[index]
        if source := cloned_from(state, segment):
            points.append((segment.step, source[1].objective, None, trial.id))
        described = hover(values=segment.params) if with_values and stride == 1 else ""
        for e in [*evaluations[:-1:stride], evaluations[-1]]:
            points.append(
                (e.step, e.objective, "<br>".join(filter(None, [_score(trial, e), described])), trial.id)
            )
        points.append((None, None, None, trial.id))
    return points


def _score(trial: Trial, evaluation: Evaluation) -> str:
    return hover(f"{trial.id}, {_step(trial, evaluation.step)}: {drawing.score_text(evaluation)}")


def _step(trial: Trial, step: int) -> str:
    return counted(step, "run") if trial.runs else f"step {step}"


def _events(state: SweepState, trials: list[Trial], axis: ObjectiveAxis) -> dict[str, list[Mark]]:
    events: dict[str, list[Mark]] = {name: [] for name in _MARKS}
    for trial in trials:
        happened = [("NaN reset", step, "") for step in trial.reset_steps]
        happened.append(
            (f"{trial_status(state, trial)} here", trial.step, trial.failure.message if trial.failure else "")
        )
        for name, step, reason in happened:
            if name in events:
                before = [e.objective for e in trial.curve if e.step <= step]
                words = hover(f"{trial.id}, {_step(trial, step)}: {name}", *filter(None, [reason]))
                events[name].append((step, axis.clip(before[-1] if before else None), words, trial.id))
    return {name: points for name, points in events.items() if points}


def weight_sets(state: SweepState, trial: Trial) -> Chart:
    metric = state.spec.objective.metric
    curve = [evaluation for _, evaluation in ancestry(state, trial)]
    data = []
    for name, line in drawing.weight_set_lines(curve).items():
        scores = [(e.step, e.scores[name].get(metric)) for e in curve if name in e.scores]
        points = [(step, score, hover(f"{name}, step {step}: {number(score)}")) for step, score in scores]
        data.append(scatter(name, points, "lines+markers", line=line, marker={"size": 4}))
    axis = ObjectiveAxis(state.spec.objective, (y for trace in data for y in trace["y"]))
    layout = {"xaxis": titled_axis("step", rangemode="tozero"), "yaxis": axis.layout(), "showlegend": True}
    return Chart(f"{trial.id}: raw and averaged weights", data, layout, 420)


def lineage(state: SweepState) -> Chart:
    lanes = {trial.id: lane for lane, trial in enumerate(state.trials)}
    runs: list[Mark] = []
    for t in state.trials:
        runs += [(0, lanes[t.id], t.id, t.id), (t.step, lanes[t.id], t.id, t.id), _GAP]
    links: list[Mark] = []
    clones: list[Mark] = []
    offset = max(trial.step for trial in state.trials) / 40
    for trial in state.trials:
        for segment in trial.segments:
            if segment.parent_trial:
                words = f"{trial.id} becomes {segment.parent_trial} at step {segment.step}"
                clones.append(
                    (segment.step + offset, lanes[trial.id], hover(words, values=segment.params), trial.id)
                )
                links += [
                    (segment.step, lanes[segment.parent_trial], None, trial.id),
                    clones[-1],
                    (*_GAP, trial.id),
                ]
    data = [
        scatter("trial", runs, "lines", line={"color": COLOURS["stopped"], "width": 2}),
        scatter("weights copied", links, "lines", line={"color": COLOURS["completed"], "width": 1}),
        scatter("clone", clones, "markers", marker={"color": COLOURS["completed"], "size": 7}),
    ]
    if winner := state.winner():
        path: list[Mark] = []
        step = 0
        for trial, e in ancestry(state, winner):
            is_cloned_here = step and step == trial.segments[e.segment].step
            path.append((step + (offset if is_cloned_here else 0.0), lanes[trial.id], None, trial.id))
            path.append((step := e.step, lanes[trial.id], _score(trial, e), trial.id))
        data.append(scatter("winner's line", path, "lines", line={"color": COLOURS["winner"], "width": 3.5}))
    named = list(lanes)[:: math.ceil(len(lanes) / 32)]
    axis = {"tickvals": [lanes[name] for name in named], "ticktext": [hover(name) for name in named]}
    layout = {"xaxis": titled_axis("step"), "yaxis": axis | {"autorange": "reversed", "showgrid": False}}
    return Chart("Who took whose weights", data, layout | {"showlegend": True}, 140 + 18 * len(named))


def schedule(state: SweepState, scale: Scale) -> Chart:
    """One key's value over time, in every trial and along the winner's line."""

    def stairs(history: list[tuple[Trial, Evaluation]]) -> list[Mark]:
        points: list[Mark] = []
        for trial, evaluation in history:
            segment = trial.segments[evaluation.segment]
            value = segment.params.get(scale.key)
            words = hover(f"{trial.id}: {scale.label(value)}")
            start = max(points[-1][0] if points else 0, segment.step)
            points += [(step, scale.position(value), words, trial.id) for step in (start, evaluation.step)]
        return [*points, _GAP]

    others = [p for trial in state.trials for p in stairs([(trial, e) for e in trial.curve])]
    data = [scatter("trials", others, "lines", line={"color": COLOURS["stopped"], "width": 1})]
    if winner := state.winner():
        line, path = {"color": COLOURS["winner"], "width": 3}, stairs(ancestry(state, winner))
        data.append(scatter("winner's line", path, "lines", line=line))
    return Chart(
        f"{scale.key} over time", data, {"xaxis": titled_axis("step"), "yaxis": drawing.key_axis(scale)}
    )
