"""What to sweep next. Each rule stays silent unless the trials support it: see `docs/report.md`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean, median_high
from typing import Literal

from raytrain.config.schema import DECAY, LENGTHS, EmaConfig
from raytrain.config.trees import flatten
from raytrain.config.typed import build, is_number
from raytrain.formatting import counted, number, setting
from raytrain.reporting import equal_training
from raytrain.reporting.advice import failing, revisions
from raytrain.reporting.equal_training import ancestry, is_learning_rate
from raytrain.reporting.lessons import Lessons, lessons_of
from raytrain.reporting.scales import Scale
from raytrain.search.curve_model.ranges import GoodRange
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import RAW, Evaluation, Trial, set_name

# Divergence needs a one-sided p-value of at most this.
_P_VALUE = 0.02
# This outer share of a range is its edge, where trials may fail this many times as often as overall.
_EDGE_SHARE, _RISK_RATIO = 0.15, 1.5
# From the onset of divergence up, at least this many trials and this share of them are unstable.
_UNSTABLE_TRIALS, _UNSTABLE_ABOVE = 2, 0.75
# Below the onset lie at least this many trials, and at most this share of them are unstable.
_TRIALS_BELOW, _UNSTABLE_BELOW = 3, 0.1
# An EMA decay has to beat all other weights by this share of the score, in this share of the leading trials.
_DECAY_GAIN, _AGREEING_SHARE = 0.001, 0.75
# The winner has to have gained this share of its score after this share of its steps.
_LATE_GAIN, _EARLY_SHARE = 0.01, 0.8


@dataclass(frozen=True)
class Advice:
    """What the trials show about one key, and what to do about it."""

    kind: Literal["failure", "divergence", "edge", "still improving"]
    key: str
    finding: str
    # The action is for people. The code is the key's entry in the next space, if one can be written.
    action: str
    code: str | None = None

    @property
    def text(self) -> str:
        return f"{self.finding} {self.action}"


def advise(state: SweepState, lessons: Lessons | None = None) -> list[Advice]:
    """Each key gets at most one piece of advice."""
    winner = state.winner()
    if not winner or not state.spec.is_sweep or _why_silent(state):
        return []
    by_key: dict[str, Advice] = {}
    for advice in _Rules(state, winner, lessons or lessons_of(state)).findings():
        by_key.setdefault(advice.key, advice)
    # A key that a condition depends on keeps its range, since the condition names its values.
    named = {other for axis in state.spec.space.values() for other in axis.only_if}
    return [replace(advice, code=None) if key in named else advice for key, advice in by_key.items()]


def why_no_advice(state: SweepState) -> str:
    return _why_silent(state) or (
        "The trials give no clear reason to change the space. No key is shown to make trials fail, "
        "or to be best beyond its range. A small sweep seldom shows that."
    )


def _why_silent(state: SweepState) -> str | None:
    if not state.has_ended:
        return "Advice comes once the sweep has ended, since the trials to come may overturn it."
    if not state.winner():
        return "There is no advice without a winner."
    if state.spec.objective.is_compound:
        return (
            "There is no advice for several objectives or constraints, since its rules know only one score."
        )
    return None


class _Rules:
    """Each rule is a method that yields its advice, if it has any."""

    def __init__(self, state: SweepState, winner: Trial, lessons: Lessons) -> None:
        self._state, self._winner, self._cost = state, winner, state.spec.objective.cost
        self._values, self._scales = equal_training.starting_values(state), equal_training.key_scales(state)
        self._ranges = lessons.ranges

    def findings(self) -> Iterator[Advice]:
        for key in filter(is_learning_rate, self._scales):
            yield from self._divergence(key)
        yield from self._failures()
        if self._winner.status != "completed":
            return
        for key, good in self._ranges.items():
            if self._state.spec.space[key].code:
                yield from self._edge(key, good)
        yield from self._decay_edge()
        yield from self._still_improving()

    def _failures(self) -> Iterator[Advice]:
        for cause in failing.causes(self._state):
            axis, count = self._state.spec.space[cause.key], counted(len(cause.trials), "trial")
            if cause.last_working is None:
                values, action = " or ".join(map(setting, cause.values)), "Leave that out, or mend the cause."
                revision = revisions.without(axis, cause.values)
            else:
                is_upper = cause.values[0] > cause.last_working
                values = (
                    f"{setting(cause.values[0 if is_upper else -1], 3)} or {'more' if is_upper else 'less'}"
                )
                action = f"Stay at or {'below' if is_upper else 'above'} {setting(cause.last_working, 3)}."
                revision = revisions.limited(axis, cause.last_working, is_upper)
            fate = (
                "failed" if all(trial.status == "failed" for trial in cause.trials) else "failed or diverged"
            )
            finding = f"Every trial with {cause.key}={values} {fate} ({count})."
            yield Advice("failure", cause.key, finding, action, revision.code if revision else None)

    def _divergence(self, key: str) -> Iterator[Advice]:
        rates = {trial_id: values[key] for trial_id, values in self._values.items()}
        trials = [t for t in self._state.at_size() if len(t.segments) == 1 and is_number(rates[t.id])]
        if not (unstable_steps := [min([t.step, *t.reset_steps]) for t in trials if _is_unstable(t)]):
            return
        # A trial that was stopped before most divergence begins is left out, since it might have diverged.
        long_enough = median_high(unstable_steps)
        runs = [
            (rates[t.id], _is_unstable(t))
            for t in trials
            if _is_unstable(t) or t.status == "completed" or (t.status != "failed" and t.step >= long_enough)
        ]
        onsets = sorted({rate for rate, is_unstable in runs if is_unstable}, reverse=True)
        onset = max(onsets, key=lambda cut: sum(1 if bad else -1 for rate, bad in runs if rate >= cut))
        above, below = ([bad for rate, bad in runs if (rate >= onset) == side] for side in (True, False))
        p_value = failing.enrichment_p_value(above, below)
        if p_value > _P_VALUE or sum(above) < _UNSTABLE_TRIALS or len(below) < _TRIALS_BELOW:
            return
        winning = [t.segments[e.segment].params.get(key) for t, e in ancestry(self._state, self._winner)]
        has_won_above = any(rate is not None and rate >= onset for rate in winning)
        if fmean(above) < _UNSTABLE_ABOVE or fmean(below) > _UNSTABLE_BELOW or has_won_above:
            return
        highest = max(rate for rate, bad in runs if rate < onset and not bad)
        revision = revisions.limited(self._state.spec.space[key], highest)
        finding = (
            f"Divergence starts at about {key}={number(onset, 3)}: {sum(above)} of the {len(above)} trials "
            f"from there up diverged or were reset after a NaN, and {sum(below)} of the {len(below)} below."
        )
        action = f"Stay at or below {number(highest, 3)}."
        yield Advice("divergence", key, finding, action, revision.code if revision else None)

    def _edge(self, key: str, good: GoodRange) -> Iterator[Advice]:
        axis, scale = self._state.spec.space[key], self._scales[key]
        ends, best = revisions.ends(axis), self._values[self._winner.id][key]
        if not ends or good.is_everything or not (scale.is_numeric(best) and scale.is_numeric(good.best)):
            return
        low, high = (scale.position(end) if scale.is_numeric(end) else 0 for end in ends)
        upward = scale.position(best) > (low + high) / 2
        edge, sign = (ends[1], 1) if upward else (ends[0], -1)
        # A listed value beyond the edge, such as 0 for "off", means that this side has been tried.
        if not scale.is_numeric(edge) or any(is_number(o) and sign * (o - edge) > 0 for o in axis.options):
            return
        # The winner and the model's best value both lie at the edge, and the good range reaches it.
        margin = 0 if axis.low is None else _EDGE_SHARE * (high - low)
        gaps = (sign * (scale.position(edge) - scale.position(value)) for value in (best, good.best))
        if max(gaps) > margin or (good.ends and sign * (edge - good.ends[upward]) > 0):
            return
        revision = revisions.extended(self._state.spec, axis, scale, upward, best)
        if revision and not self._is_risky(key, best, sign):
            finding = (
                f"The best {key}, {setting(best, 3)}, lies at the {'upper' if upward else 'lower'} edge of "
                "its range, and scores improve towards it."
            )
            yield Advice("edge", key, finding, f"Try {revision.text}.", revision.code)

    def _is_risky(self, key: str, best: float, sign: int) -> bool:
        """Whether trials go wrong from the winner's value outwards."""
        runs = [
            (sign * (value - best) >= 0, _is_unstable(trial) or trial.status == "failed")
            for trial in self._state.at_size()
            if is_number(value := self._values[trial.id][key])
        ]
        outer = [is_bad for is_outer, is_bad in runs if is_outer]
        if is_learning_rate(key) and sign > 0:
            return any(outer)
        return fmean(outer) > _RISK_RATIO * fmean(is_bad for _, is_bad in runs)

    def _decay_edge(self) -> Iterator[Advice]:
        """Tracked decays are compared within each trial, where nothing else differs."""
        spec, axis = self._state.spec, self._state.spec.decays
        if not axis or len(axis.options) < 2:
            return
        names = [RAW, *map(set_name, axis.options)]
        completed = [trial for trial in self._state.ranking() if trial.status == "completed"]
        # The leaders are the best quarter, or the best 3. At least 2 of them have to agree.
        leaders = completed[: max(len(completed) // 4, 3)]
        index = self._winner.best_index or 0
        beside_best = [e for n, e in enumerate(self._winner.evaluations) if abs(n - index) == 1]
        ema = build(EmaConfig, spec.config["ema"])
        for upward, decay in (False, axis.options[0]), (True, axis.options[-1]):
            # An EMA that never left its warm-up would be the same with any higher decay.
            if upward and ema.decay_in_force(1.0, self._winner.total_steps) <= decay:
                continue
            name = set_name(decay)
            agreeing = [trial for trial in leaders if trial.best and self._prefers(trial.best, name, names)]
            if self._winner not in agreeing or len(agreeing) < max(2, len(leaders) * _AGREEING_SHARE):
                continue
            # A neighbouring evaluation must agree, since a single one can be luck.
            if not any(self._prefers(evaluation, name, names) for evaluation in beside_best):
                continue
            listed = replace(axis, code=revisions.choice_code(axis.options))
            if revision := revisions.extended(spec, listed, Scale(DECAY, axis, []), upward, decay):
                finding = (
                    f"The best {DECAY}, {decay}, is the {'highest' if upward else 'lowest'} that was "
                    f"tracked, in {len(agreeing)} of the best {len(leaders)} trials."
                )
                yield Advice("edge", DECAY, finding, f"Try {revision.text}.", revision.code)

    def _prefers(self, evaluation: Evaluation, weights: str, names: list[str]) -> bool:
        scores = evaluation.scores
        if not scores.keys() >= set(names):
            return False
        costs = {name: self._cost(scores[name][self._state.spec.objective.metric]) for name in names}
        own = costs.pop(weights)
        return min(costs.values()) - own > _DECAY_GAIN * abs(own)

    def _still_improving(self) -> Iterator[Advice]:
        spec, winner = self._state.spec, self._winner
        curve = [evaluation for _, evaluation in ancestry(self._state, winner)]
        is_best_last = winner.evaluations[-1] is winner.best
        lengths = [(key, value) for key, value in flatten(spec.config).items() if key in LENGTHS and value]
        if len(curve) < 4 or not (is_best_last and lengths) or any(key in spec.space for key in LENGTHS):
            return
        earlier = [e for e in curve if e.step <= _EARLY_SHARE * curve[-1].step] or curve[:1]
        costs = [self._cost(evaluation.objective) for evaluation in curve]
        before = min(earlier, key=lambda evaluation: self._cost(evaluation.objective))
        # Each of the curve's last three tenths must be better on average than the one before it.
        length = max(len(curve) // 10, 1)
        tenths = [fmean(costs[len(costs) - (n + 1) * length :][:length]) for n in range(4)]
        is_steady = all(later < sooner for later, sooner in itertools.pairwise(tenths))
        if not is_steady or self._cost(before.objective) - costs[-1] <= _LATE_GAIN * abs(costs[-1]):
            return
        key, longer = lengths[0][0], 2 * lengths[0][1]
        finding = (
            f"The winner was still improving: {spec.objective.metric} went from "
            f"{number(before.objective)} to {number(curve[-1].objective)} after step {earlier[-1].step}."
        )
        yield Advice("still improving", key, finding, f"Try {key}={longer}.", repr(longer))


def _is_unstable(trial: Trial) -> bool:
    return trial.status == "diverged" or bool(trial.reset_steps)
