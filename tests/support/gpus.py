"""The GPU that tests/gpu runs on: a real one, or the simulated one if its plugin is loaded."""

import pytest
import torch

from raytrain.model import devices
from raytrain.training.distributed import DistributedContext

GPU = DistributedContext(device=torch.device(devices.GPU_TYPE))
CARD = torch.get_device_module(GPU.device)
IS_SIMULATED = devices.GPU_TYPE != "cuda"

needs_cuda = pytest.mark.skipif(IS_SIMULATED, reason="needs a real GPU")
needs_simulation = pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulated GPU's counts")
