from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="config.yaml",
    space={"optim.lr": tune.loguniform(0.1, 10), "optim.options.rho": tune.uniform(0.8, 0.99)},
    trials=12,
)
