from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="config.yaml",
    space={
        "optim.lr": tune.loguniform(1e-3, 0.3),
        "loss_weights.mae": tune.choice([0.0, tune.loguniform(0.01, 10)]),
        "ema.decay": tune.choice([0.9, 0.97, 0.99]),  # all tracked inside every trial
    },
    trials=16,
)
