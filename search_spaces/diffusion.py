from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/diffusion.yaml",
    space={
        "optim.lr": tune.loguniform(1e-3, 2e-2),
        # Adam ignores the loss's scale, so `image` stays at 1 and this sets the mix.
        # More weight on `noise` than this lowers the objective further, but blurs the samples.
        "loss_weights.noise": tune.loguniform(4e-3, 4e-2),
        "ema.decay": tune.choice([0.9, 0.98, 0.995]),
    },
    trials=12,
)
