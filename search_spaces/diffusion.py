from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/diffusion.yaml",
    space={
        "optim.lr": tune.loguniform(3e-4, 1e-2),
        # Adam ignores the loss's scale, so `image` stays at 1 and this sets the mix.
        "loss_weights.noise": tune.loguniform(0.3, 300),
        "ema.decay": tune.choice([0.9, 0.98, 0.995]),
    },
    trials=12,
)
