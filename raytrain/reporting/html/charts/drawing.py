"""What the charts share. A chart is Plotly's plain JSON, since its Python classes take seconds to load."""

import html
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import cycle, zip_longest
from typing import Any

import numpy as np

from raytrain.formatting import number, setting
from raytrain.reporting.scales import Scale
from raytrain.reporting.sizes import size_order
from raytrain.reporting.status import trial_status
from raytrain.state.objective import Objective
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import RAW, Evaluation, Trial

Json = dict[str, Any]
# A mark has x, y, a hover text, and maybe the trial that a click chooses. One without x and y breaks a line.
Mark = tuple[Any, Any, str | None] | tuple[Any, Any, str | None, str]

# Roles are drawn in this order, so the winner lies on top. A CSS variable follows the light or dark theme.
COLOURS = {
    "stopped": "#949fae",
    "failed": "#c2506e",
    "diverged": "#e0443e",
    "paused": "#2a9d8f",
    "running": "#9467bd",
    "completed": "#3b7dd8",
    "baseline": "--text",
    "winner": "#e88a00",
}
SERIES = ["#3b7dd8", "#2a9d8f", "#9467bd", "#d1608f", "#7a9a01", "#8c564b", "#17becf", "#a3acb9"]
# From this many trials on, marks are smaller, and only some lines are drawn.
MANY_TRIALS, _LEADERS, _SAMPLED = 60, 10, 20
_LABEL_LENGTH, _HOVER_LENGTH, _HOVER_VALUES = 28, 80, 6
_LOG_RATIO, _MAX_DECADES = 5, 4


@dataclass(frozen=True)
class Chart:
    """Plotly's data and layout, with a title and a height in pixels."""

    title: str
    data: list[Json]
    layout: Json
    height: int = 300


def escaped(value: str, length: int = _HOVER_LENGTH) -> str:
    """Shorten and escape a user's words, since Plotly reads tags and entities in labels."""
    return html.escape(value if len(value) <= length else f"{value[: length - 1]}…", quote=False)


def hover(*lines: str, values: Mapping[str, Any] | None = None) -> str:
    """Values are listed only if they are few, since a long hover text would hide the chart."""
    shown = values if values and len(values) <= _HOVER_VALUES else {}
    settings = [f"{key} = {setting(value)}" for key, value in shown.items() if value is not None]
    return "<br>".join(map(escaped, [*lines, *settings]))


def best_first(state: SweepState) -> list[Trial]:
    """Sort every trial within its size, including those that the ranking leaves out."""
    objective = state.spec.objective
    return sorted(
        state.trials,
        key=lambda t: (size_order(t), t.objective is None, state.is_provisional(t), t.rank_key(objective)),
    )


def drawn_trial_ids(state: SweepState, proxy: int | None = None) -> set[str]:
    """The trials whose lines are drawn: the best, those that run, and an even sample of the others."""
    ordered = [trial for trial in best_first(state) if trial.proxy == proxy]
    if len(ordered) < MANY_TRIALS:
        return {trial.id for trial in ordered}
    running = [trial for trial in ordered if trial.id in state.in_training][-_SAMPLED:]
    sample = ordered[_LEADERS :: math.ceil(len(ordered) / _SAMPLED)]
    return {
        trial.id
        for trial in [*ordered[:_LEADERS], *sample, *running, state.baseline, state.winner()]
        if trial and trial.proxy == proxy
    }


def roles(state: SweepState, with_winner: bool = True) -> dict[str, str]:
    """Each trial's key in `COLOURS`."""
    role = {t.id: "baseline" if t.is_baseline else trial_status(state, t) for t in state.trials}
    winner = state.winner() if with_winner else None
    return role | {winner.id: "winner"} if winner else role


def role_name(state: SweepState, role: str) -> str:
    return "leader" if role == "winner" and not state.has_ended else role


def weight_set_lines(evaluations: Iterable[Evaluation]) -> dict[str, Json]:
    """The style of each weight set's line."""
    names, colours = dict.fromkeys(name for e in evaluations for name in e.scores), cycle(SERIES)
    beside_averages = {"color": "#7d8898", "dash": "dot"}
    return {
        name: beside_averages if name == RAW and len(names) > 1 else {"color": next(colours)}
        for name in names
    }


def score_text(evaluation: Evaluation) -> str:
    return number(evaluation.objective) + (f" ({evaluation.weights})" if len(evaluation.scores) > 1 else "")


def scatter(name: str, points: Iterable[Mark], mode: str, **style: Any) -> Json:
    x, y, hovers, *trials = [list(column) for column in zip_longest(*points)] or ([], [], [])
    trace = {"type": "scatter", "name": escaped(name), "mode": mode, "x": _rounded(x), "y": _rounded(y)}
    return (
        trace
        | {"hovertext": hovers, "hoverinfo": "text"}
        | ({"customdata": trials[0]} if trials else {})
        | style
    )


def _rounded(values: list[Any]) -> list[Any]:
    return [float(f"{value:.7g}") if isinstance(value, float) else value for value in values]


def time_unit(seconds: float) -> tuple[str, int]:
    return ("hours", 3600) if seconds > 7200 else ("minutes", 60) if seconds > 600 else ("seconds", 1)


def titled_axis(title: str, **more: Any) -> Json:
    return {"title": {"text": escaped(title)}} | more


def vertical_line(x: float) -> Json:
    dotted = {"color": "#8b95a5", "width": 1.2, "dash": "dot"}
    return {
        "type": "line",
        "x0": x,
        "x1": x,
        "y0": 0,
        "y1": 1,
        "yref": "paper",
        "line": dotted,
        "layer": "below",
    }


def key_axis(scale: Scale) -> Json:
    ticks = scale.ticks()
    positions = [*ticks, *([0, 1] if scale.numbers else [])]
    labels = [escaped(label, _LABEL_LENGTH) for label in ticks.values()]
    return titled_axis(
        scale.key, range=[min(positions) - 0.08, max(positions) + 0.08], tickvals=list(ticks), ticktext=labels
    )


class ObjectiveAxis:
    """Limits that always hold the best value, and leave out the far worse ones."""

    def __init__(
        self, objective: Objective, values: Iterable[float | None], kept: Iterable[float] = ()
    ) -> None:
        self._objective = objective
        known = np.array([value for value in values if value is not None] or [0.0], float)
        kept = list(kept)
        can_be_log = objective.mode == "min" and min([known.min(), *kept]) > 0
        costs = np.log10(known) if can_be_log else known * objective.cost(1.0)
        lower, upper = np.quantile(costs, [0.25, 0.75], method="lower")
        fence = upper + 3 * (upper - lower) if upper > lower else math.inf
        inside = known[costs <= min(fence, lower + _MAX_DECADES if can_be_log else math.inf)]
        self.low, self.high = float(min([inside.min(), *kept])), float(max([inside.max(), *kept]))
        self.is_log = bool(can_be_log and self.high > _LOG_RATIO * self.low)

    def transform(self, value: float) -> float:
        return math.log10(value) if self.is_log else value

    def clip(self, value: float | None) -> float:
        """Put a missing or far worse value just beyond the worst one that is shown."""
        cost = self._objective.cost
        if value is not None and cost(value) <= max(cost(self.low), cost(self.high)):
            return value
        low, high = self._padded(0.07)
        edge = high if self._objective.mode == "min" else low
        return 10**edge if self.is_log else edge

    def layout(self) -> Json:
        # The page chooses the ticks, since the reader can zoom.
        kind = {"type": "log"} if self.is_log else {}
        return titled_axis(self._objective.metric, tickformat="~g", range=self._padded(0.12), **kind)

    def share(self, value: float) -> float:
        """How far along the axis a value lies."""
        low, high = self._padded(0.12)
        return (self.transform(value) - low) / (high - low)

    def _padded(self, share: float) -> list[float]:
        low, high = self.transform(self.low), self.transform(self.high)
        margin = share * (high - low or abs(high) or 1)
        return [low - margin, high + margin]
