"""The benchmarks' model, noting when each process takes its first training step."""

import os
import time
from functools import cache
from pathlib import Path
from typing import Any

from mlp import Mlp


@cache
def _stamp() -> None:
    (Path(os.environ["BENCHMARK_STAMPS"]) / str(os.getpid())).write_text(str(time.time()))


class Stamped(Mlp):
    def forward(self, batch: Any) -> Any:
        if self.training:
            _stamp()
        return super().forward(batch)
