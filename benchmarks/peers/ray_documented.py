"""Ray's documented pattern: a Tune function that builds a `TorchTrainer` for each trial.

python -m benchmarks.peers.ray_documented TRIALS STEPS EVALUATIONS FOLDER
"""

import sys
import tempfile
from pathlib import Path

import ray
import ray.train
import ray.tune
import torch
from ray.train.torch import TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback

from benchmarks.mlp import Mlp, PlainLoop, mlp_config


def train(config: dict) -> None:
    data = Mlp.load_data()
    loop = PlainLoop(Mlp(mlp_config()), data["train"], config["lr"], [config["decay"]])
    for _ in range(config["evaluations"]):
        for _ in range(config["steps"] // config["evaluations"]):
            loop.step()
        with tempfile.TemporaryDirectory() as folder:
            state = [loop.model.state_dict(), loop.optimizer.state_dict(), loop.averages]
            torch.save(state, Path(folder) / "state.pt")
            error = loop.evaluate(data["val"], config["decay"])
            ray.train.report({"mse": error}, ray.train.Checkpoint.from_directory(folder))


def drive(config: dict) -> None:
    name = f"train-{ray.tune.get_context().get_trial_id()}"
    run = ray.train.RunConfig(name, config["folder"], callbacks=[TuneReportCallback()])
    TorchTrainer(train, train_loop_config=config, run_config=run).fit()


def main(trials: int, steps: int, evaluations: int, folder: str) -> None:
    ray.init("local")
    space = {"lr": ray.tune.loguniform(1e-4, 1e-2), "decay": ray.tune.choice([0.9, 0.97, 0.99])}
    results = ray.tune.Tuner(
        # With their default of one CPU, the trials' drivers would leave none for the workers.
        ray.tune.with_resources(drive, {"node:__internal_head__": 0.01}),
        param_space=space | {"steps": steps, "evaluations": evaluations, "folder": folder},
        tune_config=ray.tune.TuneConfig(num_samples=trials, max_concurrent_trials=2),
        run_config=ray.tune.RunConfig(storage_path=folder),
    ).fit()
    assert len(results) == trials and not results.errors


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]), sys.argv[4])
