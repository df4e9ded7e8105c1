"""What a CUDA graph does, on a CPU: the same operations on the same memory, with none of the Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from raytrain.data.containers import leaves


class RecordedGraph(TorchDispatchMode):
    def __init__(self, function):
        super().__init__()
        self.calls = []
        with self:
            self.result = function()

    def __torch_dispatch__(self, function, types, positional=(), named=None):
        result = function(*positional, **named or {})
        if function.namespace != "profiler" and not function.is_view:
            # Aliases, since an operation such as `squeeze_` changes the tensor that it is given.
            self.calls.append((function, *map(aliased, (positional, named or {}, result))))
        return result

    @torch.no_grad()
    def replay(self):
        for function, positional, named, recorded in self.calls:
            if torch.Tag.inplace_view not in function.tags:
                for old, new in zip(leaves(recorded), leaves(function(*positional, **named)), strict=True):
                    if old is not None and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def aliased(value):
    if isinstance(value, dict):
        return {name: aliased(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [aliased(part) for part in value]
    return value.detach() if isinstance(value, torch.Tensor) else value
