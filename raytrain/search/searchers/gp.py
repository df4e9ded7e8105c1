"""The default search: a few opening trials, and then the proposals of the model of the learning curves."""

from collections.abc import Sequence

from raytrain.search.curve_model.model import CurveModel
from raytrain.search.searchers.base import Searcher
from raytrain.search.searchers.simple import SobolPoints
from raytrain.search.space import Params, Space
from raytrain.state.objective import Objective
from raytrain.state.trial import Trial


class GpSearch(Searcher):
    """The opening has the best points of an earlier sweep, the middle of the ranges, and Sobol points."""

    learns = True

    def __init__(self, space: Space, objective: Objective, model: CurveModel) -> None:
        super().__init__(space, objective)
        self._model, keys = model, len(space.dimensions)
        self._opening = [*(units.tolist() for units in model.earlier_leaders), [0.5] * keys]
        self._sobol = SobolPoints(space)

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        if proposal := self._model.proposal():
            return self.space.at(proposal.units.tolist())
        if draw < len(self._opening):
            return self.space.at(self._opening[draw])
        return self._sobol.at(draw - len(self._opening))

    def reject(self, draw: int, twin: Trial) -> None:
        self._model.avoid_proposal()
