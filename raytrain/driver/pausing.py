"""Finding out before a sweep whether a checkpoint holds all of a trial."""

from collections.abc import Callable
from dataclasses import replace

from raytrain.cluster.pool import Pool
from raytrain.driver.asking import ask
from raytrain.driver.stopping import StopCondition
from raytrain.driver.trial_store import TrialStore
from raytrain.state.files import File
from raytrain.state.messages import PauseCheckRequest, WorkerResult
from raytrain.state.trial import ConfigSegment


def check_pausing(store: TrialStore, pool: Callable[[], Pool], stop: StopCondition, slots: int) -> None:
    """The baseline trains a few steps, and a new process repeats the last of them from a checkpoint."""
    # A graph would be captured only to be dropped.
    baseline = ConfigSegment({}, {"train.capture": False})
    config, checksum = store.state.config_of(baseline), store.data_checksum(baseline)
    request = PauseCheckRequest("checks", 0, config=config, data_checksum=checksum, must_be_exact=True)

    def answer(request: PauseCheckRequest) -> WorkerResult | None:
        result = None if stop.must_stop() else ask(pool(), request, stop, 0, slots)
        if not isinstance(result, WorkerResult):
            return None
        # The trials give the same warnings, unless they continue from their start.
        store.receive(replace(result, warnings=[]))
        return result

    # If the baseline fails by itself, its trial will say why.
    if not ((straight := answer(request)) and straight.found and straight.checkpoint):
        return
    checkpoint: File = store.state.file(straight.checkpoint.name)
    if resumed := answer(replace(request, checkpoint=checkpoint)):
        if resumed.found:
            store.never_pause(straight.found.difference(resumed.found))
        elif resumed.failure and not (resumed.is_io_error or resumed.failure.is_out_of_memory):
            store.never_pause(f"after a checkpoint, training fails with {resumed.failure.message}")
