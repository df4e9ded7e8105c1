"""Telling a trial's own failure from one of its worker, or one that passes."""

from collections import Counter

from raytrain.errors import Failure

# How often a trial may meet an I/O error, or lose its worker, without getting any further.
TRIES = 3


class Retries:
    """An error counts as the trial's own once it has also happened on a fresh worker."""

    def __init__(self) -> None:
        self._setbacks: Counter[str] = Counter()
        self._moved: set[str] = set()
        self._own_errors: set[str] = set()
        # The slots whose latest trial has failed.
        self._suspects: set[str] = set()

    def may_repeat(self, trial_id: str) -> bool:
        """Count an I/O error or a crash. False if there have been too many."""
        self._setbacks[trial_id] += 1
        return self._setbacks[trial_id] < TRIES

    def progressed(self, trial_id: str) -> None:
        self._setbacks.pop(trial_id, None)

    def succeeded(self, slot: str) -> None:
        self._suspects.discard(slot)

    def blames_worker(self, trial_id: str, slot: str, failure: Failure) -> bool:
        """Whether the worker should be replaced, and the trial run again."""
        is_known = failure.signature in self._own_errors and slot not in self._suspects
        self._suspects.add(slot)
        if trial_id in self._moved:
            self._own_errors.add(failure.signature)
        elif not (is_known or failure.is_input_error):
            self._moved.add(trial_id)
            return True
        return False
