"""Retraining the finalists and the baseline on fresh seeds, and saying who is really better."""

import itertools
import math
import statistics

from raytrain.config.schema import DECAY
from raytrain.state.sweep_state import Confirmation, Contender, SweepState
from raytrain.state.trial import ConfigSegment, Objective, Trial

_CONFIDENCE = 0.95


def fresh_seeds(state: SweepState, count: int) -> list[int]:
    base = state.spec.config["seed"]
    used = {trial.segments[0].values.get("seed", base) for trial in state.trials}
    return list(itertools.islice((seed for seed in itertools.count(base + 1) if seed not in used), count))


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


def conclude(
    runs: list[Trial], seeds: list[int], objective: Objective, own: Trial | None
) -> Confirmation | None:
    """`runs` are in the order of `seed_runs_for`. `own` is the baseline, if the sweep has one.

    None if nothing that has weights got through every seed.
    """
    contenders: dict[str, Contender] = {}
    for run in runs:
        assert run.source_trial
        contender = contenders.setdefault(run.source_trial, Contender(run.source_trial, []))
        contender.objectives.append(run.objective)
    baseline = contenders[own.id] if own else None
    finalists = [contender for contender in contenders.values() if contender is not baseline]
    for contender in contenders.values():
        values = [value for value in contender.objectives if value is not None]
        if len(values) == len(seeds):
            contender.mean, contender.deviation = statistics.fmean(values), statistics.stdev(values)
    for finalist in finalists:
        if finalist.mean is not None and baseline and baseline.mean is not None:
            pairs = zip(baseline.objectives, finalist.objectives, strict=True)
            gains = [objective.cost(theirs) - objective.cost(ours) for theirs, ours in pairs]
            finalist.gain, finalist.interval = statistics.fmean(gains), _interval(gains, len(finalists))
    eligible = [baseline, *finalists] if baseline and own and own.weights else finalists
    chosen = min(eligible, key=lambda contender: objective.cost(contender.mean))
    if chosen.mean is None:
        return None
    confirmation = Confirmation(seeds, list(contenders.values()), chosen.trial_id, "unknown")
    if chosen is baseline:
        confirmation.verdict = "baseline"
    elif chosen.interval:
        low, high = chosen.interval
        confirmation.verdict = "better" if low > 0 else "tie" if high >= 0 else "baseline"
    return confirmation


def _interval(gains: list[float], comparisons: int) -> list[float]:
    """Student's interval for the mean gain, widened (Bonferroni) since the best of several is chosen."""
    from scipy.special import stdtrit

    quantile = float(stdtrit(len(gains) - 1, 1 - (1 - _CONFIDENCE) / 2 / comparisons))
    margin = quantile * statistics.stdev(gains) / math.sqrt(len(gains))
    return [statistics.fmean(gains) - margin, statistics.fmean(gains) + margin]
