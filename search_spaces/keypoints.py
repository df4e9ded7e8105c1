from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/keypoints.yaml",
    space={
        "optim.lr": tune.loguniform(1e-3, 3e-2),
        # Adam ignores the loss's scale, so `reconstruction` stays at 1 and this sets the mix.
        "loss_weights.velocity": tune.choice([0.0, tune.loguniform(1e-2, 30)]),
        "ema.decay": tune.choice([0.9, 0.98, 0.995]),
    },
    trials=16,
)
