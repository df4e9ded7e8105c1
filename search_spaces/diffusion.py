from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/diffusion.yaml",
    space={
        "optim.lr": tune.loguniform(1e-3, 3e-2),
        # Adam ignores the loss's scale, so `noise` stays at 1 and this sets the mix.
        "loss_weights.image": tune.loguniform(0.3, 3),
        "ema.decay": tune.choice([0.9, 0.97, 0.99]),
    },
    trials=12,
)
