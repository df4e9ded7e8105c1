from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/flow.yaml",
    space={
        "optim.lr": tune.loguniform(2e-3, 6e-2),
        # Adam ignores the loss's scale, so `l1` stays at 1 and these set the mix.
        "loss_weights.l2": tune.choice([0.0, tune.loguniform(0.1, 10)]),
        "loss_weights.l1_level0": tune.choice([0.0, tune.loguniform(0.1, 10)]),
        "loss_weights.l1_level1": tune.choice([0.0, tune.loguniform(0.1, 10)]),
        "ema.decay": tune.choice([0.8, 0.95, 0.98]),
    },
    trials=12,
)
