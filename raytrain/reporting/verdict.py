"""A sweep's result in a few sentences, for the terminal and the top of the report."""

import math
import operator
from collections import Counter

from raytrain.config.trees import differences
from raytrain.formatting import counted, duration, number, setting, settings
from raytrain.reporting.lessons import Lessons, lessons_of
from raytrain.reporting.recommendation import missing_scores_text, recommendation, searched_seeds
from raytrain.reporting.rivals import other_rules, unfinished_rival
from raytrain.reporting.sizes import at_size, sizes_of, training_seconds
from raytrain.reporting.status import trial_status
from raytrain.reporting.tables import swept_values
from raytrain.state.findings import Confirmation, Contender
from raytrain.state.objective import Objective
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Numbers, Trial

# Another device, or another number of threads, may move a score by this share.
_SCORE_TOLERANCE = 1e-3
_MANY_FAILED_SHARE = 1 / 4
_SHOWN_EQUAL_CURVES, _SHOWN_FRONT, _SHOWN_RUNS = 3, 6, 10


def verdict(state: SweepState, lessons: Lessons | None = None) -> list[str]:
    """The first line names the winner, and a sweep's last line says what to do."""
    winner = state.winner()
    if not winner or not winner.best:
        first = f"No trial{' at full size' if state.spec.proxies else ''} has a score that counts yet."
        return [first if state.status == "running" else f"No winner: {why_no_winner(state)}.", *_costs(state)]
    if not state.spec.is_sweep:
        return findings(state, winner)
    learned = (lessons or lessons_of(state)).lines(state)
    return [*findings(state, winner), *learned, recommendation(state, winner)]


def why_no_winner(state: SweepState) -> str:
    objective = state.spec.objective
    if not any(trial.evaluations for trial in state.trials):
        return f"{tally(state)}, and none got as far as a score"
    scored = [trial for trial in state.at_size() if trial.objective is not None]
    if state.spec.proxies and not scored:
        return f"{tally(state)}, and none has a score at full size"
    if not (scored and objective.constraints) or state.ranking():
        return tally(state)
    nearest = _trial_with_scores(state, min(scored, key=lambda trial: trial.rank_key(objective)))
    return f"{tally(state)}, and none has {objective.limits}. The nearest is {nearest}"


def _trial_with_scores(state: SweepState, trial: Trial) -> str:
    metrics = trial.best.metrics if trial.best else {}
    return f"{trial.id} with {_scores(state, metrics)}"


def _scores(state: SweepState, metrics: Numbers) -> str:
    return ", ".join(f"{name} {number(metrics.get(name))}" for name in state.spec.objective.metrics)


def findings(state: SweepState, winner: Trial, with_settings: bool = True) -> list[str]:
    assert winner.best
    best = winner.best
    score = f"{_scores(state, best.metrics)} {'on average up to' if winner.mean else 'at'} step {best.step}"
    score += "" if state.spec.script else f" with {best.weights} weights"
    if runs := [run for run in winner.runs if run.status == "completed"]:
        score = f"{_scores(state, best.metrics)} on average over {counted(len(runs), 'run')}"
    if not state.spec.is_sweep:
        lines = [f"Best: {score}."]
    else:
        title = "Winner" if state.has_ended else "Best so far"
        lines = [f"{title}: {winner.id}, {score}."]
        if with_settings and (values := settings(swept_values(state, winner))):
            lines.append(f"Settings: {values}")
        lines += _runs(state, runs) if runs else []
        if state.spec.objective.constraints and (
            missed := sum(trial.objective is not None for trial in state.at_size()) - len(state.ranking())
        ):
            lines.append(f"{counted(missed, 'trial')} missed {state.spec.objective.limits}, and cannot win.")
        if winner.status != "completed":
            lines.append(f"{winner.id} has trained for only {_share_done(winner)}.")
        if state.spec.script and not winner.mean and (last := winner.curve[-1].objective) != best.objective:
            lines.append(
                f"Its last score was {number(last)}, which counts if it saves only its last weights."
            )
        lines += [_against_baseline(state, winner)] if state.baseline else []
        lines += _better_in_all(state) + _target(state) + unfinished_rival(state) + other_rules(state)
    if (untrained := best.metrics.get(f"untrained_{state.spec.objective.metric}")) is not None:
        lines.append(f"An untrained model scores {number(untrained)}.")
    lines += _on_test_split(state, winner)
    lines += _confirmation(state, state.confirmation) if state.confirmation else []
    return (
        lines + _front(state) + _audit(state) + _refinement(state) + _costs(state) + _caveats(state, winner)
    )


def _target(state: SweepState) -> list[str]:
    if state.spec.target is None or not state.has_ended:
        return []
    target, trial = setting(state.spec.target), state.trial_at_target()
    if not trial:
        return [f"No completed trial has reached the target of {target}."]
    if len(state.trials) >= state.planned_trials:
        return [f"{trial.id} has reached the target of {target}."]
    count = f"{len(state.trials)} of {state.planned_trials} trials"
    return [f"The search ended after {count}, since {trial.id} had reached the target of {target}."]


def _costs(state: SweepState) -> list[str]:
    if not (state.spec.proxies and state.trials):
        return []
    seconds = {
        proxy: sum(trial.worker_seconds for trial in state.at_size(proxy)) for proxy in sizes_of(state)
    }
    parts = (
        f"{duration(spent)} for {counted(len(state.at_size(proxy)), 'trial')} {at_size(state, proxy)}"
        for proxy, spent in seconds.items()
    )
    line = f"Worker time: {'; '.join(parts)}."
    if whole := training_seconds(state.at_size()):
        line += f" That is as much as {sum(seconds.values()) / whole:.1f} full trainings."
    return [line]


def _runs(state: SweepState, runs: list[Trial]) -> list[str]:
    scores = "; ".join(f"{number(run.objective)} with {run.run_name}" for run in runs[:_SHOWN_RUNS])
    more = f"; and {len(runs) - _SHOWN_RUNS} more" if runs[_SHOWN_RUNS:] else ""
    kept = "" if state.spec.script else " The model is that of the first."
    return [f"Runs: {scores}{more}.{kept}"]


def _on_test_split(state: SweepState, winner: Trial) -> list[str]:
    objective = state.spec.objective
    result, own = state.test_result_of(winner), state.baseline_test_result()
    if not (result and result.test):
        return []
    line = f"On the test split: {_scores(state, result.test)}"
    if own and own.test and own is not result:
        ours, theirs = (each.get(objective.metric) for each in (result.test, own.test))
        side = ", which is better" if objective.cost(theirs) < objective.cost(ours) else ""
        against = _scores(state, own.test) if objective.is_compound else number(theirs)
        line += f", against {against} for your config{side}"
    return [f"{line}."]


def _front(state: SweepState) -> list[str]:
    if not (front := state.pareto_front()):
        return []
    shown = front if len(front) <= _SHOWN_FRONT else [*front[: _SHOWN_FRONT - 1], front[-1]]
    more = f", and {len(front) - len(shown)} more between the last two" if shown != front else ""
    return [f"Pareto front: {'; '.join(_trial_with_scores(state, trial) for trial in shown)}{more}."]


def _audit(state: SweepState) -> list[str]:
    audited = [trial for trial in state.trials if trial.id in state.audited]
    ended, ranking = [trial for trial in audited if trial.status == "completed"], state.ranking()
    others = ", ".join(f"{t.id} {t.status}" for t in audited if t.status in ("diverged", "failed"))
    if not ended:
        return [f"Audit: no stopped trial reached its end ({others})."] if others else []
    done = f"Audit: {counted(len(ended), 'stopped trial')} ran to the end{f' ({others})' if others else ''}"
    leader, winner = next(iter(ranking), None), state.winner()
    lost = [t for t in [winner, leader, *state.pareto_front()] if t and t.id in {each.id for each in ended}]
    if not lost:
        rank = next((n for n, trial in enumerate(ranking, 1) if trial in ended), None)
        best = (
            f" The best of them, {_trial_with_scores(state, ranking[rank - 1])}, has rank {rank}."
            if rank
            else ""
        )
        return [f"{done}, and early stopping had lost no better one among them.{best}"]
    rival = next((trial for trial in ranking if trial not in ended), None)
    against = f", against {_trial_with_scores(state, rival)}" if rival and lost[0] is leader else ""
    if winner and winner.id == lost[0].id and lost[0] is not leader:
        against = ", which then did best on fresh seeds"
    elif winner and winner.id != lost[0].id and lost[0] is leader and state.confirmation:
        against += f", though {winner.id} then did better on fresh seeds"
    return [
        f"{done}, and early stopping had lost {_trial_with_scores(state, lost[0])}{against}. "
        "Others may be lost too, which a larger --audit or --scheduler fifo would show."
    ]


def _refinement(state: SweepState) -> list[str]:
    if not (found := state.winners_refinement()):
        return []
    best, count = found.best(state.spec.objective), len(found.averages)
    line = f"Post-hoc EMA: at step {found.snapshot.step}, the best of {count} lengths is {best.weights}, "
    line += f"with {_scores(state, best.val)}"
    line += f", rebuilt with a residual of {best.residual:.1%}" if best.residual else ""
    if not found.result:
        return [f"{line}. That does not beat the winner."]
    test = f", and has {_scores(state, found.result.test)} on the test split" if found.result.test else ""
    return [f"{line}. It beats the winner on this seed{test}. --confirm does not test that."]


def _rescored(state: SweepState, winner: Trial) -> float | None:
    """The winner's objective in a clean state, if that is not what its trial reported."""
    result = state.test_result_of(winner)
    if not (result and result.val and winner.best):
        return None
    metric, best = state.spec.objective.metric, winner.best
    # A mean is not the score of any weights.
    curve = winner.runs[0].curve if winner.runs else winner.curve
    own = [e.scores.get(best.weights, {}).get(metric) for e in curve if e.step == best.step]
    reported = own[-1] if winner.mean and own[-1] is not None else best.objective
    again = math.nan if (found := result.val.get(metric)) is None else found
    return None if math.isclose(again, reported, rel_tol=_SCORE_TOLERANCE, abs_tol=1e-9) else again


def _caveats(state: SweepState, winner: Trial) -> list[str]:
    lines = []
    if (again := _rescored(state, winner)) is not None:
        lines.append(
            f"Do not trust this score: in a clean state, the exported weights score {number(again)}. "
            "The score depends on something outside the state dict, or on a generator without a seed."
        )
    if state.has_ended and not (state.spec.script or state.test_result_of(winner)):
        lines.append(f"{winner.id} has not been scored again in a clean state. The same command tries again.")
    failed = sum(trial.status == "failed" for trial in state.trials)
    if state.spec.is_sweep and failed >= _MANY_FAILED_SHARE * len(state.trials):
        lines.append(
            f"{failed} of {len(state.trials)} trials failed, so much of the search was lost. "
            "Once the cause is mended, resume with --retry-failed."
        )
    lines += list(filter(None, map(EqualCurves().add, state.trials)))[:_SHOWN_EQUAL_CURVES]
    if state.accepted_changes:
        lines.append(f"Earlier and later scores may not be comparable: {'; '.join(state.accepted_changes)}.")
    return lines


class EqualCurves:
    """Finds swept keys that have no effect, from completed trials whose curves are identical."""

    def __init__(self) -> None:
        self._first_by_curve: dict[tuple[int | None, str], Trial] = {}
        self._reported: set[str] = set()

    def add(self, trial: Trial) -> str | None:
        """Return a warning if the trial repeats an earlier curve, but only once for the same keys."""
        if not (curve := _curve_signature(trial)):
            return None
        first = self._first_by_curve.setdefault((trial.proxy, curve), trial)
        if first is trial:
            return None
        keys = " and ".join(differences(first.segments[0].params, trial.segments[0].params))
        if keys in self._reported:
            return None
        self._reported.add(keys)
        pair = f"{first.id} and {trial.id}"
        return f"{pair} gave the very same curve, so their values of {keys} made no difference."


def _curve_signature(trial: Trial) -> str | None:
    if trial.status != "completed" or len(trial.segments) > 1:
        return None
    losses = [[v for name, v in e.training.items() if name.startswith("train_")] for e in trial.evaluations]
    scores = [evaluation.objective for evaluation in trial.evaluations]
    # Scores alone need three distinct values, since an accuracy can repeat by chance.
    return repr([losses, scores]) if any(losses) or len(set(scores)) > 2 else None


def tally(state: SweepState) -> str:
    counts = Counter(trial_status(state, trial) for trial in state.trials)
    details = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none began"
    return f"{counted(len(state.trials), 'trial')} in {duration(state.wall_seconds)} ({details})"


def _share_done(trial: Trial) -> str:
    unit = "runs" if trial.runs else "steps"
    return f"{trial.step} of {trial.total_steps} {unit}" if trial.total_steps else counted(trial.step, "step")


def _against_baseline(state: SweepState, winner: Trial) -> str:
    baseline, objective, own = state.trials[0], state.spec.objective, state.baseline_best()
    if state.is_unchanged_baseline(winner):
        return f"That is the baseline, with your own values: {_why_baseline(state)}."
    if not own:
        fates = {"running": "has not been evaluated", "stopped": "was stopped"}
        fate = fates.get(baseline.status, baseline.status)
        return f"The baseline has no score: it {fate}."
    line = f"Baseline: {_scores(state, own.metrics) if objective.others else number(own.objective)}"
    line += f" with your own {own.weights} weights" if state.spec.decays else ""
    if baseline.status == "running" and winner is not baseline:
        return f"{line} after only {_share_done(baseline)}, so it may yet do better than {winner.id}."
    if baseline.status == "stopped" and winner is not baseline:
        return f"{line} after only {_share_done(baseline)}, where it was stopped, so it does not compare."
    if objective.constraints and not objective.is_met(own.metrics):
        return f"{line}. It misses {objective.limits}: {_scores(state, own.metrics)}."
    if _rescored(state, winner) is not None:
        return f"{line}."
    who = "The winner" if state.has_ended else "The leader"
    who += ", which differs only in the decay," if winner is baseline else ""
    assert winner.best
    gains = (_gain(each, winner.best.metrics, own.metrics, bool(objective.others)) for each in objective.all)
    return f"{line}. {who} is {' and '.join(gains)}, on {searched_seeds(state)}."


def _gain(goal: Objective, ours: Numbers, theirs: Numbers, is_named: bool) -> str:
    base = theirs.get(goal.metric)
    gain = goal.cost(base) - goal.cost(ours.get(goal.metric))
    named = f" in {goal.metric}" if is_named else ""
    if is_named and not gain:
        return f"equal{named}"
    share = f" ({abs(gain / base):.1%})" if base else ""
    return f"{'better' if gain >= 0 else 'worse'}{named} by {number(abs(gain), 3)}{share}"


def _better_in_all(state: SweepState) -> list[str]:
    objective, own, baseline = state.spec.objective, state.baseline_best(), state.baseline
    if not (objective.others and own and baseline and baseline.status == "completed"):
        return []
    bar = objective.costs(own.metrics)
    better = [
        trial.id
        for trial in state.ranking()
        if trial.best and not (trial.is_baseline or state.is_provisional(trial))
        if (costs := objective.costs(trial.best.metrics)) != bar and all(map(operator.le, costs, bar))
    ]
    if not better:
        return ["No trial beats the baseline in one objective without being worse in another."]
    more = f" and {len(better) - _SHOWN_FRONT} more" if better[_SHOWN_FRONT:] else ""
    return [f"At least as good as the baseline in every objective: {', '.join(better[:_SHOWN_FRONT])}{more}."]


def _why_baseline(state: SweepState) -> str:
    if state.confirmation and not state.confirmation.is_seedless:
        return "no trial held up against it"
    rivals = [trial for trial in state.ranking() if not trial.is_baseline]
    if not rivals:
        return "no other trial has a score"
    is_contested = any(trial.status == "completed" for trial in rivals)
    if any(map(state.is_provisional, rivals)):
        return "no completed trial beat it" if is_contested else "no other trial ran to the end"
    return "no trial beat it" if is_contested else "no trial beat it, but no other ran to the end"


def _confirmation(state: SweepState, confirmation: Confirmation) -> list[str]:
    seeds = f"On {len(confirmation.seeds)} fresh seeds"
    seeds += f", by {state.spec.objective.metric} alone" if state.spec.objective.others else ""
    chosen = confirmation.chosen_contender
    if confirmation.is_seedless:
        return ["The seeds changed no score, so nothing is confirmed, and luck is not ruled out."]
    if not state.baseline and chosen.mean is not None:
        line = (
            f"{seeds}: {chosen.trial_id} has the best mean. With a baseline, this would also test its gain."
        )
    elif confirmation.verdict == "baseline":
        line = f"{seeds}: no finalist did better than the baseline."
    elif chosen.interval is None:
        line = f"{seeds}: no comparison, since too many runs have no score that counts."
    else:
        interval = f"95% interval {number(chosen.interval[0], 3)} to {number(chosen.interval[1], 3)}"
        gain = number(chosen.gain, 3)
        if confirmation.verdict == "better":
            line = f"{seeds}: {chosen.trial_id} is better than the baseline by {gain}, {interval}."
        else:
            line = f"{seeds}: a tie with the baseline (gain {gain}, {interval})."
    spreads = [
        f"{contender_name(confirmation, c)} {number(c.mean)} ± {number(c.deviation, 2)}"
        + (f" (it {missing_scores_text(state, c)})" if None in c.objectives else "")
        if c.mean is not None
        else f"{contender_name(confirmation, c)} {missing_scores_text(state, c)}"
        for c in confirmation.contenders
    ]
    if (leader := next(iter(state.finalists()), None)) and confirmation.chosen in [
        t.id for t in state.finalists()[1:]
    ]:
        line += f" {leader.id} was ahead of {confirmation.chosen} in the search, but not on these seeds."
    return [line, f"Mean ± standard deviation: {', '.join(spreads)}."]


def contender_name(confirmation: Confirmation, contender: Contender) -> str:
    """The name may add the weights, since the baseline can compete with its own decay and a swept one."""
    first = next(each for each in confirmation.contenders if each.trial_id == contender.trial_id)
    return (
        contender.trial_id if contender is first else f"{contender.trial_id} with {contender.weight_sets[0]}"
    )
