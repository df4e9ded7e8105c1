"""What a sweep takes from an earlier one: its trials' values, and how their curves ranked."""

import numpy as np

from raytrain.errors import require
from raytrain.search.curve_model.curves import Curve, Rows, most_telling, scored
from raytrain.search.curve_model.lengths import Lengths
from raytrain.state.objective import Objective
from raytrain.state.spec import WarmStart
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial


def stored_curves(trials: list[Trial], objective: Objective) -> tuple[dict[str, Curve], Lengths]:
    """Each trial's curve by its id, and the lengths that the completed ones show."""
    curves, lengths = {}, Lengths(0)
    for trial in trials:
        curve = curves[trial.id] = Curve()
        # A stopped script's `curve` has a gap before its last report, and its `evaluations` have none.
        for evaluation in trial.evaluations:
            curve.add(evaluation, objective)
        curve.end(trial.status, is_clone=len(trial.segments) > 1)
        lengths.add(trial.id, trial.segments[0].params)
        lengths.learn(trial.id, curve.reached if curve.is_complete else 0)
    return curves, lengths


def warm_start_from(state: SweepState, folder: str) -> WarmStart:
    objective = state.spec.objective
    # A sweep that was cut short may have ranked trials only as a proxy.
    sizes = (state.at_size(proxy) for proxy in [None, *reversed(range(len(state.spec.proxies)))])
    ranked = next((trials for trials in sizes if sum(bool(t.evaluations) for t in trials) > 1), [])
    curves, lengths = stored_curves(ranked, objective)
    length = max((curve.reached for curve in curves.values()), default=0)
    if not any(curve.is_complete for curve in curves.values()) and length:
        lengths = Lengths(length)
    rows: Rows = {name: curve.rows(lengths[name], objective) for name, curve in curves.items()}
    rows = most_telling({name: own for name, own in rows.items() if own})
    require(
        length and len(rows) > 1,
        f"warm_start needs a sweep with 2 or more scored trials, but {folder} is none",
    )
    known = {trial.id: state.swept_values_of(trial.segments[0]) for trial in state.trials if trial.id in rows}
    owners, times, scores = scored(rows)
    columns = owners.tolist(), np.round(times, 4).tolist(), np.round(scores, 4).tolist()
    return WarmStart(folder, [known[name] for name in rows], list(zip(*columns, strict=True)))
