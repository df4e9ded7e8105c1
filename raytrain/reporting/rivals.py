"""The verdict's lines on trials that would win under other rules."""

from dataclasses import replace

from raytrain.formatting import number
from raytrain.state.objective import SCORE_RULES
from raytrain.state.sweep_state import SweepState


def unfinished_rival(state: SweepState) -> list[str]:
    """The best trial that leads only by an early score."""
    objective, ranking = state.spec.objective, state.ranking()
    rival = next((t for t in ranking if state.is_provisional(t) and t.id not in state.stopped), None)
    if not (rival and state.has_ended) or rival.rank_key(objective) >= ranking[0].rank_key(objective):
        return []
    remedy = "A larger --time-budget" if rival.status == "running" else "--audit"
    return [
        f"{rival.id} was ahead with {number(rival.objective)}, but has not completed, so it cannot win. "
        f"{remedy} would let it go on."
    ]


def other_rules(state: SweepState) -> list[str]:
    """Names the completed trial that would lead under each other rule, if that is another one."""
    objective, ranking = state.spec.objective, state.ranking()
    if not ranking or ranking[0].status != "completed":
        return []
    # The leader comes first, so that it keeps a tie.
    trials, found = [ranking[0], *(trial for trial in state.at_size() if trial.status == "completed")], []
    # A family's evaluations are a learning curve, whose mean nobody wants unasked.
    for rule in [r for r in SCORE_RULES if r != objective.score and (state.spec.script or r != "mean")]:
        other = replace(objective, score=rule)
        scores = [(trial, score) for trial in trials if (score := trial.best_among(other, []))]
        trial, score = min(scores, key=lambda pair: other.rank_key(pair[1].metrics))
        if trial is not ranking[0] and other.is_met(score.metrics):
            found.append(f"With --score {rule}, {trial.id} would win with {number(score.objective)}.")
    who = "Runs count with" if state.spec.average_over else "Trials are ranked by"
    own = f"{who} their {objective.score} {objective.metric}."
    return [" ".join([own, *found])] if found else []
