import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from raytrain.data.containers import leaves
from raytrain.training.recurrent import use_torchs_dropout


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"bidirectional": True, "proj_size": 2}),
        (nn.GRU, {"bias": False}),
        (nn.GRU, {"bidirectional": True, "batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu"}),
    ],
)
def test_layer_by_layer_gives_what_the_stack_gives(kind, options, is_packed):
    # All or nothing is dropped, so the order of the draws does not matter.
    for dropout in (1.0, 1e-12):
        whole = kind(3, 4, 3, dropout=dropout, **options)
        use_torchs_dropout(split := copy.deepcopy(whole))
        x = pack_sequence([torch.randn(5, 3), torch.randn(2, 3)]) if is_packed else torch.randn(5, 2, 3)
        for is_training in (True, False):
            results = [leaves(module.train(is_training)(x)) for module in (split, whole)]
            torch.testing.assert_close(*results)
            gradients = (
                torch.autograd.grad(sum(part.sum() for part in result), list(module.parameters()))
                for result, module in zip(results, (split, whole), strict=True)
            )
            torch.testing.assert_close(*gradients)
