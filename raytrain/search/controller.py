"""Keeps the slots of a pool busy with an agenda's trials."""

from collections import Counter
from collections.abc import Callable

from raytrain.cluster.pool import Lost, Pool
from raytrain.errors import Failure, InputError, RunError
from raytrain.results.archive import Archive
from raytrain.results.progress import Progress, say
from raytrain.results.record import Final, Record, Trial
from raytrain.search.agenda import Agenda
from raytrain.search.ledger import Ledger
from raytrain.search.stopping import Stopwatch
from raytrain.training.orders import Examination, Order, Outcome

_POLL_SECONDS = 0.2
# A trial fails when its worker has died this often with no checkpoint in between.
_CRASHES = 3
_FIRST_FAILURES = 3


class Controller:
    def __init__(
        self, record: Record, archive: Archive, ledger: Ledger, clock: Stopwatch, pool: Callable[[], Pool]
    ) -> None:
        """`pool` is first called when there is work, so a finished sweep starts no cluster."""
        self._record, self._archive, self._ledger, self._clock, self._pool = (
            record,
            archive,
            ledger,
            clock,
            pool,
        )
        self._progress = Progress(record)
        # The trial that each busy slot is on, and how many phases it had then.
        self._busy: dict[str, tuple[Trial, int]] = {}
        self._crashes: Counter[str] = Counter()
        self._agenda = Agenda([])
        # In this process: failures that an earlier one has reported must not bar the way for good.
        self._first_has_failed = False

    def train(self, agenda: Agenda, slots_to_keep: int = 1) -> bool:
        """Whether the agenda was finished. If not, the trials under way have saved where they stand."""
        self._agenda, agenda.on_end = agenda, self._ended
        try:
            while self._busy or (agenda.remaining() and not self._clock.must_stop()):
                if self._clock.grace_is_over():
                    break
                if not self._clock.must_stop():
                    self._pool().want(max(agenda.slots_needed(), slots_to_keep))
                    self._fill_slots()
                for slot, answer in self._pool().receive(_POLL_SECONDS):
                    self._take(slot, answer)
                if self._first_has_failed:
                    self._stop_if_all_fail()
                self._tick()
        finally:
            self._progress.close()
        return not agenda.remaining()

    def _training(self) -> set[str]:
        return {trial.id for trial, _ in self._busy.values()}

    def _tick(self) -> None:
        self._record.wall_seconds = self._clock.seconds()
        self._archive.save_when_due(self._record)
        self._progress.show(self._training())

    def _fill_slots(self) -> None:
        for slot in self._pool().slots():
            if not (trial := self._agenda.next_trial(self._training())):
                return
            self._send(slot, trial, self._ledger.first_order(trial))
            self._archive.changed(self._record)

    def _send(self, slot: str, trial: Trial, order: Order) -> None:
        self._busy[slot] = trial, len(trial.phases)
        self._pool().send(slot, order)

    def _take(self, slot: str, answer: Outcome | Lost) -> None:
        trial, phases = self._busy.pop(slot)
        if isinstance(answer, Lost):
            self._lose(trial, answer)
            return
        self._ledger.book_time(trial, answer)
        # The scheduler may have stopped or replaced the trial meanwhile.
        if trial.status != "running" or len(trial.phases) != phases:
            return
        if self._ledger.book(trial, answer):
            self._progress.evaluated(trial)
            self._agenda.evaluated(trial)
        if answer.divergence:
            self._agenda.end(trial, "diverged", Failure(answer.divergence))
        elif answer.failure and trial.status == "running":
            self._agenda.end(trial, "failed", answer.failure)
        if self._agenda.may_train(trial) and len(trial.phases) == phases:
            if not self._clock.must_stop():
                self._send(slot, trial, self._ledger.order(trial))
            elif not answer.checkpoint:
                self._send(slot, trial, Order(trial.id, seconds=0, save=True))
        if answer.checkpoint:
            self._crashes.pop(trial.id, None)
            self._ledger.trim_checkpoints(trial, self._agenda.lent_checkpoint(trial))
        if answer.checkpoint or answer.evaluation or answer.figures:
            self._archive.changed(self._record)

    def _lose(self, trial: Trial, lost: Lost) -> None:
        self._crashes[trial.id] += lost.is_to_blame
        if trial.status != "running":
            return
        if self._crashes[trial.id] < _CRASHES:
            say(f"{trial.id} lost its worker and goes on from its last checkpoint: {lost.reason}")
        else:
            message = f"its worker died {_CRASHES} times in a row: {lost.reason}"
            self._agenda.end(trial, "failed", Failure(message, signature="crash"))

    def _ended(self, trial: Trial) -> None:
        if trial.failure:
            self._ledger.show_traceback(trial.failure)
        self._first_has_failed |= trial.status == "failed" and trial in self._record.trials[:_FIRST_FAILURES]
        self._progress.ended(trial)
        self._ledger.close(trial)
        self._archive.changed(self._record)

    def _stop_if_all_fail(self) -> None:
        count = min(_FIRST_FAILURES, self._record.setup.trials)
        failures = [t.failure for t in self._record.trials[:count] if t.failure and t.status == "failed"]
        if len(failures) < count or len({failure.signature for failure in failures}) > 1:
            return
        if failures[0].is_input_error:
            raise InputError(failures[0].message)
        if count > 1:
            raise RunError(f"the first {count} trials failed alike: {failures[0].message}")

    def examine_winner(self) -> None:
        """Draw the winner's figures and score it on the test split, once."""
        record, winner = self._record, self._record.winner()
        if not (winner and winner.weights) or record.final_of(winner):
            return
        if not (winner.best and (weights := self._archive.get(winner.weights))):
            return
        config = record.config_of(winner.best_phase)
        for _ in range(_CRASHES):
            answer = self._ask(Examination(winner.id, config, weights, winner.best.step))
            if not isinstance(answer, Lost):
                break
        if isinstance(answer, Outcome):
            figures = self._ledger.figures(winner, answer)
            record.final = Final(winner.weights, answer.test, figures, answer.stand_in)
            if failure := answer.failure:
                say(f"Warning: the winner could not be tested.\n{failure.traceback or failure.message}")

    def _ask(self, order: Examination) -> Outcome | Lost | None:
        """The answer of any one slot. None if interrupted."""
        asked = None
        while not self._clock.is_interrupted:
            pool = self._pool()
            pool.want(1)
            if asked is None and (asked := next(iter(pool.slots()), None)):
                pool.send(asked, order)
            for slot, answer in pool.receive(_POLL_SECONDS):
                if slot == asked:
                    return answer
        return None
