"""The searcher that a name or a Ray Tune object stands for."""

from typing import Any

from ray.tune.search import BasicVariantGenerator
from ray.tune.search import Searcher as TuneSearcher

from raytrain.errors import require, suggest
from raytrain.search.searchers.base import Searcher
from raytrain.search.searchers.foreign import ForeignSearch
from raytrain.search.searchers.simple import GridSearch, RandomSearch, SobolSearch
from raytrain.search.searchers.tpe import TpeSearch
from raytrain.search.searchers.zoom import ZoomSearch
from raytrain.search.space import Space
from raytrain.training.orders import Objective

SEARCHES = {
    "zoom": ZoomSearch,
    "sobol": SobolSearch,
    "random": RandomSearch,
    "grid": GridSearch,
    "tpe": TpeSearch,
}
DEFAULT_SEARCH = "zoom"


def make_searcher(search: Any, space: Space, objective: Objective) -> Searcher:
    if isinstance(search, TuneSearcher):
        return ForeignSearch(space, objective, search)
    name = "random" if isinstance(search, BasicVariantGenerator) else search
    require(isinstance(name, str), f"search must be a name or a Ray Tune searcher, got {search!r}")
    require(name in SEARCHES, f"unknown search '{name}': {suggest(name, SEARCHES)}")
    return SEARCHES[name if space.dimensions else "random"](space, objective)
