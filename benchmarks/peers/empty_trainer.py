"""A bare `ray.init` and one empty `TorchTrainer.fit`. Prints the time at which that has returned.

python -m benchmarks.peers.empty_trainer FOLDER
"""

import sys
import time

import ray
from ray.train import RunConfig
from ray.train.torch import TorchTrainer

if __name__ == "__main__":
    ray.init("local")
    TorchTrainer(lambda: None, run_config=RunConfig(storage_path=sys.argv[1])).fit()
    print(f"returned at {time.time()}")
