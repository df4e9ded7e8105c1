"""The searches that take no notice of results."""

import random
from collections.abc import Sequence

import numpy as np
import scipy

from raytrain import seeds
from raytrain.search.searchers.base import Exhausted, Searcher
from raytrain.search.space import Params, Space
from raytrain.state.objective import Objective
from raytrain.state.trial import Trial


class RandomSearch(Searcher):
    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        rng = random.Random(seeds.derive(self.seed, "random search", draw))
        return self.space.at([rng.random() for _ in self.space.dimensions])


class SobolSearch(Searcher):
    def __init__(self, space: Space, objective: Objective) -> None:
        super().__init__(space, objective)
        self._points = SobolPoints(space)

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        return self._points.at(draw)


class SobolPoints:
    def __init__(self, space: Space) -> None:
        # Given a generator, `seed` draws the same points as the `rng` that older releases of SciPy lack.
        generator = np.random.default_rng(seeds.derive(space.seed, "sobol"))
        self._space, self._engine = space, scipy.stats.qmc.Sobol(len(space.dimensions), seed=generator)

    def at(self, number: int) -> Params:
        engine = self._engine if number >= self._engine.num_generated else self._engine.reset()
        if skipped := number - engine.num_generated:
            engine.fast_forward(skipped)
        return self._space.at(engine.random()[0].tolist())


class GridSearch(Searcher):
    def __init__(self, space: Space, objective: Objective) -> None:
        super().__init__(space, objective)
        # A resume walks the grid from its start, since the space may have changed. Tried points are rejected.
        self._points = space.grid()

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        if (point := next(self._points, None)) is None:
            raise Exhausted
        return point
