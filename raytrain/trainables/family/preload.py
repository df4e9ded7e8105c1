"""Importing this module imports all that a family's trial needs, so that no child has to."""

import torch

from raytrain.trainables.family import trainable  # noqa: F401

# A parallel operation in a parent would hang every child that uses several threads.
torch.set_num_threads(1)
# The first optimizer imports torch's compiler, which takes seconds.
torch.optim.SGD([torch.zeros(1, requires_grad=True)]).zero_grad()
