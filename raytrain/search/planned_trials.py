"""How a sweep's trials will be shared out among its sizes, for the dry run and the time left."""

import math
from bisect import bisect_left
from collections.abc import Sequence

# The proxies first get this many full trainings' worth of seconds, and then this part of the full size's.
_FIRST_TRAININGS, _LATER_SHARE = 0.75, 1 / 3
# This share of the trials is kept for the full size.
_FULL_SHARE = 0.15
# With early stopping, a trial trains about this share of its run.
_TRAINED_SHARE = 0.35
# Only a dry run measures a proxy beforehand. Elsewhere it is assumed to cost this share of a full training.
USUAL_COST = 0.05


def planned_trials(cost_shares: Sequence[float], trials: int) -> list[int]:
    """About how many trials each proxy gets, and last the full size. A cost is a share of a full training."""
    if not cost_shares:
        return [trials]

    def affordable(full_trials: int) -> list[float]:
        trainings = _FIRST_TRAININGS + _LATER_SHARE * _TRAINED_SHARE * full_trials
        return [trainings / len(cost_shares) / (_TRAINED_SHARE * share) for share in cost_shares]

    fewest = min(math.ceil(_FULL_SHARE * trials), trials)
    full = bisect_left(range(trials), trials, fewest, key=lambda count: count + int(sum(affordable(count))))
    wanted = affordable(full)
    counts = [int(count * (trials - full) / sum(wanted)) for count in wanted]
    return [trials - full - sum(counts[1:]), *counts[1:], full]
