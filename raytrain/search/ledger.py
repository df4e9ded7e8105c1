"""Between a trial's record and a worker: writes its orders, books their outcomes, and bounds its files."""

import math

from raytrain.config.trees import within
from raytrain.errors import Failure
from raytrain.results.archive import Archive
from raytrain.results.progress import say
from raytrain.results.record import Record, Trial
from raytrain.training.orders import Evaluation, Order, Outcome

# Short enough to answer Ctrl-C, and long enough to hide the round trip.
_ORDER_SECONDS = 1.0
# The older one stands in if the newest is damaged.
_CHECKPOINTS_PER_TRIAL = 2


class Ledger:
    def __init__(self, record: Record, archive: Archive, data_checksum: str, figures_at_end: bool) -> None:
        self._record, self._archive = record, archive
        self._data_checksum, self._figures_at_end = data_checksum, figures_at_end
        self._shown: set[str] = set()

    def order(self, trial: Trial) -> Order:
        """For a worker that is on the trial already."""
        cost = self._record.setup.objective.cost(trial.best.objective if trial.best else None)
        return Order(
            trial.id,
            _ORDER_SECONDS,
            save_at_end=self._record.setup.command == "train",
            figures_at_end=self._figures_at_end and not trial.origin,
            cost_to_beat=-math.inf if trial.origin else cost,
        )

    def first_order(self, trial: Trial) -> Order:
        order, phase = self.order(trial), trial.phases[-1]
        order.config = self._record.config_of(phase)
        if not any(within(key, *self._record.setup.data_keys) for key in phase.values):
            order.data_checksum = self._data_checksum
        while trial.checkpoints and not order.checkpoint:
            order.checkpoint = self._archive.get(trial.checkpoints[-1])
            if not order.checkpoint:
                damaged = trial.checkpoints.pop()
                fallback = trial.checkpoints[-1] if trial.checkpoints else "the start"
                say(f"Warning: {damaged} is missing or damaged. {trial.id} goes on from {fallback}")
        return order

    def book_time(self, trial: Trial, outcome: Outcome) -> None:
        for phase, seconds in outcome.seconds.items():
            trial.seconds[phase] = trial.seconds.get(phase, 0.0) + seconds
        trial.items += outcome.items
        trial.peak_memory_bytes = max(trial.peak_memory_bytes, outcome.peak_memory_bytes)

    def book(self, trial: Trial, outcome: Outcome) -> bool:
        """Whether the outcome has an evaluation that is news."""
        if outcome.total_steps:
            trial.step, trial.total_steps = outcome.step, outcome.total_steps
            trial.reset_steps, trial.parameter_count = outcome.reset_steps, outcome.parameter_count
        checkpoint = None
        if outcome.checkpoint:
            checkpoint = self._archive.put(
                f"checkpoints/{trial.id}-{trial.step}.safetensors", outcome.checkpoint
            )
            trial.checkpoints = [*(name for name in trial.checkpoints if name != checkpoint), checkpoint]
        trial.figures |= self.figures(trial, outcome)
        evaluation = outcome.evaluation
        if not evaluation or evaluation.step <= _known_until(trial):
            return False
        evaluation.phase, evaluation.checkpoint = len(trial.phases) - 1, checkpoint
        evaluation.seconds = sum(trial.seconds.values())
        self._add_evaluation(trial, evaluation, outcome.weights)
        return True

    def _add_evaluation(self, trial: Trial, evaluation: Evaluation, weights: bytes | None) -> None:
        cost = self._record.setup.objective.cost
        trial.evaluations.append(evaluation)
        if not trial.best or cost(evaluation.objective) < cost(trial.best.objective):
            trial.best_index = len(trial.evaluations) - 1
            name = f"weights/{trial.id}-{trial.step}.safetensors"
            trial.weights = self._archive.put(name, weights) if weights else None

    def figures(self, trial: Trial, outcome: Outcome) -> dict[str, str]:
        """Store the outcome's figures, and give their files by name."""
        if outcome.figures_failure and self._is_new(outcome.figures_failure):
            failure = outcome.figures_failure
            say(f"Warning: the figures of {trial.id} failed.\n{failure.traceback or failure.message}")
        return {
            name: self._archive.put(f"figures/{trial.id}-{outcome.step or 'best'}-{number}.png", content)
            for number, (name, content) in enumerate(outcome.figures.items())
        }

    def show_traceback(self, failure: Failure) -> None:
        if failure.traceback and self._is_new(failure):
            say(failure.traceback)

    def _is_new(self, failure: Failure) -> bool:
        is_new = failure.signature not in self._shown
        self._shown.add(failure.signature)
        return is_new

    def trim_checkpoints(self, trial: Trial, lent: str | None) -> None:
        recent = trial.checkpoints[-_CHECKPOINTS_PER_TRIAL:]
        trial.checkpoints = [name for name in trial.checkpoints if name in recent or name == lent]

    def close(self, trial: Trial) -> None:
        """Drop the files that nothing needs now that the trial has ended. A single run can go on later."""
        record = self._record
        if record.setup.command == "train":
            return
        trial.checkpoints = []
        kept = {other.id for other in [*record.candidates()[:1], *record.finalists()]}
        for other in record.trials:
            is_kept = other.id in kept or (other.is_baseline and other.objective is not None)
            if other.status != "running" and not is_kept:
                other.weights = None


def _known_until(trial: Trial) -> int:
    """Evaluations up to this step are repeats: the trial is catching up after a damaged checkpoint."""
    last = trial.evaluations[-1] if trial.evaluations else None
    return last.step if last and last.phase == len(trial.phases) - 1 else trial.phases[-1].step
