"""`summary.json`: which trial a model folder holds, and how it scored."""

from dataclasses import asdict
from typing import Any

from raytrain.config.schema import CHANGES
from raytrain.config.trees import within
from raytrain.reporting.status import trial_status
from raytrain.reporting.tables import swept_values
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial, set_decay
from raytrain.storage.layout import SUMMARY_FORMAT, epoch_notes
from raytrain.versions import versions


def summary_of(state: SweepState, trial: Trial) -> dict[str, Any]:
    spec, best, baseline = state.spec, trial.best, state.baseline
    assert best
    has_own_data = any(within(key, *spec.data_keys) for key in trial.best_segment.values)
    # An unfinished baseline's score is left out, since it would overstate a completed trial's gain.
    is_ahead = trial.status == "completed" and baseline and baseline.status in ("running", "stopped")
    tested = state.test_result_of(trial)
    baseline_best, baseline_test = state.baseline_best(), state.baseline_test_result()
    confirmation = None
    if (found := state.confirmation) and not _post_hoc(state, trial):
        contenders = [asdict(contender) for contender in found.contenders]
        confirmation = {"verdict": found.verdict, "seeds": found.seeds, "contenders": contenders}
    return {
        "format_version": SUMMARY_FORMAT,
        "objective": best.objective,
        "metric": spec.objective.metric,
        "mode": spec.objective.mode,
        "score": spec.objective.score,
        "baseline_objective": baseline_best.objective if baseline_best and not is_ahead else None,
        "baseline_test": baseline_test.test if baseline_test else None,
        "trial_id": trial.id,
        "status": trial_status(state, trial),
        "step": best.step,
        "ema_decay": set_decay(best.weights),
        "post_hoc": _post_hoc(state, trial),
        "params": swept_values(state, trial),
        "val": best.scores[best.weights],
        "test": tested.test if tested else None,
        "runs": [_run_entry(state, run) for run in trial.runs if run.status == "completed"] or None,
        "confirmation": confirmation,
        "pareto_front": [_front_entry(state, each) for each in state.pareto_front()] or None,
        "proxies": [_proxy_entry(state, proxy) for proxy in range(len(spec.proxies))] or None,
        "parameter_count": trial.parameter_count,
        "versions": versions(),
        "data_fingerprint": None if has_own_data else spec.data_fingerprint,
        # Only `raytrain.load` reads this entry, so it is no part of the public format.
        "internal": {
            "stand_in": _input_spec(state, trial),
            "notes": epoch_notes(best.step, trial.epoch_steps),
        },
    }


def _post_hoc(state: SweepState, trial: Trial) -> dict[str, Any] | None:
    refinement = state.refinement
    if not (refinement and refinement.result and refinement.result.weights == trial.weights):
        return None
    best = refinement.best(state.spec.objective)
    return {"weights": best.weights, "residual": best.residual}


def _run_entry(state: SweepState, run: Trial) -> dict[str, Any]:
    return {
        "run_name": run.run_name,
        "params": {key: run.segments[0].params[key] for key in state.spec.average_over},
        "objective": run.objective,
    }


def _proxy_entry(state: SweepState, proxy: int) -> dict[str, Any]:
    """The totals wait for the sweep's end, since each change of the summary writes the model folder again."""
    trials = state.at_size(proxy)
    return {
        "values": state.spec.proxies[proxy],
        "trials": len(trials) if state.has_ended else None,
        "seconds": sum(trial.worker_seconds for trial in trials) if state.has_ended else None,
    }


def _front_entry(state: SweepState, trial: Trial) -> dict[str, Any]:
    return {
        "trial_id": trial.id,
        "params": swept_values(state, trial),
        "val": trial.best and trial.best.metrics,
    }


def _input_spec(state: SweepState, trial: Trial) -> Any:
    """The shapes of a data item are given only if this very model is known to build from them alone."""
    if tested := state.test_result_of(trial):
        return tested.input_spec
    keys = ("model", CHANGES, *state.spec.data_keys)
    return None if any(within(key, *keys) for key in trial.best_segment.values) else state.spec.input_spec
