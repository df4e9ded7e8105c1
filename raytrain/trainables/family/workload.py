"""What the processes of a family's trials do, from the first import to the runner.

A Ray worker only passes this on to its children, so torch is imported where it is used.
"""

import os
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raytrain.config.schema import EvaluationGrid
from raytrain.config.trees import Tree
from raytrain.errors import Failure
from raytrain.model.user_code import UserCode
from raytrain.trainables.family import PRELOAD
from raytrain.trainables.protocol import Runner, Worker, Workload

if TYPE_CHECKING:
    from raytrain.trainables.family.process import TrialProcess

_FORK_ERROR = re.compile("fork|initialization")


@dataclass(frozen=True)
class FamilyWorkload(Workload):
    code: UserCode
    grid: EvaluationGrid | None = None
    # With several workers, `load_data` may ask torch's process group for its rank, and only a child has that.
    has_data: bool = True

    preload, runs_users_code, is_echoed = PRELOAD, True, True

    def load_code(self, worker: Worker, config: Tree) -> None:
        # Ray sets this variable too. An OpenMP pool that has had several threads hangs after a fork.
        os.environ.setdefault("OMP_NUM_THREADS", str(worker.threads))
        _process().config_of(config, self.code, worker.files)

    def load_data(self, worker: Worker, config: Tree) -> set[str]:
        _process().load(_process().config_of(config, self.code, worker.files), worker.files)
        return _process().data.keys | {"data.cache"}

    def probe(self) -> None:
        _process().probe()

    def start_device(self, worker: Worker) -> None:
        _process().start_device(worker)

    def fork_error(self, failure: Failure) -> str | None:
        is_fork_error = _FORK_ERROR.search(failure.message)
        return "your code has started CUDA, which a forked process cannot use" if is_fork_error else None

    def can_share(self, worker: Worker) -> bool:
        """Only a GPU has captured steps."""
        return worker.has_gpu

    def runner(self, worker: Worker) -> Runner:
        from raytrain.trainables.family.runner import FamilyRunner

        return FamilyRunner(worker, self.code, _process(), self.grid)


def _process() -> "TrialProcess":
    from raytrain.trainables.family.process import this_process

    return this_process()
