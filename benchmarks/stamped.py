"""The benchmarks' model, noting ten times a second that its process takes training steps."""

import os
import time
from functools import lru_cache
from pathlib import Path
from typing import Any

from mlp import Mlp


@lru_cache(maxsize=1)
def _stamp(tenth: int) -> None:
    with (Path(os.environ["BENCHMARK_STAMPS"]) / str(os.getpid())).open("a") as file:
        print(time.time(), file=file)


class Stamped(Mlp):
    def forward(self, batch: Any) -> Any:
        if self.training:
            _stamp(int(10 * time.time()))
        return super().forward(batch)
