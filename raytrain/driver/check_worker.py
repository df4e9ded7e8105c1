"""A worker that is borrowed before a job, for checks that the driver cannot or should not run itself."""

import math
import os
import sys
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

from raytrain.cluster.pool import Pool
from raytrain.cluster.ray_log import LOG_FILE
from raytrain.driver.asking import ask, why_unanswered
from raytrain.driver.options import Options
from raytrain.driver.stopping import StopCondition
from raytrain.errors import InputError, RunError
from raytrain.output import logger
from raytrain.state.messages import CheckRequest, WorkerResult
from raytrain.state.spool import open_spool
from raytrain.state.storage import Folder
from raytrain.trainables.protocol import Trainable

_LOG_LINES = 30


def is_on_cluster(options: Options) -> bool:
    address = options.address or os.environ.get("RAY_ADDRESS") or "local"
    # Whoever has connected to Ray has imported it, and importing it here would take a second.
    return options.use_ray and (
        address != "local" or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    )


class CheckWorker:
    """Starts nothing until it is asked. `stack` ends what it has started."""

    def __init__(self, options: Options, stack: ExitStack) -> None:
        self._options, self._stack = options, stack
        self._pool: Pool | None = None
        self._folder: Folder | None = None
        self._stop = StopCondition(0, options.budget_seconds)
        self.is_on_cluster = is_on_cluster(options)

    def answer(self, trainable: Trainable, request: CheckRequest) -> Any:
        try:
            result = self._ask(trainable, request)
        except RunError:
            # The log goes with the temporary folder.
            if self._folder and self._folder.has(LOG_FILE):
                lines = self._folder.read(LOG_FILE).decode(errors="replace").splitlines()
                logger.info("\n".join([f"The end of {LOG_FILE}:", *lines[-_LOG_LINES:]]))
            raise
        for warning in result.warnings:
            logger.warning(warning)
        if (failure := result.failure) and failure.is_input_error:
            raise InputError(failure.message)
        if failure:
            raise RunError(f"checking the model and the data failed on a worker.\n{failure.traceback}")
        return result.found

    def _ask(self, trainable: Trainable, request: CheckRequest) -> WorkerResult:
        self._pool = self._pool or self._open_pool(trainable)
        answer = ask(self._pool, request, self._stop, self._options.timeout_seconds or math.inf)
        assert answer, "nothing interrupts this stop condition"
        if not isinstance(answer, WorkerResult):
            raise RunError(f"the model and the data could not be checked: {why_unanswered(answer)}")
        return answer

    def _open_pool(self, trainable: Trainable) -> Pool:
        # This loads Ray Train.
        from raytrain.cluster.startup import ray_pool

        # The output folder is not touched until the checks have passed.
        self._folder = Folder(self._stack.enter_context(TemporaryDirectory(prefix="checks-")))
        spool = self._stack.enter_context(open_spool(self._folder))
        return self._stack.enter_context(ray_pool(trainable, self._options.address, 1, spool))
