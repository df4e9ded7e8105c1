"""The searcher that a name or a Ray Tune object stands for."""

from typing import Any

from ray.tune.search import Searcher as TuneSearcher

from raytrain.errors import require, suggest
from raytrain.search.searchers.base import Searcher
from raytrain.search.searchers.simple import GridSearch, RandomSearch, SobolSearch
from raytrain.search.searchers.tpe import TpeSearch
from raytrain.search.searchers.tune_searcher import TuneSearcherAdapter
from raytrain.search.searchers.zoom import ZoomSearch
from raytrain.search.space import Space
from raytrain.state.trial import Objective

SEARCHES: dict[str, type[Searcher]] = {"zoom": ZoomSearch, "sobol": SobolSearch, "random": RandomSearch}
SEARCHES |= {"grid": GridSearch, "tpe": TpeSearch}
DEFAULT_SEARCH = "zoom"


def make_searcher(search: Any, space: Space, objective: Objective) -> Searcher:
    if isinstance(search, TuneSearcher):
        return TuneSearcherAdapter(space, objective, search)
    require(isinstance(search, str), f"search must be a name or a ray.tune.search.Searcher, got {search!r}")
    require(search in SEARCHES, f"unknown search '{search}': {suggest(search, SEARCHES)}")
    return SEARCHES[search if space.dimensions else "random"](space, objective)
