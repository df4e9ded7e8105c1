"""Charts of the objective against the swept keys, among trials that trained equally long."""

from raytrain.config.schema import DECAY
from raytrain.formatting import counted, number
from raytrain.reporting.equal_training import Comparison, Point, has_clones, starting_values
from raytrain.reporting.html.charts import drawing
from raytrain.reporting.html.charts.drawing import (
    COLOURS,
    MANY_TRIALS,
    Chart,
    Json,
    Mark,
    escaped,
    hover,
    key_axis,
    scatter,
)
from raytrain.reporting.scales import Scale
from raytrain.reporting.sizes import at_size
from raytrain.search.curve_model.ranges import GoodRange, ranks
from raytrain.state.spec import Axis
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import set_decay

# The shades run from the worst to the best, and all show on both a light and a dark page.
_SHADES = ["#e3c84f", "#9cc576", "#45b3a5", "#2f8fd0", "#4053e8"]
_SHAPES = {"winner": ("star", 15), "baseline": ("diamond", 10)}


def heading(state: SweepState, comparison: Comparison) -> str:
    text = f"{at_size(state, comparison.proxy)}, {comparison.when}" if state.spec.proxies else comparison.when
    return f"{text[0].upper()}{text[1:]}: {counted(len(comparison.scored), 'trial')}"


def against_keys(
    state: SweepState, comparison: Comparison, scales: list[Scale], ranges: dict[str, GoodRange]
) -> list[Chart]:
    # A population has no star for its winner, since a clone did not win with the values that it began with.
    role, values = drawing.roles(state, not has_clones(state)), starting_values(state)
    dot = ("circle", 4 if len(comparison.points) >= MANY_TRIALS else 9)
    kept = [p.evaluation.objective for p in comparison.points if p.evaluation and p.trial.is_baseline]
    axis = drawing.ObjectiveAxis(state.spec.objective, (point.objective for point in comparison.points), kept)
    outwards = "triangle-up" if state.spec.objective.mode == "min" else "triangle-down"
    compared = {point.trial.id for point in comparison.points}
    failed = [
        Point(t, values[t.id], None)
        for t in state.at_size(comparison.proxy)
        if t.status == "failed" and t.id not in compared
    ]
    # Points are grouped by role and symbol, since each such pair is one trace.
    groups: dict[tuple[str, str], list[tuple[Point, float, str]]] = {}
    for point in sorted(comparison.points + failed, key=lambda p: list(COLOURS).index(role[p.trial.id])):
        height, shape = axis.clip(point.objective), _SHAPES.get(role[point.trial.id], dot)[0]
        symbol = "x" if point.trial.failure else shape if height == point.objective else outwards
        words = _hover_text(point, with_values=len(comparison.points) < MANY_TRIALS)
        groups.setdefault((role[point.trial.id], symbol), []).append((point, height, words))

    def chart(scale: Scale) -> Chart:
        data = []
        for (name, symbol), points in groups.items():
            marks = [
                (round(scale.position(p.values[scale.key]), 4), y, words, p.trial.id)
                for p, y, words in points
            ]
            marker = {"color": COLOURS[name], "symbol": symbol, "size": _SHAPES.get(name, dot)[1]}
            data.append(scatter(name, marks, "markers", marker=marker))
        layout = {"xaxis": key_axis(scale), "yaxis": axis.layout() | {"visible": bool(comparison.scored)}}
        return Chart("", data, layout | {"shapes": _bands(scale, ranges.get(scale.key))}, 260)

    return list(map(chart, scales))


def _bands(scale: Scale, good: GoodRange | None) -> list[Json]:
    if not good or good.is_everything:
        return []
    spans = [(value, value) for value in good.options] + ([good.ends] if good.ends else [])
    band = {"type": "rect", "y0": 0, "y1": 1, "yref": "paper", "layer": "below", "line": {"width": 0}}
    band |= {"fillcolor": "rgba(42,157,143,0.16)"}
    return [band | {"x0": scale.position(a) - 0.02, "x1": scale.position(b) + 0.02} for a, b in spans]


def _hover_text(point: Point, with_values: bool = True) -> str:
    score = drawing.score_text(point.evaluation) if point.evaluation else point.trial.status
    return hover(f"{point.trial.id}: {score}", values=point.values if with_values else None)


def learning_rate_and_decay(state: SweepState, comparison: Comparison, rate: Scale) -> Chart | None:
    """A trial's weight sets make one column. Without an EMA there is no chart."""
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
    scale, marks, best = Scale(DECAY, Axis(""), decays), list[Mark](), list[Mark]()
    for point, decay, score, is_best in cells:
        words = hover(f"{point.trial.id}, decay {scale.label(decay)}: {number(score)}")
        marks.append((rate.position(point.values[rate.key]), scale.position(decay), words, point.trial.id))
        best += marks[-1:] if is_best else []
    size = 6 if len(comparison.points) >= MANY_TRIALS else 15
    marker = _shaded(state, [score for _, _, score, _ in cells]) | {"size": size, "symbol": "square"}
    dot = {"size": size / 2.5, "color": "white", "line": {"color": "black", "width": size / 15}}
    data = [scatter("", marks, "markers", marker=marker), scatter("", best, "markers", marker=dot)]
    if lost := [point for point in comparison.points if not point.evaluation]:
        crosses = [
            (rate.position(p.values[rate.key]), scale.position(decays[0]), _hover_text(p), p.trial.id)
            for p in lost
        ]
        marker = {"symbol": "x", "color": COLOURS["diverged"], "size": size / 1.5}
        data.append(scatter("", crosses, "markers", marker=marker))
    return Chart(heading(state, comparison), data, {"xaxis": key_axis(rate), "yaxis": key_axis(scale)}, 320)


def _shaded(state: SweepState, scores: list[float]) -> Json:
    """Colours go by rank, so the good trials can be told apart however bad the worst are."""
    objective = state.spec.objective
    ordered = sorted(scores, key=objective.cost, reverse=True)
    shares = [0, 0.25, 0.5, 0.75, 1]
    labels = [number(ordered[round(share * (len(ordered) - 1))], 4) for share in shares]
    bar: Json = {"tickvals": shares, "ticktext": labels, "thickness": 10, "outlinewidth": 0}
    bar["title"] = {"text": escaped(objective.metric), "side": "right"}
    colours = ranks([-objective.cost(score) for score in scores]).round(4).tolist()
    return {
        "color": colours,
        "colorscale": list(zip(shares, _SHADES, strict=True)),
        "cmin": 0,
        "cmax": 1,
        "colorbar": bar,
    }


def parallel_coordinates(state: SweepState, comparison: Comparison, scales: list[Scale]) -> Chart:
    """The axes lie one below the other, so that they fit a narrow screen."""
    objective, drawn = state.spec.objective, drawing.drawn_trial_ids(state, comparison.proxy)
    points = sorted(comparison.scored, key=lambda point: -objective.cost(point.objective))
    spans = [key_axis(scale)["range"] for scale in scales]

    def across(row: int, place: float) -> float:
        return round((place - spans[row][0]) / (spans[row][1] - spans[row][0]), 4)

    lines: dict[str | None, list[Mark]] = {shade: [] for shade in [None, *_SHADES, COLOURS["winner"]]}
    role = drawing.roles(state, not has_clones(state))
    for point, rank in zip(
        points, ranks([-objective.cost(p.objective) for p in points]).tolist(), strict=True
    ):
        positions = [
            0.07 + 0.86 * rank,
            *(across(n, s.position(point.values[s.key])) for n, s in enumerate(scales)),
        ]
        shade = _SHADES[round(rank * (len(_SHADES) - 1))] if point.trial.id in drawn else None
        shade = COLOURS["winner"] if role[point.trial.id] == "winner" else shade
        words = _hover_text(point, with_values=False)
        lines[shade] += [
            *((x, row, words, point.trial.id) for row, x in enumerate(positions)),
            (None, None, None),
        ]
    data = [
        scatter(
            "",
            marks,
            "lines+markers",
            line={"color": shade, "width": 3 if shade == COLOURS["winner"] else 1.3},
            marker={"size": 5},
            visible=bool(shade),
        )
        for shade, marks in lines.items()
        if marks
    ]
    shares = (0, 0.5, 1)
    ticks = [(0.07 + 0.86 * s, 0, number(points[round(s * (len(points) - 1))].objective)) for s in shares]
    ticks += [
        (across(n, x), n + 1, escaped(label, 16))
        for n, s in enumerate(scales)
        for x, label in s.ticks().items()
    ]
    names = [f"{objective.metric}, by rank", *(scale.key for scale in scales)]
    label: Json = {"showarrow": False, "bgcolor": "--card", "opacity": 0.9}
    notes = [
        label | {"x": x, "y": y, "text": words, "yanchor": "top", "yshift": -4, "font": {"size": 11}}
        for x, y, words in ticks
    ]
    notes += [
        label
        | {"x": 0, "y": row, "text": escaped(name, 48), "xanchor": "left", "yanchor": "bottom", "yshift": 4}
        for row, name in enumerate(names)
    ]
    xaxis = {"visible": False, "range": [0, 1], "fixedrange": True}
    yaxis = {"range": [len(names) - 0.6, -0.4], "tickvals": list(range(len(names))), "showticklabels": False}
    layout = {
        "xaxis": xaxis,
        "yaxis": yaxis | {"fixedrange": True, "gridcolor": "#8b95a5"},
        "annotations": notes,
    }
    return Chart(heading(state, comparison), data, layout, 20 + 78 * len(names))
