"""The searches that take no notice of results."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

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
        engine = _scipys_sobol if space.trainable.is_script else _torchs_sobol
        self._engine, self._draw = engine(len(space.dimensions), self.seed)

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        engine = self._engine if draw >= self._engine.num_generated else self._engine.reset()
        if skipped := draw - engine.num_generated:
            engine.fast_forward(skipped)
        return self.space.at(self._draw()[0].tolist())


def _torchs_sobol(dimensions: int, seed: int) -> tuple[Any, Callable]:
    """SciPy scrambles in another way, which would change the trials of a stored sweep that grows."""
    import torch

    engine = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=seed)
    return engine, partial(engine.draw, dtype=torch.float64)


def _scipys_sobol(dimensions: int, seed: int) -> tuple[Any, Callable]:
    """Spares the sweep of a script the import of torch."""
    from scipy.stats import qmc

    engine = qmc.Sobol(dimensions, rng=seeds.derive(seed, "sobol"))
    return engine, engine.random


class GridSearch(Searcher):
    def __init__(self, space: Space, objective: Objective) -> None:
        super().__init__(space, objective)
        # From the start on each resume: the space may have changed, and what was tried is rejected.
        self._points = space.grid()

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        if (point := next(self._points, None)) is None:
            raise Exhausted
        return point
