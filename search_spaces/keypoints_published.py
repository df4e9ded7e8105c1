from ray import tune

from raytrain import Sweep

sweep = Sweep(
    config="../configs/keypoints_published.yaml",
    space={
        "optim.lr": tune.loguniform(1e-4, 1e-2),
        "loss_weights.velocity": tune.choice([0.0, tune.loguniform(1e-2, 10)]),
        # The published runs have no average, and the raw weights are always scored too.
        "ema.decay": tune.choice([0.99, 0.999]),
    },
    proxies=[
        {
            "model.encoder_widths": [8, 16, 32, 64],
            "model.decoder_widths": [64, 32, 16],
            "train.max_batches_per_epoch": 25,
        }
    ],
    trials=48,
)
