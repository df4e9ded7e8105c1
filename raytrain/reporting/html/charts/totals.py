"""Charts that sum a sweep up: the confirmation, trade-offs, post-hoc averages, and where the time went."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from raytrain.formatting import duration, number
from raytrain.reporting.html.charts.drawing import (
    COLOURS,
    MANY_TRIALS,
    SERIES,
    Chart,
    ObjectiveAxis,
    escaped,
    hover,
    role_name,
    roles,
    scatter,
    time_unit,
    titled_axis,
    vertical_line,
)
from raytrain.reporting.sizes import size_name
from raytrain.reporting.status import trial_status
from raytrain.reporting.verdict import contender_name
from raytrain.state.findings import Confirmation, Refinement
from raytrain.state.objective import Objective
from raytrain.state.sweep_state import SweepState


def fresh_seeds(state: SweepState, confirmation: Confirmation) -> Chart:
    role, data, names = roles(state), [], []
    for row, contender in enumerate(confirmation.contenders):
        name, own = contender_name(confirmation, contender), role[contender.trial_id]
        names.append(escaped(f"{name} ({own})" if own in ("winner", "baseline") else name))
        runs = [
            (objective, row, hover(f"{name}, seed {seed}: {number(objective)}"), contender.trial_id)
            for seed, objective in zip(confirmation.seeds, contender.objectives, strict=True)
        ]
        colour = COLOURS[own]
        data.append(scatter(name, runs, "markers", marker={"color": colour, "size": 9, "opacity": 0.65}))
        mean = [(contender.mean, row, hover(f"{name}, mean: {number(contender.mean)}"))]
        bar = {"symbol": "line-ns", "size": 18, "line": {"color": colour, "width": 2.5}}
        data.append(scatter(name, mean, "markers", marker=bar))
    rows = {"tickvals": list(range(len(names))), "ticktext": names, "range": [len(names) - 0.5, -0.5]}
    layout = {"xaxis": titled_axis(state.spec.objective.metric, exponentformat="e"), "yaxis": rows}
    return Chart("", data, layout, 70 + 36 * len(names))


def trade_off(state: SweepState, other: str) -> Chart:
    """The first objective against another metric that the sweep has a goal or a limit for."""
    objective, role, front = state.spec.objective, roles(state), state.pareto_front()
    ranked, limits = state.ranking(), [each for each in objective.constraints if each.metric == other]
    values = {
        trial.id: (value, trial.best.objective)
        for trial in state.at_size()
        if trial.best and trial.objective is not None and (value := trial.best.metrics.get(other)) is not None
    }
    goals = [each for each in objective.others if each.metric == other]
    goal = goals[0] if goals else Objective(other, "min" if "<" in limits[0].relation else "max")
    # The axes go by the trials that can win. The front weighs as much as all of them, to give it room.
    able = [values[t.id] for t in ranked if t.id in values and not state.is_provisional(t)] or [
        *values.values()
    ]
    weighted = able + [values[t.id] for t in front if t.id in values] * (len(able) // (len(front) or 1))
    kept = [values[trial.id] for trial in ranked[:1] if trial.id in values]
    across = ObjectiveAxis(
        goal, (x for x, _ in weighted), [*(x for x, _ in kept), *(c.limit for c in limits)]
    )
    up = ObjectiveAxis(objective, (y for _, y in weighted), (y for _, y in kept))
    points, symbols, has_met = {}, {}, {trial.id for trial in ranked}
    for trial in filter(lambda trial: trial.id in values, state.trials):
        x, y = values[trial.id]
        label = hover(
            f"{trial.id}, {trial_status(state, trial)}",
            f"{objective.metric} {number(y)}",
            f"{other} {number(x)}",
        )
        points[trial.id] = across.clip(x), up.clip(y), label, trial.id
        shape = "circle" if points[trial.id][:2] == (x, y) else "triangle-up"
        symbols[trial.id] = shape if trial.id in has_met else f"{shape}-open"
    data = []
    if front:
        rings = {"symbol": "circle-open", "size": 16, "color": COLOURS["winner"]}
        mode = "markers+text+lines" if objective.others == goals else "markers+text"
        line = {"color": COLOURS["winner"], "width": 1, "shape": "vh"}
        marks = [points[trial.id] for trial in front if trial.id in points]
        labels = {"text": _spaced_labels(marks, across, up), "textposition": "top right", "cliponaxis": False}
        data.append(scatter("Pareto front", marks, mode, marker=rings, line=line, **labels))
    for name, colour in COLOURS.items():
        if own := [trial_id for trial_id in points if role[trial_id] == name]:
            size = 9 if len(points) < MANY_TRIALS or name in ("winner", "baseline") else 5
            marker = {"color": colour, "size": size, "symbol": [symbols[trial_id] for trial_id in own]}
            data.append(
                scatter(role_name(state, name), map(points.__getitem__, own), "markers", marker=marker)
            )
    shapes = [vertical_line(each.limit) for each in limits]
    layout = {"xaxis": across.layout(), "yaxis": up.layout(), "shapes": shapes, "showlegend": True}
    return Chart("", data, layout, 380)


def _spaced_labels(
    marks: Sequence[tuple[float, float, str, str]], across: ObjectiveAxis, up: ObjectiveAxis
) -> list[str]:
    """A trial's id is left out where it would cover an earlier one on a phone."""
    places, labels = list[tuple[float, float]](), []
    for x, y, _, trial_id in marks:
        here = across.share(x), up.share(y)
        is_free = all(abs(here[0] - a) > 0.13 or abs(here[1] - b) > 0.06 for a, b in places)
        places += [here] * is_free
        labels.append(trial_id if is_free else "")
    return labels


def post_hoc(state: SweepState, refinement: Refinement) -> Chart:
    metric, averages = state.spec.objective.metric, sorted(refinement.averages, key=lambda each: each.width)
    points = [
        (
            a.width,
            a.val[metric],
            hover(a.weights, f"{metric} {number(a.val[metric])}", f"residual {a.residual:.1%}"),
        )
        for a in averages
    ]
    best = refinement.best(state.spec.objective)
    marker = {
        "size": 9,
        "color": [COLOURS["winner" if a is best else "completed"] for a in averages],
        "symbol": ["circle-open" if a.is_rough else "circle" if a.residual else "square" for a in averages],
    }
    line = {"color": COLOURS["stopped"], "width": 1}
    axes = {
        "xaxis": titled_axis("width of the average, as a share of the run (sigma_rel)"),
        "yaxis": titled_axis(metric),
    }
    return Chart("", [scatter("averages", points, "markers+lines", marker=marker, line=line)], axes, 320)


def time_spent(state: SweepState) -> Chart:
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    counts: Counter[str] = Counter()
    for trial in state.trials + state.seed_runs:
        group: str = "confirming" if trial.source_trial else trial_status(state, trial)
        group = group if trial.proxy is None else size_name(trial.proxy)
        counts[group] += 1
        for timer, spent in trial.seconds.items():
            seconds[timer][group] += spent
    totals = {timer: sum(by_group.values()) for timer, by_group in seconds.items()}
    total = sum(totals.values())
    unit, divisor = time_unit(total)
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": escaped(f"{timer} {totals[timer] / total:.0%}"),
            "y": [f"{group} ({count})" for group, count in counts.items()],
            "x": [seconds[timer][group] / divisor for group in counts],
            "hovertext": [hover(f"{timer}: {duration(seconds[timer][group])}") for group in counts],
            "hoverinfo": "text",
            "marker": {"color": SERIES[index % len(SERIES)]},
        }
        for index, timer in enumerate(sorted(totals, key=lambda timer: -totals[timer]))
        if totals[timer]
    ]
    axes = {"xaxis": titled_axis(f"worker time in {unit}"), "yaxis": {"autorange": "reversed"}}
    layout = axes | {"barmode": "stack", "showlegend": True, "legend": {"traceorder": "normal"}}
    return Chart("", data, layout, 110 + 36 * len(counts))
