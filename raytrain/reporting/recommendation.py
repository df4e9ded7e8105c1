"""The verdict's last line: use the new values, keep yours, or run a command to find out."""

from raytrain.state.findings import CONFIRMING_SEEDS, Confirmation, Contender
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Trial

_CONFIRM = f"--confirm {CONFIRMING_SEEDS} and the same --out"
_LET_SEED_ACT = f"let the seed change your training, and run again with --accept-changes, {_CONFIRM}."


def recommendation(state: SweepState, winner: Trial) -> str:
    return f"Recommendation: {_advice(state, winner)}"


def _advice(state: SweepState, winner: Trial) -> str:
    if state.status == "out_of_time":
        return "to find out, run the same command with a larger --time-budget and the same --out."
    if state.status == "running":
        return "let the sweep finish, since the lead may still change."
    if state.status == "interrupted":
        return "resume the sweep with the same --out, since the lead may still change."
    if state.confirmation and not state.confirmation.is_seedless:
        return _after_confirming(state, state.confirmation)
    seeds = searched_seeds(state)
    if state.is_unchanged_baseline(winner):
        kept = "keep your values, since no trial has beaten them."
        return (
            f"{kept} Their lead on {seeds} may be luck. To find out, {_command(state)}"
            if state.finalists()
            else kept
        )
    if not state.baseline:
        return f"this is the best of many on {seeds}. To find out how much is luck, {_command(state)}"
    return f"a lead on {seeds} may be luck. To find out, {_command(state)}"


def searched_seeds(state: SweepState) -> str:
    listed = state.spec.average_over.get("seed")
    return f"{len(listed)} seeds" if listed else "one seed"


def _after_confirming(state: SweepState, confirmation: Confirmation) -> str:
    if confirmation.verdict == "better" and (objective := state.spec.objective).others:
        return f"use the new values, if {objective.metric} matters most."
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
        return (
            f"of the finalists, take {confirmation.chosen}. To learn whether it beats your values, "
            "sweep with a baseline."
        )
    if confirmation.contenders[0].mean is None:
        cause = missing_scores_text(state, confirmation.contenders[0])
        if any(run.status == "stopped" and run.source_trial == state.baseline.id for run in state.seed_runs):
            return f"yours were {cause}, so nothing is confirmed. To find out, use a larger --confirm."
        if any(run.status == "failed" and run.source_trial == state.baseline.id for run in state.seed_runs):
            return f"yours {cause}. To find out, run the same command with --retry-failed."
        return f"use the new values, since yours {cause}."
    return f"to find out, {_LET_SEED_ACT}"


def missing_scores_text(state: SweepState, contender: Contender) -> str:
    """Say why a finalist or the baseline has no score on some seeds."""
    runs = {run.id: run for run in state.seed_runs}
    seeds = state.confirmation.seeds if state.confirmation else []
    lost = [
        f"{contender.trial_id}-seed{s}" for s, v in zip(seeds, contender.objectives, strict=True) if v is None
    ]
    statuses = dict.fromkeys(runs[name].status if name in runs else "failed" for name in lost)
    causes = [f"missed {state.spec.objective.limits}" if each == "completed" else each for each in statuses]
    return f"{' or '.join(causes)} on {len(lost)} of {len(seeds)} seeds"


def _command(state: SweepState) -> str:
    """A confirmation is offered only once the seed can make it worth its cost."""
    if (script := state.spec.script) and not state.spec.takes_seed:
        if not script.command:
            return f"let your function take `seed`, and run again with --accept-changes, {_CONFIRM}."
        return (
            f"add {{seed}} to the command, as in --seed={{seed}}, and run it with {_CONFIRM}. "
            "If you edit the script for that, also pass --accept-changes."
        )
    if state.confirmation and state.confirmation.is_seedless:
        return _LET_SEED_ACT
    if command := state.spec.confirm_command:
        return f"run: {command}"
    return f"run the same command with {_CONFIRM}."
