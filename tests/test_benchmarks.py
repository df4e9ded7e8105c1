import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import ray.train

from benchmarks import gpu, proxies, race, scale
from benchmarks.peers import ray_documented
from benchmarks.peers.optuna_family import PlainLoop
from tests.support.driving import configured, trained
from tests.support.running import ROOT, rows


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


def test_the_race_is_to_the_better_peers_mean_score_from_when_that_was_reached():
    runs = {
        "tpe-median": [[(10, 5.0), (90, 4.0)], [(10, 5.0)]],
        "gp-halving": [[(10, 5.0), (60, 3.0), (95, 6.0)], [(10, 5.0), (80, 4.0)]],
        "raytrain": [[(12, 5.0), (20, 1.0)], [(30, 5.0), (50, 2.0)]],
    }
    assert race.speedup(runs) == ("gp-halving", 3.5, 80, 30)
    assert race.speedup(runs | {"raytrain": [[(12, 5.0)], [(12, 3.0)]]})[-1] == float("inf")


@pytest.mark.parametrize("side", ["optuna", "proxies"])
def test_each_side_of_the_proxies_benchmark_trains_until_its_budget_is_spent(side):
    task = proxies.TASKS["scans"]
    baseline = task.baseline | {"model": {"width": 16, "depth": 1}, "train": {"steps": 9}}
    record = proxies.sweep(replace(task, baseline=baseline, proxies=[{"model.width": 4}]), side, 0, budget=3)
    log = record["evaluations"]
    assert sum(entry["seconds"] for entry in log) >= 3 * record["training_seconds"]
    assert {entry["proxy"] for entry in log} == ({None, 0} if side == "proxies" else {None})


def test_the_proxies_benchmark_counts_a_proxys_seconds_but_not_its_scores():
    def curve(*log):
        entries = [dict(zip(("proxy", "seconds", "cost"), entry, strict=True)) for entry in log]
        return proxies.best_so_far({"training_seconds": 2, "evaluations": entries})

    means = {
        "optuna": curve((None, 2, 5.0), (None, 20, 4.0), (None, 4, 0.0)),
        "default": curve((None, 2, 5.0), (None, 10, 4.0), (None, 10, 2.0)),
        "proxies": curve((None, 2, 5.0), (0, 2, 1.0), (None, 2, 3.0)),
    }
    assert proxies.figures(means, "proxies") == [3, 0.5, np.inf]


def test_a_part_of_the_gpu_check_that_hangs_or_fails_costs_the_others_nothing(tmp_path):
    check = gpu.Check(gpu.Scale(seconds=60, part_seconds=1), tmp_path)
    assert check.run("hanging", "timeit", "-n", 1, "import time; time.sleep(60)") is None
    assert check.run("failing", "timeit", "1 / 0") is None
    assert "loop" in check.run("sound", "timeit", "-n", 1, "-r", 1, "pass")[1]
    assert (
        check.failed == ["hanging", "failing"]
        and "ZeroDivisionError" in (tmp_path / "failing.log").read_text()
    )


@pytest.mark.ray
@pytest.mark.slow
def test_the_gpu_check_is_rehearsed_without_a_gpu(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--short", "--out", tmp_path / "check"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    results = (tmp_path / "check/results.md").read_text()
    assert results.count("x |") == 4 and "passed" in results and "The main job" in results
    assert all(row["compute_seconds"] for row in rows(tmp_path / "check/flow", "trials"))
