"""The searches that take no notice of results."""

import random
from collections.abc import Sequence

from raytrain import seeds
from raytrain.search.searchers.base import Exhausted, Searcher
from raytrain.search.space import Params, Space
from raytrain.state.trial import Objective, Trial


class RandomSearch(Searcher):
    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        rng = random.Random(seeds.derive(self.seed, "random search", draw))
        return self.space.at([rng.random() for _ in self.space.dimensions])


class SobolSearch(Searcher):
    def __init__(self, space: Space, objective: Objective) -> None:
        super().__init__(space, objective)
        # SciPy scrambles in another way, which would change the trials of a stored sweep that grows.
        import torch

        self._engine = torch.quasirandom.SobolEngine(len(space.dimensions), scramble=True, seed=self.seed)
        self._double = torch.float64

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        engine = self._engine if draw >= self._engine.num_generated else self._engine.reset()
        if skipped := draw - engine.num_generated:
            engine.fast_forward(skipped)
        return self.space.at(engine.draw(dtype=self._double)[0].tolist())


class GridSearch(Searcher):
    def __init__(self, space: Space, objective: Objective) -> None:
        super().__init__(space, objective)
        # From the start on each resume: the space may have changed, and what was tried is rejected.
        self._points = space.grid()

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        if (point := next(self._points, None)) is None:
            raise Exhausted
        return point
