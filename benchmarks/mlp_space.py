from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="mlp.yaml",
    space={
        "family": "stamped.py:Stamped",
        "optim.lr": tune.loguniform(1e-4, 1e-2),
        "ema.decay": tune.choice([0.9, 0.97, 0.99]),
    },
    scheduler="fifo",
)
