"""The benchmarks' model, noting ten times a second that a trial takes training steps."""

import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from mlp import Mlp


@lru_cache(maxsize=1)
def _stamp(tenth: int) -> None:
    # A worker's trials have one parent.
    with (Path(os.environ["BENCHMARK_STAMPS"]) / str(os.getppid())).open("a") as file:
        print(time.time(), os.getpid(), file=file)


class Stamped(Mlp):
    def __init__(self, config: Any, train: Any) -> None:
        super().__init__(config, train)
        # The steps that try a checkpoint before the sweep are never captured.
        self.is_trial = config.train.capture is not False

    def forward(self, batch: Any) -> Any:
        if self.training and self.is_trial:
            _stamp(int(10 * time.time()))
        return super().forward(batch)
