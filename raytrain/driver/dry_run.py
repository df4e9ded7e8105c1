"""What a sweep will do, and what it will cost, from a few real steps on this machine."""

import math
import os

from raytrain.config.trees import within
from raytrain.driver.jobs import SweepJob
from raytrain.driver.options import Options
from raytrain.driver.resuming import check_resume
from raytrain.driver.run import check_job
from raytrain.driver.script_quote import script_quote
from raytrain.formatting import counted, duration, size
from raytrain.output import logger
from raytrain.state.sweep_state import FINALISTS
from raytrain.trainables.protocol import Measurable, Measurement

# Starting and ending Ray and its workers, measured on 2 cores.
_OVERHEAD_SECONDS = 20.0
_RAY_BYTES = 1.2e9


def preview(job: SweepJob) -> list[str]:
    spec, length = job.spec, f" of {job.preflight.total_steps} steps" if job.preflight.total_steps else ""
    baseline = ", the baseline included," if job.trainable.has_baseline else ""
    lines = [f"{counted(spec.trials, 'trial')}{length}{baseline} for {spec.objective}"]
    for key, axis in spec.space.items():
        needs = " and ".join(f"{other} is {' or '.join(map(str, v))}" for other, v in axis.only_if.items())
        lines.append(f"  {key}: {axis.text}{f', only if {needs}' if needs else ''}")
    if spec.decays:
        lines.append(f"  ema.decay: {spec.decays.text}, all tracked in every trial")
    rules = job.scheduler.rules.explained(spec.rungs)
    lines.append(f"Search: {spec.search}. Scheduler: {spec.scheduler.partition('(')[0]}; {rules}")
    if start := spec.warm_start:
        lines.append(f"Warm start: {counted(len(start.params), 'trial')} of {start.folder}")
    if length and any(within(key, "train") for key in spec.space):
        lines.append(
            "These are the baseline's steps. Runs of as many epochs are compared at equal shares, "
            "and others evaluation by evaluation"
        )
    return lines


def quote(job: SweepJob, options: Options) -> list[str]:
    if check_resume(folder := check_job(job, options), job, options):
        logger.info(f"{folder} can be resumed. The figures below are those of the whole sweep")
    spec, run, scaling, rules = job.spec, job.preflight, job.trainable.scaling, job.scheduler.rules
    if not isinstance(job.trainable, Measurable):
        workers = max(_cores() // scaling.cpus_per_worker, 1) if options.use_ray else 1
        fitting = (
            options.concurrency or workers * scaling.pack_size
            if options.use_ray
            else options.pack_size(scaling) or 1
        )
        at_once = min(fitting, spec.trials)
        return [*preview(job), *script_quote(job, options, int(at_once))]
    trials = min(spec.trials, (job.space.size() or math.inf) + 1)
    pack = int(min(options.pack_size(scaling) or 1, trials))
    in_pack = {"scaling.trials_per_worker": pack} if scaling.pack_size > 1 else {}
    sample, rungs = job.trainable.measure(job.space.baseline().values | in_pack), spec.rungs or []
    workers_here = sample.gpus / (scaling.gpus_per_worker or 1) or _cores() / scaling.cpus_per_worker
    fitting = workers_here // scaling.workers
    if not options.pack_size(scaling) and sample.best_pack_size > 1:
        at_once = math.ceil(
            min(options.concurrency or trials, trials) / (max(fitting, 1) if options.use_ray else 1)
        )
        pack = min(sample.best_pack_size, at_once)
        in_pack = {"scaling.trials_per_worker": pack}
        sample = job.trainable.measure(job.space.baseline().values | in_pack)
    slots = int(min(options.concurrency or pack * max(fitting, 1), trials)) if options.use_ray else pack
    parallel, overhead_seconds = math.ceil(slots / pack), _OVERHEAD_SECONDS if options.use_ray else 0.0
    if not scaling.reuse_workers:
        overhead_seconds *= trials / parallel
    full, packed = (
        run.total_steps * step_seconds / scaling.workers + run.evaluations * sample.evaluation_seconds
        for step_seconds in (sample.step_seconds, sample.packed_step_seconds)
    )
    trainings = rules.expected_trainings(rungs, run.total_steps, int(trials))
    trainings += options.extra_trainings
    # The last trial to go the whole way leaves the other slots idle.
    seconds = overhead_seconds + max(
        full, packed * trainings / parallel + max(full - packed / parallel, 0) / 2
    )
    paused = trials if job.scheduler.is_synchronous else rules.paused_per_rung * len(rungs)
    unfinished = min(trials, slots + paused)
    # The two newest checkpoints, that of the last evaluation, and one that a clone may start from.
    per_trial = (4 if job.scheduler.mutated else 3) * sample.checkpoint_bytes + sample.weights_bytes
    # The leader, the finalists and the baseline, and then `best/`. A save writes before it deletes.
    lasting = (FINALISTS + 2) * (sample.checkpoint_bytes + sample.weights_bytes) + sample.frozen_bytes
    lasting += sample.weights_bytes + sample.frozen_bytes
    disk = 2 * (unfinished * per_trial + lasting)
    memory, device = f"{size(sample.memory_bytes)} a worker", "CUDA" if sample.gpus else "CPU"
    if options.use_ray and not sample.gpus:
        in_all = _RAY_BYTES + (parallel * scaling.workers + 1) * sample.memory_bytes
        memory = f"about {size(in_all)} in all, {memory}"
    step = "captured step" if sample.is_captured else "step without a CUDA graph" if sample.gpus else "step"
    pace = f"{parallel} at a time" if pack == 1 else f"{slots} at a time in packs of {pack}"
    return [
        *preview(job),
        f"Measured on this machine's {device}: {sample.step_seconds * 1e3:.3g} ms a {step}, "
        f"{duration(sample.evaluation_seconds)} an evaluation, {sample.parameter_count:,} parameters",
        *_pack_lines(sample, pack if in_pack else 1),
        f"Time:   about {duration(min(seconds, options.budget_seconds or math.inf))}, {pace} "
        f"({trainings:.1f} full trainings of {duration(packed)} each)",
        f"Memory: {memory}",
        f"Disk:   at most {size(disk)}, and {size(lasting)} at the end",
    ]


def _pack_lines(sample: Measurement, size: int) -> list[str]:
    if size > 1:
        return [f"Pack:   {sample.packed_step_seconds * 1e3:.3g} ms per trial and step, in a pack of {size}"]
    return []


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
