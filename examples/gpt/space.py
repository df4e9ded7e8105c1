from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="config.yaml",
    space={
        "optim.lr": tune.loguniform(1e-3, 5e-2),
        "optim.betas.1": tune.choice([0.9, 0.95, 0.99]),
        "optim.weight_decay": tune.loguniform(0.01, 1),
    },
    trials=12,
)
