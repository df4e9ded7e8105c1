from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="toy.yaml",
    space={"optim.lr": tune.loguniform(1e-3, 0.3), "ema.decay": tune.choice([0.3, 0.6])},
    trials=8,
)
