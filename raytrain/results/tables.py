"""`trials.parquet` and `history.parquet`."""

import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain.config.schema import DECAY
from raytrain.config.trees import flatten
from raytrain.results.record import Phase, Record, Status, Trial
from raytrain.training.ema import set_decay
from raytrain.training.meter import PHASES

FORMAT_VERSION = 1

_TRIAL_COLUMNS = {
    "trial_id": pa.string(),
    "status": pa.string(),
    "is_baseline": pa.bool_(),
    "step": pa.int64(),
    "objective": pa.float64(),
    "best_step": pa.int64(),
    "ema_decay": pa.float64(),
    "nan_resets": pa.int64(),
    "error": pa.string(),
    "parameter_count": pa.int64(),
    "seconds": pa.float64(),
    **{f"{phase}_seconds": pa.float64() for phase in PHASES},
    "items_per_second": pa.float64(),
    "peak_memory_bytes": pa.int64(),
}
_HISTORY_COLUMNS = {
    "trial_id": pa.string(),
    "step": pa.int64(),
    "weights": pa.string(),
    "objective": pa.float64(),
    "lr": pa.float64(),
    "effective_lr": pa.float64(),
    "updates": pa.int64(),
    "clones": pa.int64(),
}


def shown_status(record: Record, trial: Trial) -> Status:
    """The time budget stops a trial, although a larger budget lets it go on."""
    return "stopped" if trial.status == "running" and record.state == "out_of_time" else trial.status


def values_in(record: Record, phase: Phase) -> dict[str, Any]:
    """Each swept key's value. None where the key was inactive."""
    values = {key: phase.params.get(key) for key in record.setup.space}
    for key, axis in record.setup.space.items():
        # The trial is older than this key's place in the space.
        if key not in phase.params and not axis.only_if:
            values[key] = flatten(record.config_of(phase)).get(key)
    return values


def swept_values(record: Record, trial: Trial) -> dict[str, Any]:
    """The values at the trial's best evaluation, with those of keys that have since left the space."""
    values = values_in(record, trial.best_phase) | trial.best_phase.params
    if record.setup.decays:
        values[DECAY] = _best_decay(trial)
    return values


def result_of(record: Record, trial: Trial) -> dict[str, Any]:
    """The columns that a trial's W&B run shows too."""
    return {
        "trial_id": trial.id,
        "status": shown_status(record, trial),
        "is_baseline": trial.is_baseline,
        "objective": trial.objective,
        "best_step": trial.best.step if trial.best else None,
        "ema_decay": _best_decay(trial),
        "nan_resets": len(trial.reset_steps),
        "error": trial.failure.message if trial.failure else None,
    }


def _best_decay(trial: Trial) -> float | None:
    return set_decay(trial.best.weights) if trial.best else None


def _trial_rows(record: Record) -> list[dict[str, Any]]:
    rows = []
    for trial in record.trials:
        training_seconds = trial.seconds.get("data", 0) + trial.seconds.get("compute", 0)
        effort = {
            "step": trial.step,
            "parameter_count": trial.parameter_count,
            "seconds": sum(trial.seconds.values()),
            **{f"{phase}_seconds": seconds for phase, seconds in trial.seconds.items()},
            "items_per_second": trial.items / training_seconds if training_seconds else None,
            "peak_memory_bytes": trial.peak_memory_bytes,
        }
        rows.append(result_of(record, trial) | effort | swept_values(record, trial))
    return rows


def _history_rows(record: Record) -> list[dict[str, Any]]:
    metric = record.setup.objective.metric
    return [
        {"trial_id": trial.id, "step": evaluation.step, "weights": weights, "objective": metrics[metric]}
        | {"clones": evaluation.phase}
        | evaluation.training
        | metrics
        for trial in record.trials
        for evaluation in trial.evaluations
        for weights, metrics in evaluation.scores.items()
    ]


def parquet_files(record: Record) -> dict[str, bytes]:
    return {
        "history.parquet": _parquet(_history_rows(record), _HISTORY_COLUMNS),
        "trials.parquet": _parquet(_trial_rows(record), _TRIAL_COLUMNS),
    }


def _parquet(rows: list[dict[str, Any]], types: dict[str, pa.DataType]) -> bytes:
    names = dict.fromkeys([*types, *(name for keys in dict.fromkeys(map(tuple, rows)) for name in keys)])
    columns = {name: _column([row.get(name) for row in rows], types.get(name)) for name in names}
    file = pa.BufferOutputStream()
    pq.write_table(pa.table(columns, metadata={"format_version": str(FORMAT_VERSION)}), file)
    return file.getvalue().to_pybytes()


def _column(values: list[Any], kind: pa.DataType | None) -> pa.Array:
    try:
        if kind or not any(isinstance(value, dict) for value in values):
            return pa.array(values, kind)
    except pa.ArrowException:
        pass
    # A choice among values of several types, or among whole sections.
    return pa.array([value if isinstance(value, str | None) else json.dumps(value) for value in values])
