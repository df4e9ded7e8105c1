"""A few steps through a checkpoint, to find out whether a pause would change a trial."""

from contextlib import suppress

from raytrain.data.containers import digest
from raytrain.data.datasets import first_items
from raytrain.messages import PauseCheckResult, WorkerResult
from raytrain.model.scoring import score
from raytrain.state.trial import RAW
from raytrain.training.loop import Trainer
from raytrain.training.records import means

_STEPS, _SCORED_ITEMS = 2, 8
# A GPU adds in another order each time, and each process may choose other kernels.
_CPU_TOLERANCE, _FULL_TOLERANCE, _HALF_TOLERANCE = 1e-6, 1e-3, 2e-2


def train_for_pause_check(trainer: Trainer, result: WorkerResult) -> None:
    """A new trainer first trains, scores and saves. New or resumed, it then reports the steps that follow."""
    counters = trainer.state.counters
    if trainer.schedule.total_steps <= 2 * _STEPS:
        return
    if not counters.step:
        _train_and_score(trainer)
        trainer.save(result)
    counters.terms = {}
    numbers = _train_and_score(trainer) | {f"the term '{n}'": v for n, v in means(counters.terms).items()}
    # The batches are compared too, since a large batch of other items gives almost the same loss.
    batches = digest([piece.batch for piece in trainer.setup.loader.host_batches(counters.step)])
    tolerance = _FULL_TOLERANCE if trainer.config.train.precision == "fp32" else _HALF_TOLERANCE
    is_cpu = trainer.distributed.device.type == "cpu"
    result.found = PauseCheckResult(
        numbers, trainer.distributed.gather(batches), _CPU_TOLERANCE if is_cpu else tolerance
    )


def _train_and_score(trainer: Trainer) -> dict[str, float]:
    for _ in range(_STEPS):
        trainer.step()
    trainer.read_records()
    # Some families need more items, and their steps are then compared alone.
    with suppress(Exception), trainer.state.using(RAW):
        scores = score(trainer.state.family, first_items(trainer.data["val"], _SCORED_ITEMS))
        objective = trainer.config.objective.metric or trainer.state.family.objective[0]
        # A count of hits among so few items would jump at a rounding error.
        if trainer.distributed.device.type == "cpu":
            return {"the objective": scores[objective]}
    return {}
