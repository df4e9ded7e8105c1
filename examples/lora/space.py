from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="config.yaml",
    space={"optim.lr": tune.loguniform(3e-4, 1e-2), "model.rank": tune.choice([2, 8])},
    trials=8,
)
