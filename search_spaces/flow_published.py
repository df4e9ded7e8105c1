from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/flow_published.yaml",
    space={
        "optim.lr": tune.loguniform(5e-5, 5e-3),
        "loss_weights.l2": tune.choice([0.0, tune.loguniform(0.1, 10)]),
        # The published runs have no average, and the raw weights are always scored too.
        "ema.decay": tune.choice([0.9, 0.98]),
    },
    proxies=[{"model.width": 4, "model.global_blocks": 3, "model.enhancer_blocks": 1}],
    trials=48,
)
