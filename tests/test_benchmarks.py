import pytest

from benchmarks.peers.optuna_family import PlainLoop
from tests.support.driving import configured, trained


def test_the_plain_loop_of_the_gpu_benchmark_does_the_same_work():
    config = configured(
        "ema.decay=0.9", "optim={clip_norm: 0.5, clip_scope: global, schedule: {name: cosine, warmup: 3}}"
    )
    trainer = trained(config, steps=12)
    loop = PlainLoop(config, trainer.data)
    for _ in range(12):
        loop.step()
    assert loop.cost() == pytest.approx(trainer.score_weight_sets()["ema_0.9"]["mse"], rel=1e-4)
