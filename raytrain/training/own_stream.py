"""What lets the steps of several trials run on one GPU at once."""

from contextlib import AbstractContextManager, nullcontext

import torch


class OwnStream:
    """A trial's own CUDA stream, and its own state of the GPU's generator. On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            # A replay reads its seed from the generator's state, which a neighbour would overwrite.
            self._generator = torch.cuda.default_generators[self._stream.device.index]
            self._state = self._generator.clone_state()

    def current(self) -> AbstractContextManager:
        if not self._stream:
            return nullcontext()
        self._generator.graphsafe_set_state(self._state)
        return torch.cuda.stream(self._stream)

    def synchronize(self) -> None:
        if self._stream:
            self._stream.synchronize()
