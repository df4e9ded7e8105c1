"""What to try next. A suggestion follows from the seed, its number and the trials so far."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from ray.tune.search import BasicVariantGenerator

from raytrain.errors import require, suggest
from raytrain.results.record import Trial
from raytrain.search.dimensions import Choice, Dimension
from raytrain.search.space import Params, Space
from raytrain.training import seeds
from raytrain.training.orders import Objective


class Exhausted(Exception):
    """There is nothing new left to try."""


class Searcher:
    def __init__(self, space: Space, objective: Objective) -> None:
        self.space, self.objective, self.seed = space, objective, space.config.seed

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params | None:
        """None means not yet: ask again when a trial has ended. Raises `Exhausted`."""
        raise NotImplementedError

    def reject(self, draw: int, twin: Trial) -> None:
        """The suggestion is not trained, because `twin` has the same settings."""

    def recall(self, trial: Trial) -> None:
        """On resuming, a trial that an earlier process drew."""

    def observe(self, trial: Trial, result: dict[str, Any]) -> None:
        """An evaluation."""

    def conclude(self, trial: Trial) -> None:
        """The trial has ended."""


class RandomSearch(Searcher):
    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        rng = random.Random(seeds.derive(self.seed, "random search", draw))
        return self.space.at([rng.random() for _ in self.space.dimensions])


class SobolSearch(Searcher):
    def __init__(self, space: Space, objective: Objective) -> None:
        super().__init__(space, objective)
        self._engine = torch.quasirandom.SobolEngine(len(space.dimensions), scramble=True, seed=self.seed)

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        point = self._engine.reset().fast_forward(draw).draw(dtype=torch.float64)
        return self.space.at(point[0].tolist())


class GridSearch(Searcher):
    def __init__(self, space: Space, objective: Objective) -> None:
        super().__init__(space, objective)
        # From the start on each resume: the space may have changed, and what was tried is rejected.
        self._points = space.grid()

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        if (point := next(self._points, None)) is None:
            raise Exhausted
        return point


class TpeSearch(SobolSearch):
    """Optuna's TPE, after an even spread of first points."""

    _FIRST_POINTS = 8

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        if sum(trial.status != "running" for trial in trials) < self._FIRST_POINTS:
            return super().suggest(draw, trials)
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=seeds.derive(self.seed, "tpe", draw), n_startup_trials=0)
        study = optuna.create_study(sampler=sampler)
        distributions: dict[str, Any] = {
            key: optuna.distributions.CategoricalDistribution([(n + 0.5) / count for n in range(count)])
            if (count := _category_count(dimension))
            else optuna.distributions.FloatDistribution(0, 1)
            for key, dimension in self.space.dimensions.items()
        }
        states = optuna.trial.TrialState
        for trial in trials:
            known = trial.phases[0].params
            positions = {
                key: d.position(known[key]) for key, d in self.space.dimensions.items() if key in known
            }
            params = {key: position for key, position in positions.items() if position is not None}
            cost = self.objective.cost(trial.objective)
            # TPE ranks a pruned trial by how far it came, then by its value; one with no value comes last.
            reached = {trial.evaluations[-1].number: cost} if trial.objective is not None else {}
            study.add_trial(
                optuna.trial.create_trial(
                    state={"completed": states.COMPLETE, "running": states.RUNNING}.get(
                        trial.status, states.PRUNED
                    ),
                    value=cost if trial.status == "completed" else None,
                    intermediate_values=reached,
                    params=params,
                    distributions={key: distributions[key] for key in params},
                )
            )
        asked = study.ask(distributions).params
        return self.space.at([asked[key] for key in self.space.dimensions])


def _category_count(dimension: Dimension) -> int:
    is_plain = isinstance(dimension, Choice) and not any(isinstance(o, Dimension) for o in dimension.options)
    return len(dimension.options) if isinstance(dimension, Choice) and is_plain else 0


SEARCHES = {"random": RandomSearch, "sobol": SobolSearch, "grid": GridSearch, "tpe": TpeSearch}
DEFAULT_SEARCH = "sobol"


def named_searcher(search: Any, space: Space, objective: Objective) -> Searcher:
    name = "random" if isinstance(search, BasicVariantGenerator) else search
    require(isinstance(name, str), f"search must be a name or a Ray Tune searcher, got {search!r}")
    require(name in SEARCHES, f"unknown search '{name}': {suggest(name, SEARCHES)}")
    return SEARCHES[name if space.dimensions else "random"](space, objective)
