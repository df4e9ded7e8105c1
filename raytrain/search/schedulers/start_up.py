"""What it costs to start a script, beside its training."""

import statistics
from collections import deque
from collections.abc import Iterable, Sequence

from raytrain.state.trial import Evaluation

_RECENT_RUNS = 8


class StartUp:
    """Measured on the clock, so only a sweep of a script uses it, and only for decisions that are stored."""

    def __init__(self) -> None:
        # Each of these completed runs has its first evaluation, and its seconds for each later one.
        self._runs: deque[tuple[Evaluation, float]] = deque(maxlen=_RECENT_RUNS)

    def learn(self, evaluations: Sequence[Evaluation]) -> None:
        if evaluations[1:]:
            first, last = evaluations[0], evaluations[-1]
            self._runs.append((first, (last.seconds - first.seconds) / (last.number - first.number)))

    def in_evaluations(self, firsts: Iterable[Evaluation]) -> float:
        """`firsts` are further trials' first evaluations. The quickest counts, as some starts are cold."""
        if not self._runs:
            return 0.0
        pace = max(statistics.median(pace for _, pace in self._runs), 1e-9)
        firsts = [*firsts, *(first for first, _ in self._runs)]
        return max(min(first.seconds / pace - first.number for first in firsts), 0.0)
