from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/policy_published.yaml",
    space={
        "optim.lr": tune.loguniform(1e-4, 5e-3),
        "loss_weights.high_noise": tune.choice([0.0, tune.loguniform(0.3, 30)]),
        "ema.decay": tune.choice([0.95, 0.995, 0.999]),
    },
    proxies=[{"model.width": 64, "train.max_batches_per_epoch": 200}],
    trials=48,
)
