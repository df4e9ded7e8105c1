"""Optuna's TPE, after startup trials from a Sobol sequence."""

import warnings
from collections.abc import Sequence
from typing import Any

from raytrain import seeds
from raytrain.search.dimensions import Choice, Dimension
from raytrain.search.searchers.simple import SobolSearch
from raytrain.search.space import Params
from raytrain.state.trial import Trial

_STARTUP_TRIALS = 8


class TpeSearch(SobolSearch):
    learns = True

    def suggest(self, draw: int, trials: Sequence[Trial]) -> Params:
        if sum(not _is_pending(trial) for trial in trials) < _STARTUP_TRIALS:
            return super().suggest(draw, trials)
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with warnings.catch_warnings():
            # Optuna 4 calls the last two arguments experimental. They are the defaults of Optuna 5.
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            sampler = optuna.samplers.TPESampler(
                seed=seeds.derive(self.seed, "tpe", draw),
                n_startup_trials=0,
                multivariate=True,
                constant_liar=True,
            )
        study = optuna.create_study(sampler=sampler)
        distributions: dict[str, Any] = {
            key: optuna.distributions.CategoricalDistribution([(n + 0.5) / count for n in range(count)])
            if (count := _category_count(dimension))
            else optuna.distributions.FloatDistribution(0, 1)
            for key, dimension in self.space.dimensions.items()
        }
        states = optuna.trial.TrialState
        for trial in trials:
            known = trial.segments[0].params
            params = {
                k: unit for k, unit in self.space.positions(known).items() if k in known and unit is not None
            }
            cost = self.objective.cost(trial.objective)
            # TPE ranks pruned trials by their last step and then their value. Those without one come last.
            intermediate = {trial.evaluations[-1].number: cost} if trial.objective is not None else {}
            ended = states.COMPLETE if trial.status == "completed" else states.PRUNED
            study.add_trial(
                optuna.trial.create_trial(
                    state=states.RUNNING if _is_pending(trial) else ended,
                    value=cost if trial.status == "completed" else None,
                    intermediate_values=intermediate,
                    params=params,
                    distributions={key: distributions[key] for key in params},
                )
            )
        asked = study.ask(distributions).params
        return self.space.at([asked[key] for key in self.space.dimensions])


def _is_pending(trial: Trial) -> bool:
    """A paused trial counts by its score so far, since TPE avoids pending trials as if they were poor."""
    return trial.status == "running" and trial.objective is None


def _category_count(dimension: Dimension) -> int:
    """The count is 0 unless the dimension is a choice among plain values."""
    is_plain = isinstance(dimension, Choice) and not any(isinstance(o, Dimension) for o in dimension.options)
    return len(dimension.options) if isinstance(dimension, Choice) and is_plain else 0
