import os
import sys
import time
from pathlib import Path

lr, trial_dir = float(sys.argv[1]), Path(sys.argv[2])
weight = 0.0
for epoch in range(1, 10):
    weight += lr * (1 - weight)
    (trial_dir / "weight.txt").write_text(str(weight))
    print("epoch", epoch, "loss", (1 - weight) ** 2)
    time.sleep(float(os.environ.get("EPOCH_SECONDS", "0")))
