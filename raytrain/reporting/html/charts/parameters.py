"""Charts of the objective against the swept keys, among trials that trained equally long."""

from raytrain.config.schema import DECAY
from raytrain.formatting import counted, number
from raytrain.reporting.comparisons import Comparison, Point, has_clones
from raytrain.reporting.html.charts import drawing
from raytrain.reporting.html.charts.drawing import COLOURS, CROWD, Chart, Json, hover, key_axis, scatter, text
from raytrain.reporting.scales import Scale
from raytrain.reporting.statistics import ranks
from raytrain.state.sweep_state import Axis, SweepState
from raytrain.state.trial import set_decay

# From the worst to the best.
_SHADES = [[0, "#e3c84f"], [0.25, "#8cc084"], [0.5, "#35a3b5"], [0.75, "#2468b2"], [1, "#14246e"]]


def heading(comparison: Comparison) -> str:
    return f"{comparison.when.capitalize()}: {counted(len(comparison.scored), 'trial')}"


def against_key(state: SweepState, comparison: Comparison, scale: Scale) -> Chart:
    # A clone did not win with the values that it began with.
    role = drawing.roles(state, not has_clones(state))
    dot = ("circle", 4 if len(comparison.points) >= CROWD else 9)
    kept = [p.evaluation.objective for p in comparison.points if p.evaluation and p.trial.is_baseline]
    axis = drawing.ObjectiveAxis(state, (point.objective for point in comparison.points), kept)
    outwards = "triangle-up" if state.spec.objective.mode == "min" else "triangle-down"
    data = []
    for name, colour in COLOURS.items():
        shape, size = {"winner": ("star", 15), "baseline": ("diamond", 10)}.get(name, dot)
        marks, symbols = [], []
        for point in comparison.points:
            if role[point.trial.id] == name:
                height = axis.clip(point.objective)
                marks.append((scale.place(point.values[scale.key]), height, _described(point)))
                symbols.append(shape if height == point.objective else outwards if point.evaluation else "x")
        if marks:
            marker = {"color": colour, "symbol": symbols, "size": size}
            data.append(scatter(name, marks, "markers", marker=marker))
    layout = {"xaxis": key_axis(scale), "yaxis": axis.layout() | {"visible": bool(comparison.scored)}}
    return Chart("", data, layout, 260)


def _described(point: Point) -> str:
    score = f"{number(point.objective)} ({point.evaluation.weights})" if point.evaluation else "diverged"
    return hover(f"{point.trial.id}: {score}", values=point.values)


def learning_rate_and_decay(state: SweepState, comparison: Comparison, rate: Scale) -> Chart | None:
    """Each trial scores all of its weight sets, which makes a column. None if there is no EMA."""
    metric = state.spec.objective.metric
    cells = [
        (point, set_decay(name), score, name == point.evaluation.weights)
        for point in comparison.points
        if point.evaluation
        for name, metrics in point.evaluation.scores.items()
        if (score := metrics.get(metric)) is not None
    ]
    decays = [decay for _, decay, _, _ in cells]
    if all(decay is None for decay in decays):
        return None
    scale, marks, best = Scale(DECAY, Axis(""), decays), [], []
    for point, decay, score, is_best in cells:
        words = hover(f"{point.trial.id}, decay {scale.label(decay)}: {number(score)}", values=point.values)
        marks.append((rate.place(point.values[rate.key]), scale.place(decay), words))
        best += marks[-1:] if is_best else []
    size = 6 if len(comparison.points) >= CROWD else 15
    marker = _shaded(state, [score for _, _, score, _ in cells]) | {"size": size, "symbol": "square"}
    dot = {"size": size / 2.5, "color": "white", "line": {"color": COLOURS["baseline"], "width": size / 15}}
    data = [scatter("", marks, "markers", marker=marker), scatter("", best, "markers", marker=dot)]
    if lost := [point for point in comparison.points if not point.evaluation]:
        crosses = [(rate.place(p.values[rate.key]), scale.place(decays[0]), _described(p)) for p in lost]
        marker = {"symbol": "x", "color": COLOURS["diverged"], "size": size / 1.5}
        data.append(scatter("", crosses, "markers", marker=marker))
    return Chart(heading(comparison), data, {"xaxis": key_axis(rate), "yaxis": key_axis(scale)}, 320)


def _shaded(state: SweepState, scores: list[float]) -> Json:
    """Colours go by rank, so the good trials can be told apart however bad the worst are."""
    objective = state.spec.objective
    ordered = sorted(scores, key=objective.cost, reverse=True)
    shares = [0, 0.25, 0.5, 0.75, 1]
    labels = [number(ordered[round(share * (len(ordered) - 1))], 4) for share in shares]
    bar: Json = {"tickvals": shares, "ticktext": labels, "thickness": 10, "outlinewidth": 0}
    bar["title"] = {"text": text(objective.metric), "side": "right"}
    colours = ranks([-objective.cost(score) for score in scores]).round(4).tolist()
    return {"color": colours, "colorscale": _SHADES, "cmin": 0, "cmax": 1, "colorbar": bar}


def parallel_coordinates(state: SweepState, comparison: Comparison, scales: dict[str, Scale]) -> Chart:
    objective = state.spec.objective
    points = comparison.scored
    dimensions = [
        {"label": text(key, 32), "values": [scale.place(point.values[key]) for point in points]}
        | {"range": key_axis(scale)["range"]}
        # These are the only labels that Plotly shows as they are.
        | drawing.ticks_of(scale, escape=False)
        for key, scale in scales.items()
    ]
    line = _shaded(state, [point.evaluation.objective for point in points if point.evaluation])
    bar = line.pop("colorbar")
    by_rank = {"label": text(f"{objective.metric}, by rank"), "values": line["color"], "range": [0, 1]}
    dimensions.append(by_rank | {"tickvals": bar["tickvals"], "ticktext": bar["ticktext"]})
    trace: Json = {"type": "parcoords", "dimensions": dimensions, "line": line, "tickfont": {"size": 11}}
    return Chart(heading(comparison), [trace], {"margin": {"l": 90, "r": 90, "t": 50, "b": 20}}, 360)


def importance_bars(comparison: Comparison, shares: dict[str, float]) -> Chart:
    rows, lengths = list(range(len(shares))), list(shares.values())
    trace: Json = {"type": "bar", "orientation": "h", "x": lengths, "y": rows, "hoverinfo": "skip"}
    trace |= {"text": [f"{share:.0%}" for share in lengths], "marker": {"color": COLOURS["completed"]}}
    xaxis = drawing.titled("share of the variance in rank", range=[0, 1], tickformat=".0%")
    yaxis = {"tickvals": rows, "ticktext": [text(key) for key in shares], "autorange": "reversed"}
    return Chart(heading(comparison), [trace], {"xaxis": xaxis, "yaxis": yaxis}, 80 + 32 * len(shares))
