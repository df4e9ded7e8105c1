"""What to try next. A suggestion follows from the seed, its number and the trials so far."""

from collections.abc import Sequence

from raytrain.search.space import Params, Space
from raytrain.state.objective import Objective
from raytrain.state.trial import Evaluation, Trial


class Exhausted(Exception):
    """There is nothing new left to try."""


class Searcher:
    """Only `suggest` is needed. The other methods serve a searcher that keeps a state of its own."""

    # A searcher learns if results change what it suggests.
    learns = False

    def __init__(self, space: Space, objective: Objective) -> None:
        self.space, self.objective, self.seed = space, objective, space.seed

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params | None:
        """None means not yet: ask again when a trial has ended. Raises `Exhausted`."""
        raise NotImplementedError

    def reject(self, draw: int, twin: Trial) -> None:
        """The suggestion is not trained, because `twin` has the same settings."""

    def recall(self, trial: Trial) -> None:
        """On resuming, a trial that an earlier process drew."""

    def observe(self, trial: Trial, evaluation: Evaluation) -> None:
        """The trial has a new evaluation."""

    def conclude(self, trial: Trial) -> None:
        """The trial has ended."""
