"""How a sweep's seconds and trials are shared out among its sizes."""

import math
from bisect import bisect_left
from collections.abc import Sequence

# The proxies first get this many full trainings' worth of seconds, and then this part of the full size's.
FIRST_TRAININGS, LATER_SHARE = 0.75, 0.15
# Only a dry run measures a proxy beforehand. Elsewhere it is assumed to cost this share of a full training.
USUAL_COST = 0.05
# This share of the trials is kept for the full size.
_FULL_SHARE = 0.15
# With early stopping, a trial trains about this share of its run.
TRAINED_SHARE = 0.35


def proxy_shares(count: int) -> list[float]:
    """Of the proxies' seconds. Each gets a third of the one before, since it only has to correct that one."""
    weights = [3**-number for number in range(count)]
    return [weight / sum(weights) for weight in weights]


def kept_for_full_size(trials: int) -> int:
    return math.ceil(_FULL_SHARE * trials)


def planned_trials(
    cost_shares: Sequence[float], trials: int, most_at_full_size: int | None = None
) -> list[int]:
    """About how many trials each proxy gets, and last the full size. A cost is a share of a full training."""
    if not cost_shares:
        return [trials]

    def affordable(full_trials: int) -> list[float]:
        trainings = FIRST_TRAININGS + LATER_SHARE * TRAINED_SHARE * full_trials
        pairs = zip(proxy_shares(len(cost_shares)), cost_shares, strict=True)
        return [trainings * share / (TRAINED_SHARE * cost) for share, cost in pairs]

    fewest = kept_for_full_size(trials)
    full = bisect_left(range(trials), trials, fewest, key=lambda count: count + int(sum(affordable(count))))
    if most_at_full_size and full > most_at_full_size:
        return [*map(int, affordable(most_at_full_size)), most_at_full_size]
    wanted = affordable(full)
    counts = [int(count * (trials - full) / sum(wanted)) for count in wanted]
    return [trials - full - sum(counts[1:]), *counts[1:], full]
