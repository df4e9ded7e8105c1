from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="config.yaml",
    space={
        "optim.models.generator.lr": tune.loguniform(2e-4, 1e-2),
        "optim.models.discriminator.lr": tune.loguniform(5e-4, 3e-2),
        "ema.decay": tune.choice([0.9, 0.98]),
    },
    trials=12,
)
