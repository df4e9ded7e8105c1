"""Charts that sum a sweep up: the confirmation, and where the time went."""

from collections import Counter, defaultdict

from raytrain.formatting import counted, duration, number
from raytrain.reporting.html.charts.drawing import COLOURS, SERIES, Chart, hover, roles, scatter, text, titled
from raytrain.state.sweep_state import Confirmation, SweepState
from raytrain.state.tables import shown_status


def fresh_seeds(state: SweepState, confirmation: Confirmation) -> Chart:
    role, data, names = roles(state), [], []
    for row, contender in enumerate(confirmation.contenders):
        name = contender.trial_id
        names.append(text(f"{name} ({role[name]})" if role[name] in ("winner", "baseline") else name))
        runs = [
            (objective, row, hover(f"{name}, seed {seed}: {number(objective)}"))
            for seed, objective in zip(confirmation.seeds, contender.objectives, strict=True)
        ]
        colour = COLOURS[role[name]]
        data.append(scatter(name, runs, "markers", marker={"color": colour, "size": 9, "opacity": 0.65}))
        mean = [(contender.mean, row, hover(f"{name}, mean: {number(contender.mean)}"))]
        bar = {"symbol": "line-ns", "size": 18, "line": {"color": colour, "width": 2.5}}
        data.append(scatter(name, mean, "markers", marker=bar))
    rows = {"tickvals": list(range(len(names))), "ticktext": names, "range": [len(names) - 0.5, -0.5]}
    layout = {"xaxis": titled(state.spec.objective.metric, exponentformat="e"), "yaxis": rows}
    return Chart("", data, layout, 70 + 36 * len(names))


def time_spent(state: SweepState) -> Chart:
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    counts: Counter[str] = Counter()
    for trial in state.trials + state.seed_runs:
        group = "confirming" if trial.source_trial else shown_status(state, trial)
        counts[group] += 1
        for timer, spent in trial.seconds.items():
            seconds[timer][group] += spent
    totals = {timer: sum(by_group.values()) for timer, by_group in seconds.items()}
    total = sum(totals.values())
    unit, divisor = ("hours", 3600) if total > 7200 else ("minutes", 60) if total > 600 else ("seconds", 1)
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": text(f"{timer} {totals[timer] / total:.0%}"),
            "y": [f"{group} ({counted(count, 'run')})" for group, count in counts.items()],
            "x": [seconds[timer][group] / divisor for group in counts],
            "hovertext": [hover(f"{timer}: {duration(seconds[timer][group])}") for group in counts],
            "hoverinfo": "text",
            "marker": {"color": SERIES[index % len(SERIES)]},
        }
        for index, timer in enumerate(sorted(totals, key=lambda timer: -totals[timer]))
        if totals[timer]
    ]
    axes = {"xaxis": titled(f"worker time in {unit}"), "yaxis": {"autorange": "reversed"}}
    layout = axes | {"barmode": "stack", "showlegend": True, "legend": {"traceorder": "normal"}}
    return Chart("", data, layout, 110 + 36 * len(counts))
