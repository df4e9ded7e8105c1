from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/policy.yaml",
    space={
        "optim.lr": tune.loguniform(1e-3, 3e-2),
        "loss_weights.high_noise": tune.choice([0.0, tune.loguniform(0.3, 30)]),
        "ema.decay": tune.choice([0.9, 0.98, 0.995]),
    },
    trials=12,
)
