"""How much each swept key matters, by Optuna's PED-ANOVA."""

from raytrain.results.record import Record
from raytrain.results.reporting.comparing import Comparison
from raytrain.results.reporting.evidence import ranks
from raytrain.results.reporting.scales import Scale

# The method sets the best trials against all of them, and asks for at least five of the best.
_MIN_BEST_TRIALS, _BEST_SHARE = 5, 0.1
_MIN_TRIALS, _MIN_TRIALS_PER_KEY = 12, 3


def trials_needed(key_count: int) -> int:
    return max(_MIN_TRIALS, _MIN_TRIALS_PER_KEY * key_count)


def importances(record: Record, comparison: Comparison, scales: dict[str, Scale]) -> dict[str, float]:
    """Shares that sum to 1, largest first. Nothing if the best trials are no different from the rest."""
    import optuna
    from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

    places = {key: [scale.place(p.values[key]) for p in comparison.points] for key, scale in scales.items()}
    distributions: dict[str, BaseDistribution] = {
        key: FloatDistribution(min(own), max(own))
        if scales[key].numbers
        else CategoricalDistribution(sorted(set(own)))
        for key, own in places.items()
    }
    costs = ranks([record.setup.objective.cost(point.objective) for point in comparison.points])
    share = max(_BEST_SHARE, _MIN_BEST_TRIALS / len(costs))
    if sorted(costs)[int(share * len(costs)) - 1] == max(costs):
        return {}
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials(
        optuna.trial.create_trial(
            params={key: own[index] for key, own in places.items()}, distributions=distributions, value=cost
        )
        for index, cost in enumerate(costs)
    )
    evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=share)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)
