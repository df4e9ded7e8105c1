"""The benchmarks' model beside a dataset of 1 GB, all of which each trial reads."""

from typing import Any

import torch
from stamped import Stamped

_ballast: list[torch.Tensor] = []


class Heavy(Stamped):
    def __init__(self, config: Any, train: Any) -> None:
        super().__init__(config, train)
        for tensor in _ballast:
            tensor.max()

    @staticmethod
    def load_data(config: Any) -> Any:
        _ballast[:] = [torch.ones(250_000_000)]
        return Stamped.load_data(config)
