"""Retraining the finalists and the baseline on fresh seeds, and saying who is really better."""

import itertools
import math
import statistics

from raytrain.config.schema import DECAY
from raytrain.errors import Failure
from raytrain.search.trial_queue import TrialQueue
from raytrain.state.findings import Confirmation, Contender
from raytrain.state.objective import Objective
from raytrain.state.sweep_state import FINALISTS, SweepState
from raytrain.state.trial import ConfigSegment, Status, Trial

_CONFIDENCE = 0.95


def fresh_seeds(state: SweepState, count: int) -> list[int]:
    base = state.spec.config["seed"]
    used = {trial.segments[0].values.get("seed", base) for trial in state.trials}
    used.update(state.spec.average_over.get("seed", []))
    return list(itertools.islice((seed for seed in itertools.count(base + 1) if seed not in used), count))


def challengers(state: SweepState) -> list[Trial]:
    """The finalists. The baseline joins them if it leads, with a decay that the config does not have."""
    leads = state.candidates()[:1] == [state.baseline] and not state.is_unchanged_baseline(state.trials[0])
    return [*state.trials[: bool(leads)], *state.finalists()]


def seed_runs_for(state: SweepState, seeds: list[int]) -> list[Trial]:
    """The runs that a confirmation needs, added to the state unless it has them."""
    known = {run.id: run for run in state.seed_runs}
    swept = state.spec.decays.options if state.spec.decays else []
    runs = []
    for seed, trial in itertools.product(seeds, [*filter(None, [state.baseline]), *state.finalists()]):
        name, segment = f"{trial.id}-seed{seed}", trial.best_segment
        if name not in known:
            values = segment.values | {"seed": seed}
            if isinstance(decays := values.get(DECAY), list):
                # The swept decays may have been edited since this trial ran.
                values[DECAY] = sorted({*decays, *swept})
            known[name] = Trial(name, [ConfigSegment(segment.params, values)], source_trial=trial.id)
            state.seed_runs.append(known[name])
        runs.append(known[name])
    return runs


def _repeats(state: SweepState, run: Trial) -> bool:
    """Whether a run on a fresh seed has given the very scores of its trial."""
    source = next(trial for trial in state.trials if trial.id == run.source_trial)
    pairs = zip(source.curve, run.curve, strict=False)
    return run.status == "completed" and all(ours.objective == theirs.objective for ours, theirs in pairs)


def forget_repeats(state: SweepState) -> None:
    """For when the seed may have begun to matter."""
    kept = [run for run in state.seed_runs if not _repeats(state, run)]
    if len(kept) < len(state.seed_runs):
        state.seed_runs, state.confirmation = kept, None


class ConfirmingQueue(TrialQueue):
    """Gives up the later runs if the first ones only repeat their trials' scores.

    A script that gets no seed is likely to, so one run shows it, and the others wait for that one. With a
    seed it takes several runs, since a coarse metric can repeat by chance.
    """

    def __init__(self, state: SweepState, runs: list[Trial]) -> None:
        super().__init__(runs)
        self._state, self._runs = state, runs
        self._first = runs[: FINALISTS + 1 if state.spec.takes_seed else 1]
        self._stop_if_futile()

    def is_futile(self) -> bool:
        completed = [run for run in self._runs if run.status == "completed"]
        return all(_repeats(self._state, run) for run in self._first + completed)

    def may_train(self, trial: Trial) -> bool:
        is_due = self._state.spec.takes_seed or trial is self._first[0] or self._first[0].status != "running"
        return is_due and super().may_train(trial)

    def end(self, trial: Trial, status: Status, failure: Failure | None = None) -> None:
        super().end(trial, status, failure)
        self._stop_if_futile()

    def _stop_if_futile(self) -> None:
        for run in list(self.unfinished.values()) if self.is_futile() else []:
            run.status = "stopped"
            del self.unfinished[run.id]
            self._state.seed_runs.remove(run)


def conclude(state: SweepState, runs: list[Trial], seeds: list[int], is_futile: bool) -> Confirmation:
    objective, own = state.spec.objective, state.baseline
    runs = [run for run in runs if run.status != "stopped" or run.id in state.stopped]

    def contender(trial: Trial, weight_sets: list[str]) -> Contender:
        # The score of a run that the user has stopped does not compare with those of whole runs.
        bests = [
            None if run.status == "stopped" else run.best_among(objective, weight_sets)
            for run in runs
            if run.source_trial == trial.id
        ]
        values = [best.objective if best and objective.is_met(best.metrics) else None for best in bests]
        return Contender(trial.id, values, weight_sets=weight_sets if state.spec.decays else [])

    # A finalist keeps the decay that it has won with. The best of several on each seed would flatter it.
    finalists = [
        contender(t, [t.best.weights] if state.spec.decays and t.best else []) for t in challengers(state)
    ]
    baseline = contender(own, state.spec.baseline_sets) if own else None
    if is_futile:
        contenders = [*filter(None, [baseline]), *finalists]
        leader = next(t for t in state.candidates() if any(t.id == each.trial_id for each in contenders))
        return Confirmation(seeds[: len(contenders[0].objectives)], contenders, leader.id, "unknown", True)
    confirmation = judged(
        baseline, finalists, seeds, objective, may_choose_baseline=bool(own and own.weights)
    )
    if confirmation.chosen_contender.mean is None and own and state.candidates()[0] is own:
        confirmation.chosen = own.id
    return confirmation


def judged(
    baseline: Contender | None,
    finalists: list[Contender],
    seeds: list[int],
    objective: Objective,
    may_choose_baseline: bool = True,
) -> Confirmation:
    """A finalist must get through every seed. The baseline need not, as then anything would beat it."""
    contenders = [*filter(None, [baseline]), *finalists]
    for contender in contenders:
        values = [value for value in contender.objectives if value is not None]
        if len(values) >= (max(len(seeds) / 2, 2) if contender is baseline else len(seeds)):
            contender.mean, contender.deviation = statistics.fmean(values), statistics.stdev(values)
    scores = sorted({value for each in contenders for value in each.objectives if value is not None})
    resolution = min((higher - lower for lower, higher in itertools.pairwise(scores)), default=0)
    for finalist in finalists:
        if finalist.mean is not None and baseline and baseline.mean is not None:
            pairs = zip(baseline.objectives, finalist.objectives, strict=True)
            gains = [
                objective.cost(theirs) - objective.cost(ours) for theirs, ours in pairs if theirs is not None
            ]
            finalist.gain = statistics.fmean(gains)
            # Seeds that change nothing are one seed.
            if any(each.deviation for each in contenders):
                finalist.interval = _interval(gains, len(finalists), resolution)
    chosen = min(finalists, key=lambda each: objective.cost(each.mean))
    if baseline and baseline.mean is not None and may_choose_baseline and (chosen.gain or 0) <= 0:
        chosen = baseline
    confirmation = Confirmation(seeds, contenders, chosen.trial_id, "unknown")
    if chosen is baseline:
        confirmation.verdict = "baseline"
    elif chosen.interval:
        low, high = chosen.interval
        confirmation.verdict = "better" if low > 0 else "tie" if high >= 0 else "baseline"
    return confirmation


def _interval(gains: list[float], comparisons: int, resolution: float) -> list[float]:
    """Student's interval for the mean gain, widened (Bonferroni) since the best of several is chosen.

    A few gains in a coarse metric, such as an accuracy, are often equal. So their deviation counts as at
    least that of rounding two scores to `resolution`.
    """
    from scipy.special import stdtrit

    quantile = float(stdtrit(len(gains) - 1, 1 - (1 - _CONFIDENCE) / 2 / comparisons))
    margin = quantile * max(statistics.stdev(gains), resolution / math.sqrt(6)) / math.sqrt(len(gains))
    return [statistics.fmean(gains) - margin, statistics.fmean(gains) + margin]
