"""What a sweep will do, and what it will cost, from a few real steps on this machine."""

import math
import os
import time
from dataclasses import dataclass

import torch

from raytrain.config.reading import config_from
from raytrain.config.schema import Config
from raytrain.config.trees import within
from raytrain.errors import RunError
from raytrain.results.record import FINALISTS
from raytrain.results.wording import counted, duration, size
from raytrain.search.preparing import SweepJob
from raytrain.search.schedulers.rungs import expected_trainings, explained
from raytrain.search.session import Options
from raytrain.training.building import dump_weights
from raytrain.training.loop import Diverged, Loop
from raytrain.training.meter import peak_memory_bytes
from raytrain.training.ranks import Ranks, available_device
from raytrain.training.scoring import score

_WARM_UP_STEPS = 2
_TIMED_SECONDS = 1.5
# Starting and ending Ray and its workers, measured on 2 cores.
_OVERHEAD_SECONDS = 20.0
_RAY_BYTES = 1.2e9


@dataclass(frozen=True)
class _Sample:
    step_seconds: float
    evaluation_seconds: float
    checkpoint_bytes: int
    weights_bytes: int
    memory_bytes: int
    parameter_count: int


def preview(job: SweepJob) -> list[str]:
    setup, plan = job.setup, job.inspection.plan
    lines = [
        f"{counted(setup.trials, 'trial')} of {plan.total_steps} steps, the baseline included, "
        f"for the {'lowest' if setup.objective.mode == 'min' else 'highest'} {setup.objective.metric}"
    ]
    for key, axis in setup.space.items():
        needs = " and ".join(
            f"{other} is {' or '.join(map(str, values))}" for other, values in axis.only_if.items()
        )
        lines.append(f"  {key}: {axis.text}{f', only if {needs}' if needs else ''}")
    if setup.decays:
        lines.append(f"  ema.decay: {setup.decays.text}, all tracked in every trial")
    rules = explained(job.scheduling.prototype, setup.rungs)
    lines.append(f"Search: {setup.search}. Scheduler: {setup.scheduler.partition('(')[0]}; {rules}")
    if any(within(key, "train") for key in setup.space):
        lines.append(
            "These steps are the baseline's. Trials of other lengths are compared evaluation by evaluation"
        )
    return lines


def quote(job: SweepJob, options: Options) -> list[str]:
    setup, plan, scaling = job.setup, job.inspection.plan, job.space.config.scaling
    device = available_device(scaling)
    sample = _measure(job, config_from(setup.config, job.space.baseline().values), device)
    units = torch.cuda.device_count() / (scaling.gpus_per_worker or 1) if device.type == "cuda" else None
    fitting = (units or _cores() / scaling.cpus_per_worker) // scaling.workers
    trials = min(setup.trials, (job.space.size() or math.inf) + 1)
    slots = int(min(options.concurrency or max(fitting, 1), trials))
    full = (
        plan.total_steps * sample.step_seconds / scaling.workers
        + len(plan.eval_steps) * sample.evaluation_seconds
    )
    trainings = expected_trainings(job.scheduling.prototype, setup.rungs, plan.total_steps, int(trials))
    trainings += (options.confirm or 0) * (FINALISTS + 1)
    # The last trial to go the whole way leaves the other slots idle.
    seconds = _OVERHEAD_SECONDS + full * max(1, trainings / slots + (1 - 1 / slots) / 2)
    unfinished = min(trials, slots + job.scheduling.most_waiting)
    per_trial = (2 + bool(job.scheduling.mutated)) * sample.checkpoint_bytes + sample.weights_bytes
    # The leader, the finalists, the baseline and `best/`. A save writes before it deletes.
    lasting = (FINALISTS + 3) * sample.weights_bytes
    disk = 2 * (unfinished * per_trial + lasting)
    memory = f"{size(sample.memory_bytes)} a worker"
    if device.type == "cpu":
        memory = (
            f"about {size(_RAY_BYTES + (slots * scaling.workers + 1) * sample.memory_bytes)} in all, {memory}"
        )
    return [
        *preview(job),
        f"Measured on this machine's {device.type.upper()}: {sample.step_seconds * 1e3:.3g} ms a step, "
        f"{duration(sample.evaluation_seconds)} an evaluation, {sample.parameter_count:,} parameters",
        f"Time:   about {duration(min(seconds, options.budget_seconds or math.inf))}, {slots} at a time "
        f"({trainings:.1f} full trainings of {duration(full)} each)",
        f"Memory: {memory}",
        f"Disk:   at most {size(disk)}, and {size(lasting)} at the end",
    ]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _measure(job: SweepJob, config: Config, device: torch.device) -> _Sample:
    threads = torch.get_num_threads()
    torch.set_num_threads(config.scaling.threads)
    try:
        loop = Loop(config, job.inspection.data.load(config), Ranks(device=device))
        seconds: list[float] = []
        while len(seconds) < loop.plan.total_steps and (
            len(seconds) <= _WARM_UP_STEPS or sum(seconds) < _TIMED_SECONDS
        ):
            started = time.perf_counter()
            loop.step()
            seconds.append(time.perf_counter() - started)
        started = time.perf_counter()
        job.inspection.objective.read(score(loop.family, loop.data["val"]))
        sets = math.ceil((1 + len(config.ema.decays)) / config.scaling.workers)
        evaluation_seconds = (time.perf_counter() - started) * sets
    except Diverged as error:
        raise RunError(f"the baseline diverges: {error}") from error
    finally:
        torch.set_num_threads(threads)
    timed = seconds[_WARM_UP_STEPS:] or seconds
    # Between evaluations, a checkpoint also holds the state that a rollback returns to.
    checkpoint_bytes, weights_bytes = len(loop.save().to_bytes()), len(dump_weights(loop.family))
    loop.feed.close()
    return _Sample(
        sum(timed) / len(timed),
        evaluation_seconds,
        checkpoint_bytes,
        weights_bytes,
        peak_memory_bytes(device),
        loop.parameter_count,
    )
