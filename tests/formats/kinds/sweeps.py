"""A small sweep of each kind. The archive has a copy of this folder, and the tests run that copy."""

from pathlib import Path

from ray import tune

from raytrain import Sweep

HERE = Path(__file__).parent
LR = tune.loguniform(1e-3, 0.3)


def of_family(values=None, trials=6, **arguments):
    return Sweep("config.yaml", {"optim.lr": LR} | (values or {}), trials=trials, **arguments)


SWEEPS = {
    "script": Sweep(
        command="python script.py {lr} {trial_dir}",
        space={"lr": LR},
        objective=("loss", "min"),
        pattern=r"epoch (?P<step>\d+) loss (?P<loss>\S+)",
        baseline={"lr": 0.01},
        trials=6,
        # Where a script is stopped early depends on timing.
        scheduler="fifo",
    ),
    "pbt": of_family(scheduler="pbt"),
    # With fewer trials, it would stop none.
    "hyperband": of_family(scheduler="hyperband", trials=8),
    "median": of_family(scheduler="median"),
    "pareto": of_family(objective=[("mse", "min"), ("size", "min")]),
    "warm_start": of_family(warm_start=HERE / "median/finished"),
    # Training is so noisy here that a longer average beats the winner, which gives `refined/`.
    "snapshots": of_family(
        {
            "train": {"steps": 108, "batch_size": 4, "eval_every_steps": 36, "keep_every_steps": 12},
            "ema.decay": 0.2,
        }
    ),
    "frozen": of_family({"family": "family.py:Frozen"}),
    "stream": of_family({"family": "family.py:Streamed"}),
    "stateful_stream": of_family({"family": "family.py:StatefullyStreamed"}),
}


def run(kind, out, **flags):
    return SWEEPS[kind].run(out=out, no_ray=True, refine_ema=kind == "snapshots", **flags)
