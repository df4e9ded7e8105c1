"""Stacked recurrent layers with dropout, run one at a time with torch's own dropout between them.

cuDNN keeps a random state of its own. After each step's new seed it would wait for the GPU and rebuild that.
"""

from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_KERNELS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class _LayerByLayer(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, positional: Any = (), named: Any = None) -> Any:
        if function not in _KERNELS:
            return function(*positional, **named or {})
        # A packed sequence brings its batch sizes, and any other input ends with `batch_first`.
        x, *rest = positional
        sizes, batch_first = ([rest.pop(0)], []) if isinstance(rest[2], list) else ([], [rest.pop()])
        hidden, weights, has_bias, layers, dropout, is_training, is_bidirectional = rest
        if not is_training:
            return function(*positional)
        count, ends = len(weights) // layers, []
        for layer in range(layers):
            x = F.dropout(x, dropout) if layer else x
            own = (
                [h.chunk(layers)[layer] for h in hidden]
                if function is torch.lstm
                else hidden.chunk(layers)[layer]
            )
            own_weights = weights[layer * count : (layer + 1) * count]
            x, *end = function(
                x, *sizes, own, own_weights, has_bias, 1, 0.0, True, is_bidirectional, *batch_first
            )
            ends.append(end)
        return x, *map(torch.cat, zip(*ends, strict=True))


_MODE = _LayerByLayer()


def _enter(module: nn.Module, arguments: Any) -> None:
    _MODE.__enter__()


def _leave(module: nn.Module, arguments: Any, result: Any) -> None:
    _MODE.__exit__(None, None, None)


def use_torchs_dropout(family: nn.Module) -> None:
    for module in family.modules():
        # A cached frozen module has the hooks already if the family is built a second time.
        is_done = _enter in module._forward_pre_hooks.values()
        if isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1 and not is_done:
            module.register_forward_pre_hook(_enter)
            module.register_forward_hook(_leave, always_call=True)
