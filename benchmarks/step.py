"""The cost of one training step: bare, in raytrain, in a plain loop and in Lightning.

    python -m benchmarks.step

The contenders take turns in short rounds on one thread, so that a busy machine slows them alike.
"""

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.mlp import BATCH_SIZE, CLIP_NORM, WEIGHT_DECAY, Mlp, PlainLoop, mlp_config
from raytrain.errors import import_extra
from raytrain.training.loop import Trainer

BARE = "bare forward + backward"
DECAYS = [0.999, 0.9, 0.97, 0.99, 0.997, 0.9997, 0.9999, 0.99997]
_WARM_UP_STEPS = 4
# Whole epochs, so that every round pays for the same number of shuffles.
_ROUND_STEPS = 24

# Runs one round, and gives its CPU seconds per step.
Contender = Callable[[], float]


def timed(step: Callable[[], object]) -> Contender:
    def run() -> float:
        for _ in range(_WARM_UP_STEPS):
            step()
        started = time.process_time()
        for _ in range(_ROUND_STEPS):
            step()
        return (time.process_time() - started) / _ROUND_STEPS

    return run


def bare(data: dict[str, Any]) -> Contender:
    """One batch that is drawn already, and no update."""
    model = Mlp(mlp_config())
    batch = next(model.batches(data["train"], BATCH_SIZE, torch.Generator()))
    parameters = list(model.parameters())

    def step() -> None:
        for parameter in parameters:
            parameter.grad = None
        model(batch)["mse"].backward()

    return timed(step)


def ours(data: dict[str, Any], decays: list[float]) -> Contender:
    return timed(Trainer(mlp_config({"ema.decay": decays, "train.steps": 10**9}), data).step)


def plain(data: dict[str, Any], decays: list[float]) -> Contender:
    config = mlp_config()
    return timed(PlainLoop(Mlp(config), data["train"], config.optim.lr, decays).step)


def in_lightning(data: dict[str, Any], decays: list[float]) -> Contender:
    """With logging, checkpoints and the progress bar off. The start and end of `fit` are not timed."""
    lightning: Any = import_extra("lightning.pytorch", "bench")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    config = mlp_config()

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = Mlp(config)

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            return self.model(self.model.draw(batch, None))["mse"]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), config.optim.lr, weight_decay=WEIGHT_DECAY)

    def run() -> float:
        ends = []
        # Lightning refuses two callbacks of one class.
        kinds = [type(f"Ema{n}", (lightning.callbacks.EMAWeightAveraging,), {}) for n in range(len(decays))]
        averages = [kind(decay=decay) for kind, decay in zip(kinds, decays, strict=True)]
        clock = lightning.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_: ends.append(time.process_time())
        )
        lightning.Trainer(
            accelerator="cpu",
            max_steps=_WARM_UP_STEPS + _ROUND_STEPS,
            gradient_clip_val=CLIP_NORM,
            callbacks=[*averages, clock],
            barebones=True,
        ).fit(Module(), DataLoader(data["train"], BATCH_SIZE, shuffle=True))
        return (ends[-1] - ends[-1 - _ROUND_STEPS]) / _ROUND_STEPS

    return run


def table(seconds: dict[str, list[float]]) -> str:
    """Each ratio is to the bare step of the same round."""
    lines = ["| Step | CPU ms, median | Times the bare step, median | Quartiles |", "|---|---|---|---|"]
    for name, rounds in seconds.items():
        ratios = [own / reference for own, reference in zip(rounds, seconds[BARE], strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4)
        milliseconds = 1000 * statistics.median(rounds)
        lines.append(f"| {name} | {milliseconds:.2f} | {median:.2f} | {low:.2f} to {high:.2f} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time one training step in several loops.")
    parser.add_argument("--rounds", type=int, default=41, help="2 or more")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    data = Mlp.load_data()
    contenders = {BARE: bare(data)}
    for name, make in {"raytrain": ours, "plain loop": plain, "Lightning": in_lightning}.items():
        contenders |= {f"{name}, 1 EMA": make(data, DECAYS[:1]), f"{name}, 8 EMAs": make(data, DECAYS)}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            seconds[name].append(run())
    parameters = sum(parameter.numel() for parameter in Mlp(mlp_config()).parameters())
    print(f"{parameters:,} parameters, batch {BATCH_SIZE}, {rounds} rounds of {_ROUND_STEPS} steps\n")
    print(table(seconds))


if __name__ == "__main__":
    main()
