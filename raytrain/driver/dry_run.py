"""What a sweep will do, and what it will cost, from a few real steps on this machine."""

import math
import os
from dataclasses import replace

from raytrain.config.trees import within
from raytrain.driver.plan import SweepPlan
from raytrain.driver.request import Request
from raytrain.driver.resuming import check_resume
from raytrain.driver.run import output_folder
from raytrain.formatting import counted, duration, size
from raytrain.output import logger
from raytrain.state.sweep_state import FINALISTS
from raytrain.trainables.protocol import Measurement, Sizes

# Starting and ending Ray and its workers, and a trial's cold start, measured on 2 cores.
_RAY_SECONDS, _COLD_SECONDS = 30.0, 5.0
_RAY_BYTES = 1.2e9


def preview(plan: SweepPlan) -> list[str]:
    spec, length = plan.spec, f" of {plan.preflight.total_steps} steps" if plan.preflight.total_steps else ""
    baseline = ", the baseline included," if plan.trainable.has_baseline else ""
    lines = [f"{counted(spec.trials, 'trial')}{length}{baseline} for {spec.objective}"]
    if not spec.early_scores_count:
        lines[0] += f", by each run's {spec.objective.score} score"
    for key, axis in spec.space.items():
        needs = " and ".join(f"{other} is {' or '.join(map(str, v))}" for other, v in axis.only_if.items())
        lines.append(f"  {key}: {axis.text}{f', only if {needs}' if needs else ''}")
    if spec.decays:
        lines.append(f"  ema.decay: {spec.decays.text}, all tracked in every trial")
    if spec.average_over:
        lines.append(f"Each trial is the mean of {spec.runs_per_trial} runs, with {spec.averaged}")
    rules = plan.scheduler.rules().explained(spec.rungs).replace("at step", f"at {spec.step_name}")
    lines.append(f"Search: {spec.search}. Scheduler: {spec.scheduler.partition('(')[0]}; {rules}")
    if start := spec.warm_start:
        lines.append(f"Warm start: {counted(len(start.params), 'trial')} of {start.folder}")
    if length and not spec.average_over and any(within(key, "train") for key in spec.space):
        lines.append(
            "These are the baseline's steps. Runs of as many epochs are compared at equal shares, "
            "and others evaluation by evaluation"
        )
    return lines


def quote(plan: SweepPlan, request: Request) -> list[str]:
    if check_resume(request.stored, folder := output_folder(plan, request), plan, request):
        logger.info(f"{folder} can be resumed. The figures below are those of the whole sweep")
    spec, scaling = plan.spec, plan.trainable.scaling
    trials = int(min(spec.trials, (plan.space.size() or math.inf) + 1))
    asked = request.pack_size(plan.trainable)
    sample = _measured(plan, pack := min(asked or 1, trials))
    if not request.no_ray:
        fitting = sample.gpus / (scaling.gpus_per_worker or 1) or _allowed_cores() / scaling.cpus_per_worker
        workers = max(int(fitting // scaling.workers), 1)
    else:
        workers = 1 if sample.gpus else math.ceil((request.concurrency or 1) / pack)
    if not asked and sample.best_pack_size > 1:
        pack = min(sample.best_pack_size, math.ceil(min(request.concurrency or trials, trials) / workers))
        sample = _measured(plan, pack)
    slots = min(request.concurrency or pack * workers, trials)
    slots = min(slots, pack * workers) if request.no_ray else slots
    lines = [*preview(plan), *sample.lines, _time_line(plan, request, sample, trials, slots, pack)]
    return lines + (_size_lines(plan, request, sample, sample.sizes, trials, slots) if sample.sizes else [])


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _measured(plan: SweepPlan, pack: int) -> Measurement:
    space = plan.space
    middle = space.at([0.5] * len(space.dimensions))
    segment = space.baseline() if plan.trainable.has_baseline else space.segment(middle)
    run, count = plan.trainable.measure(segment, pack), plan.spec.runs_per_trial
    return replace(run, seconds=count * run.seconds, packed_seconds=count * run.packed_seconds)


def _time_line(
    plan: SweepPlan, request: Request, sample: Measurement, trials: int, slots: int, pack: int
) -> str:
    budget_seconds, total_steps = request.budget_seconds, plan.preflight.total_steps
    if not total_steps:
        seconds = min(sample.seconds * math.ceil((trials + request.extra_trainings) / slots), budget_seconds)
        bound = "about" if sample.is_whole else "more than"
        return f"Time:   {bound} {duration(seconds)} if no trial is stopped early, {slots} at a time"
    steps = plan.spec.runs_per_trial if plan.spec.average_over else total_steps
    trainings = plan.scheduler.rules().expected_trainings(plan.spec.rungs or [], steps, trials)
    trainings += request.extra_trainings
    parallel, full, packed = math.ceil(slots / pack), sample.seconds, sample.packed_seconds
    # The last trial to go the whole way leaves the other slots idle.
    seconds = max(full, packed * trainings / parallel + max(full - packed / parallel, 0) / 2)
    seconds += 0 if request.no_ray else _RAY_SECONDS
    if not plan.trainable.scaling.reuse_workers:
        seconds += _COLD_SECONDS * trials * plan.spec.runs_per_trial / parallel
    unit = "trials" if plan.spec.average_over else "trainings"
    pace = f"{slots} at a time" + f" in packs of {pack}" * (pack > 1)
    return (
        f"Time:   about {duration(min(seconds, budget_seconds))}, {pace} "
        f"({trainings:.1f} full {unit} of {duration(packed)} each)"
    )


def _size_lines(
    plan: SweepPlan, request: Request, sample: Measurement, sizes: Sizes, trials: int, slots: int
) -> list[str]:
    scheduler = plan.scheduler
    paused = (
        trials if scheduler.is_synchronous else scheduler.rules().paused_per_rung * len(plan.spec.rungs or [])
    )
    # The two newest checkpoints, that of the last evaluation, and one that a clone may start from.
    per_trial = (4 if scheduler.mutated else 3) * sizes.checkpoint_bytes + sizes.weights_bytes
    # The leader, the finalists and the baseline, and then `best/`. A save writes before it deletes.
    lasting = (FINALISTS + 2) * (sizes.checkpoint_bytes + sizes.weights_bytes) + sizes.frozen_bytes
    lasting += sizes.weights_bytes + sizes.frozen_bytes
    disk = 2 * (min(trials, slots + paused) * per_trial + lasting)
    memory = f"{size(sizes.memory_bytes)} a worker"
    if not (request.no_ray or sample.gpus):
        in_all = _RAY_BYTES + (slots * plan.trainable.scaling.workers + 1) * sizes.memory_bytes
        memory = f"about {size(in_all)} in all, {memory}"
    return [f"Memory: {memory}", f"Disk:   at most {size(disk)}, and {size(lasting)} at the end"]
