"""Which swept keys make a trial dearer, as the clock has shown it."""

import numpy as np
import scipy

# Only an effect at this p-value counts, and only in whole doublings. So the noise of the clock
# leaves a seeded sweep as it is, unless a key does change the cost.
_P_VALUE = 1e-4
# Every trial costs about this much to start and to record, which also hides the noise of tiny trials.
_LEAST_SECONDS = 0.25


def doublings(features: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """For each feature, how often a trial's cost doubles from its low end to its high one."""
    costs, chosen = np.log2(seconds + _LEAST_SECONDS), list[int]()
    found = np.zeros(features.shape[1])
    costs, rest = costs - costs.mean(), features - features.mean(axis=0)
    left = costs
    while (freedom := len(costs) - len(chosen) - 2) > 2 and rest.size:
        spread = np.square(rest).sum(axis=0) + 1e-9
        explained = np.square(left @ rest) / spread
        best = int(explained.argmax())
        ratio = explained[best] * freedom / (abs(left @ left - explained[best]) + 1e-9)
        if scipy.special.fdtrc(1, freedom, ratio) > _P_VALUE:
            break
        chosen.append(best)
        direction = rest[:, best] / spread[best] ** 0.5
        left, rest = left - direction * (direction @ left), rest - np.outer(direction, direction @ rest)
    if chosen:
        found[chosen] = np.linalg.lstsq((features - features.mean(axis=0))[:, chosen], costs, rcond=None)[0]
    return np.round(found) * (abs(found) > 0.9)
