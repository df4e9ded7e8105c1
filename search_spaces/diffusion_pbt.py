from ray import tune

from raytrain import Sweep

# Finds a schedule rather than one value: `best/config.yaml` has it under `train.changes`.
sweep = Sweep(
    config="../configs/diffusion.yaml",
    space={
        "optim.schedule.name": "constant",
        "optim.lr": tune.loguniform(3e-4, 1e-2),
        "loss_weights.noise": tune.loguniform(0.3, 300),
        "ema.decay": tune.choice([0.9, 0.98, 0.995]),
    },
    trials=9,
    scheduler="pbt",
)
