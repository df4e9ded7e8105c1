"""Recording a function's work on a GPU, and running it again without Python."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from raytrain.errors import InputError, one_line


class Graph(Protocol):
    # What the function has returned. Each replay writes into its tensors.
    result: Any

    def replay(self) -> None: ...


class CudaGraph:
    def __init__(self, function: Callable[[], Any]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # cuBLAS has a workspace for each stream, so graphs that run side by side are captured on their own.
        stream = torch.cuda.current_stream()
        own = None if stream == torch.cuda.default_stream() else stream
        try:
            # If capturing fails, torch leaves its own stream current. Other threads load and write meanwhile.
            with (
                torch.cuda.stream(stream),
                torch.cuda.graph(self._graph, stream=own, capture_error_mode="thread_local"),
            ):
                self.result = function()
        except RuntimeError as error:
            try:
                torch.rand(1, device=stream.device)
            except RuntimeError:
                raise InputError(
                    f"capturing breaks the GPU's state: set train.capture=false ({one_line(error):.200})"
                ) from error
            raise

    def replay(self) -> None:
        self._graph.replay()


# By the type of the device.
GRAPHS: dict[str, Callable[[Callable[[], Any]], Graph]] = {"cuda": CudaGraph}
