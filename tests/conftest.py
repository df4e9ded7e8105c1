import os

import torch
from hypothesis import settings

# As in a worker with one CPU. Sums then come out alike in this process and in those that it starts.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
os.environ.pop("RAY_ADDRESS", None)
os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
