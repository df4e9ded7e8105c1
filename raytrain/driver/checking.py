"""Where the checks before a job run: in a child on this machine, or on a worker that is borrowed for them."""

import math
import os
import sys
from contextlib import ExitStack, closing, suppress
from tempfile import TemporaryDirectory

from raytrain.cluster.pool import LocalPool, Pool
from raytrain.cluster.ray_log import LOG_FILE
from raytrain.driver.asking import ask
from raytrain.driver.options import Options
from raytrain.driver.stopping import StopCondition
from raytrain.errors import InputError, RunError
from raytrain.messages import CheckRequest, WorkerResult
from raytrain.output import logger
from raytrain.storage.folder import Folder
from raytrain.storage.spool import open_spool
from raytrain.trainables.protocol import NodeFiles, Trainable, Worker
from raytrain.trials.launcher import HostSpec
from raytrain.trials.parents import Parents

_LOG_LINES = 30


def is_on_cluster(options: Options) -> bool:
    address = options.address or os.environ.get("RAY_ADDRESS") or "local"
    # Whoever has connected to Ray has imported it, and importing it here would take a second.
    return options.use_ray and (
        address != "local" or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    )


class Checks:
    """A `Checker`. It starts nothing until it is asked, and may be asked again after it was closed."""

    def __init__(self, options: Options, is_dry_run: bool = False) -> None:
        self._options, self._is_dry_run, self._stack = options, is_dry_run, ExitStack()
        self._borrowed: Pool | None = None
        self._folder: Folder | None = None
        self._parents: Parents | None = None
        self.shown: set[str] = set()
        self.is_on_cluster = is_on_cluster(options)

    def __enter__(self) -> "Checks":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def parents(self, trainable: Trainable) -> Parents:
        """Without Ray, the trials are forked from those that have loaded the data for the checks."""
        if not self._parents:
            self._parents = self._stack.enter_context(closing(Parents(trainable.scaling.reuse_workers)))
        return self._parents

    def close(self) -> None:
        self._stack.close()
        self._borrowed = self._parents = None

    def answer(self, trainable: Trainable, request: CheckRequest, on_worker: bool = False) -> WorkerResult:
        stop = StopCondition(0, None if self._is_dry_run else self._options.budget_seconds)
        try:
            # A dry run measures on this machine.
            if on_worker and not self._is_dry_run:
                answer = ask(self._borrow(trainable), request, stop)
            else:
                with closing(LocalPool(self._local_spec(trainable), self.parents(trainable))) as pool:
                    answer = ask(pool, request, stop)
            assert answer, "nothing interrupts this stop condition"
            if not isinstance(answer, WorkerResult):
                raise RunError(f"the model and the data could not be checked: {answer.in_full}")
        except RunError:
            # The log goes with the temporary folder.
            if self._borrowed and self._folder and self._folder.has(LOG_FILE):
                lines = self._folder.read(LOG_FILE).decode(errors="replace").splitlines()
                logger.info("\n".join([f"The end of {LOG_FILE}:", *lines[-_LOG_LINES:]]))
            raise
        answer.show_messages(self.shown)
        return answer

    def _local_spec(self, trainable: Trainable) -> HostSpec:
        device = None
        # The workers of a cluster may have GPUs that this machine lacks.
        with suppress(InputError):
            device = trainable.local_device()
        worker = Worker(device=device or "cpu", threads=trainable.scaling.threads)
        # A dry run answers only at its end.
        timeout_seconds = None if self._is_dry_run else self._options.timeout_seconds
        return HostSpec(trainable.workload(), worker, NodeFiles(), None, timeout_seconds or math.inf)

    def _borrow(self, trainable: Trainable) -> Pool:
        # This loads Ray Train.
        from raytrain.cluster.startup import ray_pool

        if not self._borrowed:
            # The output folder is not touched until the checks have passed.
            self._folder = Folder(self._stack.enter_context(TemporaryDirectory(prefix="checks-")))
            spool, options = self._stack.enter_context(open_spool(self._folder)), self._options
            pool = ray_pool(trainable, options.address, 1, options.timeout_seconds, spool)
            self._borrowed = self._stack.enter_context(pool)
        return self._borrowed
