from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/diffusion_published.yaml",
    space={
        "optim.lr": tune.loguniform(2e-5, 1e-3),
        "ema.decay": tune.choice([0.99, 0.999, 0.9999]),
    },
    trials=12,
)
