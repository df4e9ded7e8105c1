"""Optuna with a well-written plain loop around a family's model, in one or more processes.

    python -m benchmarks.peers.optuna_family CONFIG 1,4,16 EVALUATIONS [KEY=VALUE ...]

For each count of processes, each of them trains one trial up to that evaluation. It prints, by count, the
seconds that a whole trial would take. The start of the processes is left out.
"""

import json
import multiprocessing
import sys
import time
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import optuna
import torch
import torch._dynamo
from optuna.storages.journal import JournalFileBackend, JournalStorage

from raytrain.config.loader import read_raw_config
from raytrain.config.schema import Config
from raytrain.config.yaml_text import parse_overrides
from raytrain.data.batch_loader import BatchLoader
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.model.build import build_family
from raytrain.model.config import build_config
from raytrain.model.devices import available_device
from raytrain.model.family import loss_weights, own_draw
from raytrain.model.scoring import objective_of, score
from raytrain.model.splits import DatasetCache, Splits
from raytrain.model.terms import passes_of
from raytrain.training.distributed import DistributedContext
from raytrain.training.lr_schedules import lr_factor

# The barrier at which all processes begin a round.
_together: Any = None


def load_config(file: Path, overrides: Sequence[str]) -> Config:
    return build_config(read_raw_config(file).updated(parse_overrides(overrides)))


class PlainLoop:
    """Fused AdamW, one average in one `foreach` call, no wait for the device, and raytrain's loader."""

    def __init__(self, config: Config, data: Splits) -> None:
        self.config, self.data, self.device, self.steps = config, data, available_device(config.scaling), 0
        self.model = build_family(config, data["train"]).to(self.device)
        self.average, self.schedule = deepcopy(self.model), BatchSchedule(config, data["train"])
        self._parameters, self._averages = list(self.model.parameters()), list(self.average.parameters())
        optim, shard = config.optim, DistributedContext(device=self.device)
        self._optimizer = torch.optim.AdamW(
            self._parameters, optim.lr, tuple(optim.betas), weight_decay=optim.weight_decay or 0, fused=True
        )
        self._loader = BatchLoader(config, own_draw(self.model), data["train"], self.schedule, shard)
        self._weights = loss_weights(type(self.model), config)

    def step(self) -> None:
        optim, run = self.config.optim, self.schedule
        ((batch, _),) = self._loader.micro_batches(self.steps)
        factor = lr_factor(optim.schedule, self.steps, run.total_steps, run.epoch_steps or 1)
        self._optimizer.param_groups[0]["lr"] = optim.lr * factor
        with passes_of(self.model).autocast(self.device):
            terms = self.model(batch)
        self._optimizer.zero_grad()
        sum(
            weight * term for name, term in terms.items() if (weight := self._weights.get(name, 1))
        ).backward()
        if optim.clip_norm:
            torch.nn.utils.clip_grad_norm_(self._parameters, optim.clip_norm, foreach=True)
        self._optimizer.step()
        self.steps += 1
        with torch.no_grad():
            for decay in self.config.ema.decays[:1]:
                share = 1 - self.config.ema.decay_in_force(decay, self.steps)
                torch._foreach_lerp_(self._averages, self._parameters, share)

    def cost(self) -> float:
        """Of the average, on the validation split."""
        for own, other in zip(self.average.buffers(), self.model.buffers(), strict=True):
            own.copy_(other)
        objective = objective_of(self.config, self.model)
        return objective.cost(objective.read(score(self.average, self.data["val"])))


def trial_seconds(file: Path, overrides: Sequence[str], data: Splits, evaluations: int, folder: str) -> float:
    # The seconds of the steps that are left out, at the pace of those that are trained.
    left_out = 0.0

    def objective(trial: optuna.Trial) -> float:
        nonlocal left_out
        lr = load_config(file, overrides).optim.lr
        rate = trial.suggest_float("lr", lr / 3, lr * 3, log=True)
        loop, best = PlainLoop(load_config(file, [*overrides, f"optim.lr={rate}"]), data), float("inf")
        began, run = time.perf_counter(), loop.schedule
        while loop.steps < run.total_steps and run.evaluation_number(loop.steps) < evaluations:
            loop.step()
            if run.evaluates_at(loop.steps):
                trial.report(cost := loop.cost(), loop.steps)
                if cost < best:
                    best = cost
                    torch.save(loop.average.state_dict(), f"{folder}/{trial.number}.pt")
        left_out = (time.perf_counter() - began) * (run.total_steps / loop.steps - 1)
        return best

    storage = JournalStorage(JournalFileBackend(f"{folder}/journal"))
    study = optuna.create_study(study_name="peer", storage=storage, load_if_exists=True)
    started = time.perf_counter()
    study.optimize(objective, 1)
    return time.perf_counter() - started + left_out


def work(
    number: int, counts: list[int], evaluations: int, file: Path, overrides: Sequence[str], folder: str
) -> dict[int, float]:
    config = load_config(file, overrides)
    data = DatasetCache().load(config)
    # What a process pays once must not be multiplied with the trials. An epoch may end with a short batch.
    warm = PlainLoop(config, data)
    for step in (0, (warm.schedule.epoch_steps or 1) - 1):
        warm.steps = step
        warm.step()
    warm.cost()
    seconds = {}
    for count in counts:
        _together.wait()
        if number < count:
            seconds[count] = trial_seconds(file, overrides, data, evaluations, folder)
    return seconds


def main(file: str, processes: str, evaluations: str, *overrides: str) -> None:
    global _together
    torch.set_num_threads(1)
    counts, forks = [int(count) for count in processes.split(",")], multiprocessing.get_context("fork")
    _together = forks.Barrier(max(counts))
    # Nothing has used the GPU yet, so a fork is safe, and spares each process the imports.
    with TemporaryDirectory() as folder, forks.Pool(max(counts)) as pool:
        tasks = [(n, counts, int(evaluations), Path(file), overrides, folder) for n in range(max(counts))]
        seconds = pool.starmap(work, tasks, chunksize=1)
    print(json.dumps({count: sum(own[count] for own in seconds[:count]) / count for count in counts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
