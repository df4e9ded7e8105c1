from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/pdmp_published.yaml",
    space={
        "optim.lr": tune.loguniform(2e-4, 2e-2),
        "loss_weights.kl": tune.choice([0.0, tune.loguniform(1e-2, 10)]),
        "ema.decay": tune.choice([0.9, 0.99]),
    },
    proxies=[
        {"model.ratios.width": 16, "model.flow.width": 32, "model.eval_samples": 2000, "train.steps": 300}
    ],
    trials=48,
)
