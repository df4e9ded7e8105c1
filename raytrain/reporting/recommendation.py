"""The verdict's last line: use the new values, keep yours, or run a command to find out."""

from raytrain.state.sweep_state import CONFIRMING_SEEDS, Confirmation, SweepState
from raytrain.state.trial import Trial


def recommendation(state: SweepState, winner: Trial) -> str:
    return f"Recommendation: {_advice(state, winner)}"


def _advice(state: SweepState, winner: Trial) -> str:
    if state.status == "out_of_time":
        return "to find out, run the same command with a larger --time-budget and the same --out."
    if state.status != "finished":
        return "to find out, let the sweep finish. If it has stopped, run it again with the same --out."
    if state.confirmation:
        return _after_confirming(state, state.confirmation)
    if state.is_as_written(winner):
        return "keep your values, since no trial has beaten them."
    if not state.baseline:
        return f"this is the best of many on one seed. To find out how much is luck, {_command(state)}"
    return f"a lead on one seed may be luck. To find out, {_command(state)}"


def _after_confirming(state: SweepState, confirmation: Confirmation) -> str:
    if confirmation.verdict == "better":
        return "use the new values."
    if confirmation.verdict == "baseline":
        return "keep your values, since no finalist has beaten them on fresh seeds."
    if confirmation.verdict == "tie":
        if len(confirmation.seeds) < CONFIRMING_SEEDS:
            return f"{len(confirmation.seeds)} seeds are too few to tell. To find out, {_command(state)}"
        return "keep your values, since the gain is within the noise of the seeds."
    if confirmation.chosen_contender.mean is None:
        looser = ", or loosen the constraints" if state.spec.objective.constraints else ""
        return f"no values hold on every seed. To find some, run the sweep with more --trials{looser}."
    if not state.baseline:
        return "use the new values. To learn what they gain over yours, sweep with a baseline."
    if confirmation.contenders[0].mean is None:
        lost = f"{confirmation.contenders[0].objectives.count(None)} of {len(confirmation.seeds)} fresh seeds"
        if any(run.status == "failed" for run in state.seed_runs):
            return f"yours have no score on {lost}. To find out, run the same command with --retry-failed."
        return f"use the new values, since yours {failing(state)} on {lost}."
    return "to find out, let the seed change your training, and sweep again with --confirm."


def failing(state: SweepState) -> str:
    return (
        "diverged, failed or missed a constraint"
        if state.spec.objective.constraints
        else "diverged or failed"
    )


def _command(state: SweepState) -> str:
    if command := state.spec.confirm_command:
        return f"run: {command}"
    return f"run the same command with --confirm {CONFIRMING_SEEDS} and the same --out."
