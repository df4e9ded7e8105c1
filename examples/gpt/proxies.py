from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="wide.yaml",
    space={
        "optim.lr": tune.loguniform(1e-4, 5e-2),
        "optim.betas.0": tune.uniform(0.5, 0.95),
        "optim.weight_decay": tune.loguniform(0.01, 1),
        "optim.schedule.warmup": tune.loguniform(0.02, 0.3),
    },
    proxies=[{"model.width": 32}],
    trials=24,
)
