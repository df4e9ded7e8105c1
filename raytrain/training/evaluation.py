"""Scoring a trial's raw weights and EMAs on the validation split, and reporting the best of them."""

import math
from collections.abc import Sequence

from raytrain.data.datasets import Data
from raytrain.messages import TrainRequest, WorkerResult
from raytrain.model.scoring import Metrics, score
from raytrain.state.objective import Objective
from raytrain.state.trial import RAW, Evaluation, finite_or_none
from raytrain.storage.files import File
from raytrain.training.distributed import DistributedContext
from raytrain.training.records import means
from raytrain.training.saver import Saver
from raytrain.training.setup import Setup
from raytrain.training.state import TrainingState

# The metrics of each weight set, by its name.
Scores = dict[str, Metrics]


def score_weight_sets(
    state: TrainingState, val: Data, distributed: DistributedContext, only: Sequence[str] = ()
) -> Scores:
    """Scores the raw weights and each EMA, or `only` the named ones.

    The ranks divide the weight sets and not the split, since a metric may be fitted on the whole split.
    """
    # BatchNorm sees other items on each rank, so the first rank's statistics count as the model's.
    averaged = [tensor for name, tensor in state.ema.state().items() if "/buffers/" in name]
    distributed.broadcast_tensors([*state.params.buffers.dense().values(), *averaged])
    representatives = {RAW: RAW} | state.ema.representatives(state.counters.updates)
    if only:
        representatives = {name: name for name in only}
    distinct, own = list(dict.fromkeys(representatives.values())), {}
    for name in distinct[distributed.rank :: distributed.size]:
        with state.using(name):
            own[name] = score(state.family, val)
    scores = {name: metrics for part in distributed.gather(own) for name, metrics in part.items()}
    return {name: scores[scored] for name, scored in representatives.items()}


def costs_of(scores: Scores, objective: Objective) -> dict[str, float]:
    """The objective of each weight set, with the sign that makes lower better."""
    return {name: objective.cost(objective.read(metrics)) for name, metrics in scores.items()}


def has_finite_best(scores: Scores, objective: Objective) -> bool:
    return math.isfinite(costs_of(scores, objective)[objective.best_of(scores)])


def describe(setup: Setup, scores: Scores, objective: Objective) -> Evaluation:
    """The scores at the current step, beside the rates and the mean terms since the evaluation before."""
    counters, best = setup.state.counters, objective.best_of(scores)
    training = {
        "lr": setup.config.optim.lr,
        "effective_lr": setup.lr(counters.step - 1),
        "updates": counters.updates,
        **{f"train_{name}": mean for name, mean in means(counters.terms).items()},
    }
    return Evaluation(
        counters.step,
        setup.schedule.evaluation_number(counters.step),
        {name: finite_or_none(metrics) for name, metrics in scores.items()},
        best,
        scores[best][objective.metric],
        finite_or_none(training),
    )


def add_best_weights(
    result: WorkerResult,
    request: TrainRequest,
    best: str,
    baseline_best: str,
    state: TrainingState,
    saver: Saver,
) -> None:
    """Adds each of the two weight sets to `result` if it beats the score that the request gives for it."""

    def weights_of(weight_set: str) -> File:
        with state.using(weight_set):
            return saver.weights(state)

    if result.rank_key < request.to_beat:
        result.weights = weights_of(best)
    is_added = result.weights and baseline_best == best
    if result.baseline_rank_key < request.baseline_to_beat and not is_added:
        result.baseline_weights = weights_of(baseline_best)
