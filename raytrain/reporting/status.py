"""The status of a sweep and of its trials, as every table, page and command shows it."""

from typing import Literal

from raytrain.errors import InputError
from raytrain.state.state_file import read_state
from raytrain.state.sweep_state import SweepState
from raytrain.state.trial import Status, Trial
from raytrain.storage.folder import Folder
from raytrain.storage.locking import is_in_use

# A running sweep writes its page at least this often, unless the page is very large.
HEARTBEAT_SECONDS = 30.0


def trial_status(state: SweepState, trial: Trial) -> Status | Literal["paused"]:
    """A trial runs only while a worker is on it. One that ran out of time shows as stopped."""
    if trial.status != "running":
        return trial.status
    if state.status == "out_of_time":
        return "stopped"
    return "running" if state.status == "running" and trial.id in state.in_training else "paused"


def is_unfinished(state: SweepState, trial: Trial) -> bool:
    return trial_status(state, trial) in ("running", "paused")


def current_state(folder: Folder, is_checked: bool = False) -> SweepState:
    """The stored state. A killed sweep has stored that it runs, and is interrupted here."""
    try:
        state = read_state(folder, is_checked=is_checked)
        if state.status == "running" and not is_in_use(folder):
            # It was killed, unless it has ended just now.
            state = read_state(folder, is_quiet=True, is_checked=is_checked)
            state.status = "interrupted" if state.status == "running" else state.status
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error}") from error
    return state
