"""The default search: a few opening trials, and then the proposals of the model of the learning curves."""

from collections.abc import Sequence

from raytrain.search.curve_model.model import CurveModel
from raytrain.search.searchers.base import Searcher
from raytrain.search.searchers.simple import SobolPoints
from raytrain.search.space import Params, Space
from raytrain.state.objective import Objective
from raytrain.state.trial import Trial

_EARLIER_LEADERS = 2


class GpSearch(Searcher):
    """The opening is a proxy's best point, or else an earlier sweep's best, the middle and Sobol points."""

    learns = True

    def __init__(self, space: Space, objective: Objective, model: CurveModel) -> None:
        super().__init__(space, objective)
        self._model, self._sobol = model, SobolPoints(space)

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        model = self._model
        if proposal := model.proposal():
            return self.space.at(proposal.units.tolist())
        leaders = model.hints[-1].leaders.tolist() if model.hints else []
        if model.has_proxy and leaders[model.rejections :]:
            return self.space.at(leaders[model.rejections])
        opening = [*leaders[:_EARLIER_LEADERS], [0.5] * len(self.space.dimensions)]
        return self.space.at(opening[draw]) if opening[draw:] else self._sobol.at(draw - len(opening))

    def reject(self, draw: int, twin: Trial) -> None:
        self._model.avoid_proposal()
