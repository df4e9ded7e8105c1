import pytest
import ray.train

from benchmarks import scale
from benchmarks.peers import ray_documented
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


def test_the_trial_of_the_ray_peer_learns_and_reports_each_evaluation(monkeypatch):
    errors = []
    monkeypatch.setattr(ray.train, "report", lambda metrics, checkpoint: errors.append(metrics["mse"]))
    ray_documented.train({"lr": 1e-3, "decay": 0.9, "steps": 20, "evaluations": 2})
    assert len(errors) == 2 and errors[1] < errors[0]


def test_the_simulated_cluster_still_fits_the_driver(monkeypatch, capsys):
    monkeypatch.setattr(scale, "_SECONDS", 0.01)
    scale._simulate(4)
    assert capsys.readouterr().out.splitlines()[-1].startswith("4 trials, ")
