"""The report's charts under their headings. A section with nothing to show is left out."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from raytrain.formatting import duration
from raytrain.reporting.equal_training import (
    Comparison,
    comparisons,
    has_clones,
    is_learning_rate,
    key_scales,
)
from raytrain.reporting.html.charts import curves, parameters, totals
from raytrain.reporting.html.charts.drawing import MANY_TRIALS, Chart, role_name
from raytrain.reporting.lessons import Lessons
from raytrain.reporting.scales import Scale
from raytrain.reporting.sizes import sizes_of
from raytrain.state.sweep_state import SweepState

# With more keys than this, they are sorted by their effect, and some charts show only the first.
_MANY_KEYS = 8


@dataclass(frozen=True)
class Section:
    """A part of the page. `name` is its HTML id."""

    name: str
    title: str
    note: str
    # Each row has a heading, and charts that stand side by side.
    rows: list[tuple[str, list[Chart]]] = field(default_factory=list)


def outcome_sections(state: SweepState) -> Iterator[Section]:
    if (confirmation := state.confirmation) and not confirmation.is_seedless:
        note = f"The best trials{' and the baseline' if state.baseline else ''}, trained again."
        note += " A dot is a seed, and a bar is their mean."
        yield Section("seeds", "Fresh seeds", note, [("", [totals.fresh_seeds(state, confirmation)])])
    if others := state.spec.objective.metrics[1:]:
        note = f"A dot is a {'full-size ' * bool(state.spec.proxies)}trial, and a triangle is off the chart."
        note += " Those in rings form the Pareto front." if state.spec.objective.others else ""
        note += " A hollow one misses a constraint." if state.spec.objective.constraints else ""
        yield Section("trade-offs", "Trade-offs", note, [("", [totals.trade_off(state, m) for m in others])])
    yield from _curves(state)
    if refinement := state.winners_refinement():
        note = f"The winner at step {refinement.snapshot.step}, with averages of many lengths."
        note += " A square was tracked, and a dot is rebuilt. A hollow dot fits its profile poorly."
        yield Section("post-hoc", "Post-hoc EMA", note, [("", [totals.post_hoc(state, refinement)])])


def key_sections(state: SweepState, lessons: Lessons) -> Iterator[Section]:
    scales = key_scales(state)
    compared = [each for proxy in reversed(sizes_of(state)) for each in comparisons(state, proxy)]
    if not compared and any(trial.status == "failed" for trial in state.trials):
        compared = [Comparison("with a score", [])]
    if scales and has_clones(state):
        note = "The worst trials take the weights of the best, and go on with changed values."
        schedules = [curves.schedule(state, scale) for scale in scales.values()]
        yield Section("lineage", "Lineage", note, [("", [curves.lineage(state)]), ("", schedules)])
    if scales and compared:
        if len(scales) > _MANY_KEYS:
            scales = {key: scales[key] for key in [*lessons.ranges, *scales]}
        yield from _parameters(state, compared, scales, lessons)
        widest = max(compared, key=lambda each: len(each.points))
        varied = [s for k, s in scales.items() if len({s.position(p.values[k]) for p in widest.points}) > 1]
        if len(varied) > 1 and len(widest.scored) > 1:
            yield _parallel(state, widest, varied)


def time_section(state: SweepState) -> Iterator[Section]:
    if total := sum(sum(trial.seconds.values()) for trial in state.trials + state.seed_runs):
        note = f"Workers were busy for {duration(total)} in all. Wall time: {duration(state.wall_seconds)}."
        full = [trial for trial in state.at_size() if trial.total_steps]
        if saved := sum(trial.total_steps - trial.step for trial in full if trial.status == "stopped"):
            share, where = (
                saved / sum(t.total_steps for t in full),
                " at full size" * bool(state.spec.proxies),
            )
            note += f" Stopping early saved {share:.0%} of the {state.spec.step_name}s{where}."
        yield Section("time", "Where the time went", note, [("", [totals.time_spent(state)])])


def _curves(state: SweepState) -> Iterator[Section]:
    if not any(trial.evaluations for trial in state.trials):
        return
    drawn = [proxy for proxy in reversed(sizes_of(state)) if any(t.evaluations for t in state.at_size(proxy))]
    charts, *smaller = ([curves.learning_curves(state, proxy)] for proxy in drawn)
    winner = state.winner()
    if winner and winner.best and len(winner.best.scores) > 1:
        charts.append(curves.weight_sets(state, winner))
    if state.spec.script:
        note = "A point is a report of the objective."
    else:
        note = "A point is the best of a trial's raw and averaged weights."
    note += f" A trial's score is the {state.spec.objective.score} of its points."
    if state.spec.average_over:
        note = f"A trial runs with {state.spec.averaged}, and a point is the mean of its runs so far."
        note += " Choose a trial to see each run."
    note += " Dotted lines are where the scheduler decides." if charts[0].layout["shapes"] else ""
    note += " Far worse values are off the chart: a double click shows them."
    yield Section("curves", "Learning curves", note, [("", row) for row in [charts, *smaller]])


def _parameters(
    state: SweepState, compared: list[Comparison], scales: dict[str, Scale], lessons: Lessons
) -> Iterator[Section]:
    if has_clones(state):
        note = "Compared before the first cloning, since a clone owes its score to its parent as well."
    else:
        note = "Each row compares trials that trained equally long, by their score then."
        note += " The star is the winner. Blue trials completed, green are paused, and grey were stopped."
    note += " The diamond is the baseline, a triangle is off the chart, and a cross diverged or failed."
    note += " Scores compare only within a row, but good values should agree." if state.spec.proxies else ""
    note += " The good range is shaded." if lessons.ranges else ""
    rows = [
        (
            parameters.heading(state, c),
            parameters.against_keys(state, c, list(scales.values()), lessons.ranges),
        )
        for c in compared
    ]
    yield Section("keys", "Score by key", note, rows)
    maps = []
    for key in filter(is_learning_rate, scales):
        for _, alike in groupby(compared, lambda each: each.proxy):
            charts = [parameters.learning_rate_and_decay(state, c, scales[key]) for c in alike]
            if drawn := [chart for chart in charts if chart]:
                maps.append(("", drawn))
    if maps:
        note = "A column is one trial, and the dot its best weights. Bluer is better; the shades go by rank."
        note += " Columns differ in the other parameters too." if len(scales) > 1 else ""
        yield Section("decay", "Learning rate and EMA decay", note, maps)


def _parallel(state: SweepState, comparison: Comparison, scales: list[Scale]) -> Section:
    note = "A line is a trial, and bluer is better."
    has_winner = not has_clones(state) and comparison.proxy is None
    note += f" The thick orange one is the {role_name(state, 'winner')}." if has_winner else ""
    note += f" These are {_MANY_KEYS} of the {len(scales)} parameters." if len(scales) > _MANY_KEYS else ""
    note += (
        " It shows the best trials, a sample of the others, and the chosen one."
        if len(state.at_size(comparison.proxy)) >= MANY_TRIALS
        else ""
    )
    chart = parameters.parallel_coordinates(state, comparison, scales[:_MANY_KEYS])
    return Section("parallel", "Parallel coordinates", note, [("", [chart])])
