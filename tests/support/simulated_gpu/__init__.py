"""A second device on a CPU build of torch, with real values and CUDA's rules.

    pytest -p tests.support.simulated_gpu tests/gpu
    python -m tests.support.simulated_gpu train flow train.steps=8 --no-ray

It refuses a mix with CPU tensors (but for 0-dim ones and indices), `.numpy()` and a CPU generator. It has its
own generator, and graphs that fail as CUDA's do. `card.COUNTS` lets a test hold a step to a budget.
It cannot show faults of overlapping streams, of memory, of cuDNN or of NCCL. It has no sparse tensors,
and `copy.deepcopy` of one of its tensors crashes.

Importing this package installs it for good, so it needs a process of its own. It rests on private names of
the torch in constraints.txt.
"""

from torch.utils import backend_registration

from raytrain.model import devices
from raytrain.training.capture import tracing
from tests.support.simulated_gpu import kernels
from tests.support.simulated_gpu.card import CARD, NAME

backend_registration._setup_privateuseone_for_python_backend(NAME, CARD)
_LIBRARIES = kernels.register()
devices.GPU_TYPE = NAME
tracing._NOT_THE_MODEL += tuple(__path__)
