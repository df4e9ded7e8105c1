"""Charts that sum a sweep up: the confirmation, trade-offs, post-hoc averages, and where the time went."""

from collections import Counter, defaultdict

from raytrain.formatting import counted, duration, number
from raytrain.reporting.html.charts.drawing import (
    COLOURS,
    MANY_TRIALS,
    SERIES,
    Chart,
    escaped,
    hover,
    roles,
    scatter,
    time_unit,
    titled_axis,
    vertical_line,
)
from raytrain.reporting.status import trial_status
from raytrain.reporting.verdict import contender_name
from raytrain.state.findings import Confirmation, Refinement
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
    ranked, points = {trial.id for trial in state.ranking()}, {}
    for trial in state.trials:
        if trial.best and trial.objective is not None:
            value = trial.best.metrics.get(other)
            label = hover(
                f"{trial.id}, {trial_status(state, trial)}",
                f"{objective.metric} {number(trial.objective)}",
                f"{other} {number(value)}",
            )
            points[trial.id] = value, trial.objective, label, trial.id
    data = []
    for name, colour in COLOURS.items():
        if own := [trial_id for trial_id in points if role[trial_id] == name]:
            symbols = ["circle" if trial_id in ranked else "circle-open" for trial_id in own]
            marker = {"color": colour, "size": 9 if len(points) < MANY_TRIALS else 5, "symbol": symbols}
            data.append(scatter(name, map(points.__getitem__, own), "markers", marker=marker))
    if front:
        rings = {"symbol": "circle-open", "size": 16, "color": COLOURS["winner"]}
        mode = "markers+lines" if [each.metric for each in objective.others] == [other] else "markers"
        line = {"color": COLOURS["winner"], "width": 1, "shape": "vh"}
        data.insert(
            0, scatter("front", [points[trial.id][:3] for trial in front], mode, marker=rings, line=line)
        )
    limits = [vertical_line(each.limit) for each in objective.constraints if each.metric == other]
    return Chart(
        "", data, {"xaxis": titled_axis(other), "yaxis": titled_axis(objective.metric), "shapes": limits}, 340
    )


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
        group = "confirming" if trial.source_trial else trial_status(state, trial)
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
            "y": [f"{group} ({counted(count, 'run')})" for group, count in counts.items()],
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
