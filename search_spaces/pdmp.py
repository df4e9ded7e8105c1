from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/pdmp.yaml",
    space={
        "optim.lr": tune.loguniform(3e-4, 3e-2),
        # Adam ignores the loss's scale, so `hyvarinen` stays at 1 and this sets the mix.
        "loss_weights.kl": tune.choice([0.0, tune.loguniform(1e-2, 10)]),
        "ema.decay": tune.choice([0.9, 0.99, 0.997]),
    },
    trials=16,
)
