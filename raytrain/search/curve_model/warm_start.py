"""What a sweep takes from an earlier one: its trials' values, and how their curves ranked."""

import numpy as np

from raytrain.errors import require
from raytrain.search.curve_model.curves import Curve, Rows, most_telling, rungs_for, scored
from raytrain.state.spec import WarmStart
from raytrain.state.sweep_state import SweepState


def warm_start_from(state: SweepState, folder: str) -> WarmStart:
    objective, curves = state.spec.objective, {}
    for trial in state.trials:
        curve = curves[trial.id] = Curve()
        for evaluation in trial.evaluations:
            curve.add(evaluation, objective)
        curve.end(trial.status, is_clone=len(trial.segments) > 1)
    completed = [curve.reached for curve in curves.values() if curve.is_complete]
    length = max(completed or [curve.reached for curve in curves.values()], default=0)
    rows: Rows = {name: curve.rows(rungs_for(length), length, objective) for name, curve in curves.items()}
    rows = most_telling({name: own for name, own in rows.items() if own})
    require(
        length and len(rows) > 1,
        f"warm_start needs a sweep with 2 or more scored trials, but {folder} is none",
    )
    known = {trial.id: state.swept_values_of(trial.segments[0]) for trial in state.trials if trial.id in rows}
    owners, times, scores = scored(rows)
    columns = owners.tolist(), np.round(times, 4).tolist(), np.round(scores, 4).tolist()
    return WarmStart(folder, [known[name] for name in rows], list(zip(*columns, strict=True)))
