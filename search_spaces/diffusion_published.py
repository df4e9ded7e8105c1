from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/diffusion_published.yaml",
    space={
        "optim.lr": tune.loguniform(2e-5, 1e-3),
        "ema.decay": tune.choice([0.99, 0.999, 0.9999]),
    },
    proxies=[
        {
            "model.width": 8,
            "model.norm_groups": 8,
            "model.blocks_per_level": 2,
            "train.max_batches_per_epoch": 500,
        }
    ],
    trials=48,
)
