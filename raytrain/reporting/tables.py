"""`trials.parquet`, `history.parquet` and `training.parquet`."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.config.schema import DECAY
from raytrain.errors import as_utf8
from raytrain.reporting.status import trial_status
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import HISTORY_COLUMNS, TIMERS, Trial, set_decay

FORMAT_VERSION = 1

_TRIAL_COLUMNS = {
    "trial_id": "string",
    "status": "string",
    "is_baseline": "bool",
    "proxy": "int64",
    "step": "int64",
    "objective": "double",
    "best_step": "int64",
    "ema_decay": "double",
    "nan_resets": "int64",
    "error": "string",
    "parameter_count": "int64",
    "seconds": "double",
    **{f"{timer}_seconds": "double" for timer in TIMERS},
    "items_per_second": "double",
    "peak_memory_bytes": "int64",
}
_TRAINING_COLUMNS = {"trial_id": "string", "step": "int64", "clones": "int64"}
_TRAINING_COLUMNS |= {"loss": "double", "effective_lr": "double", "grad_norm": "double"}
# A script may use these names itself, since raytrain knows neither its EMA nor its learning rate.
_OWN_TRIAL_COLUMNS = _TRIAL_COLUMNS.keys() - {"ema_decay"}
_OWN_HISTORY_COLUMNS = HISTORY_COLUMNS.keys() - {"lr", "effective_lr"}


def _without_clashes(values: dict[str, Any], taken: set[str], prefix: str) -> dict[str, Any]:
    """A script's key or metric gets the prefix if one of the table's own columns has its name."""
    return {f"{prefix}.{name}" if name in taken else name: value for name, value in values.items()}


def swept_values(state: SweepState, trial: Trial) -> dict[str, Any]:
    """The values at the trial's best evaluation, with those of keys that have since left the space."""
    values = state.swept_values_of(trial.best_segment) | trial.best_segment.params
    if state.spec.decays:
        values[DECAY] = _best_decay(trial)
    return values


def result_of(state: SweepState, trial: Trial) -> dict[str, Any]:
    """The columns that a trial's W&B run shows too."""
    return {
        "trial_id": trial.id,
        "status": trial_status(state, trial),
        "is_baseline": trial.is_baseline,
        "proxy": trial.proxy,
        "objective": trial.objective,
        "best_step": trial.best.step if trial.best else None,
        "ema_decay": _best_decay(trial),
        "nan_resets": sum(len(run.reset_steps) for run in trial.runs or [trial]),
        "error": trial.failure.message if trial.failure else None,
    }


def _compound_results(state: SweepState, trial: Trial, front: set[str]) -> dict[str, Any]:
    """The columns that constraints and further objectives add. `front` has the ids on the Pareto front."""
    objective = state.spec.objective
    metrics = trial.best.metrics if trial.best and trial.objective is not None else {}
    found: dict[str, Any] = {f"val.{name}": metrics.get(name) for name in objective.metrics[1:]}
    found |= {"meets_constraints": objective.is_met(metrics)} if objective.constraints else {}
    return found | ({"is_on_pareto_front": trial.id in front} if objective.others else {})


def _best_decay(trial: Trial) -> float | None:
    return set_decay(trial.best.weights) if trial.best else None


def _all_metrics(trial: Trial) -> dict[str, Any]:
    metrics = trial.best.metrics if trial.best and trial.objective is not None else {}
    return {f"val.{name}": value for name, value in metrics.items()}


def _trial_rows(state: SweepState, with_all_metrics: bool) -> list[dict[str, Any]]:
    rows, front = [], {trial.id for trial in state.pareto_front()}
    for trial in state.trials:
        training_seconds = trial.seconds.get("data", 0) + trial.seconds.get("compute", 0)
        effort = {
            "step": trial.step,
            "parameter_count": trial.parameter_count,
            "seconds": sum(trial.seconds.values()),
            **{f"{timer}_seconds": seconds for timer, seconds in trial.seconds.items()},
            "items_per_second": trial.items / training_seconds if training_seconds and trial.items else None,
            "peak_memory_bytes": trial.peak_memory_bytes,
        }
        rows.append(
            result_of(state, trial)
            | effort
            | (_all_metrics(trial) if with_all_metrics else {})
            | _compound_results(state, trial, front)
            | _without_clashes(swept_values(state, trial), _OWN_TRIAL_COLUMNS, "params")
        )
    return rows


def _runs(state: SweepState) -> list[Trial]:
    return [run for trial in state.trials for run in trial.runs or [trial]]


def _run_column(run: Trial) -> dict[str, str]:
    return {"run_name": run.run_name} if run.run_name else {}


def _history_rows(state: SweepState) -> list[dict[str, Any]]:
    metric = state.spec.objective.metric
    return [
        {"trial_id": trial.id, "step": evaluation.step, "weights": weights, "objective": metrics[metric]}
        | {"clones": evaluation.segment}
        | evaluation.training
        | _without_clashes(metrics, _OWN_HISTORY_COLUMNS, "logged")
        | _run_column(trial)
        for trial in _runs(state)
        for evaluation in trial.curve
        for weights, metrics in evaluation.scores.items()
    ]


def _training_rows(state: SweepState) -> list[dict[str, Any]]:
    return [
        {"trial_id": trial.id, "step": point.step, "clones": point.segment}
        | point.values
        | _run_column(trial)
        for trial in _runs(state)
        for point in trial.log_points
    ]


def trials_table(state: SweepState, with_all_metrics: bool = False) -> pa.Table:
    return _table(_trial_rows(state, with_all_metrics), _TRIAL_COLUMNS)


def history_table(state: SweepState) -> pa.Table:
    return _table(_history_rows(state), HISTORY_COLUMNS)


def training_table(state: SweepState) -> pa.Table:
    return _table(_training_rows(state), _TRAINING_COLUMNS)


def parquet_files(state: SweepState) -> dict[str, bytes]:
    return {
        "history.parquet": _parquet(history_table(state)),
        "training.parquet": _parquet(training_table(state)),
        "trials.parquet": _parquet(trials_table(state)),
    }


def _table(rows: list[dict[str, Any]], types: dict[str, str]) -> pa.Table:
    names = dict.fromkeys([*types, *(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys)])
    columns = {as_utf8(name): _column([row.get(name) for row in rows], types.get(name)) for name in names}
    return pa.table(columns, metadata={"format_version": str(FORMAT_VERSION)})


def _parquet(table: pa.Table) -> bytes:
    pq.write_table(table, file := pa.BufferOutputStream())
    return file.getvalue().to_pybytes()


def _column(values: list[Any], kind: str | None) -> pa.Array:
    try:
        if kind or not any(isinstance(value, dict) for value in values):
            return pa.array(values, kind)
    except (pa.ArrowException, OverflowError, UnicodeError):
        pass
    # The column becomes text, since Arrow cannot hold mixed types, huge integers or invalid UTF-8.
    texts = [value if isinstance(value, str | None) else json.dumps(value) for value in values]
    return pa.array([text and as_utf8(text) for text in texts])
