"""What a sweep will do, and what it will cost, from a few real steps on this machine."""

import math
import os
from dataclasses import dataclass, replace

from raytrain.config.trees import within
from raytrain.driver.plan import SweepPlan
from raytrain.driver.proxies import naming
from raytrain.driver.request import Request
from raytrain.driver.resuming import check_resume
from raytrain.driver.run import output_folder
from raytrain.formatting import counted, duration, setting, size
from raytrain.output import logger
from raytrain.search.initial import initial_segments
from raytrain.search.planned_trials import USUAL_COST, planned_trials
from raytrain.state.spec import proxy_name
from raytrain.state.sweep_state import FINALISTS
from raytrain.trainables.protocol import Measurement, Sizes

# Starting and ending Ray and its workers, and a trial's cold start, measured on 2 cores.
_RAY_SECONDS, _COLD_SECONDS = 30.0, 5.0
_RAY_BYTES = 1.2e9
# A proxy that costs more than this share of a full training gets a warning.
_DEAR_COST = 0.5


@dataclass(frozen=True)
class _Cost:
    """A proxy's, as a share of a full training."""

    share: float = USUAL_COST
    text: str = ""


def preview(plan: SweepPlan, costs: list[_Cost] | None = None) -> list[str]:
    spec, steps = plan.spec, plan.preflight.total_steps
    length = f" of {'up to ' * bool(spec.proxies)}{steps} steps" if steps else ""
    baseline = ", the baseline included," if plan.trainable.has_baseline and spec.train_baseline else ""
    lines = [f"{counted(spec.trials, 'trial')}{length}{baseline} for {spec.objective}"]
    if not spec.early_scores_count:
        lines[0] += f", by each run's {spec.objective.score} score"
    if spec.target is not None:
        lines[0] += f", until one completes with {setting(spec.target)} or better"
    for key, axis in spec.space.items():
        needs = " and ".join(f"{other} is {' or '.join(map(str, v))}" for other, v in axis.only_if.items())
        lines.append(f"  {key}: {axis.text}{f', only if {needs}' if needs else ''}")
    if spec.decays:
        lines.append(f"  ema.decay: {spec.decays.text}, all tracked in every trial")
    if spec.proxies:
        lines += _sizes_planned(plan, costs or [_Cost()] * len(spec.proxies))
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


def _sizes_planned(plan: SweepPlan, costs: list[_Cost]) -> list[str]:
    proxies, counts = plan.space.proxies, _counts(plan, costs)
    own = {key: plan.trainable.value_of(key, {}) for proxy in proxies for key in proxy}
    full = ",".join(f"{key}={setting(value)}" for key, value in own.items() if value is not None)
    names = [*map(proxy_name, proxies), f"the full size {full}".strip()]
    notes = [*(cost.text and f", {cost.text}" for cost in costs), ", among which is the winner"]
    return [
        f"{name[0].upper()}{name[1:]}: about {counted(count, 'trial')}{note}"
        for name, count, note in zip(names, counts, notes, strict=True)
    ]


def _counts(plan: SweepPlan, costs: list[_Cost]) -> list[int]:
    """The trials at each size. No size has more than the space's points and the baseline."""
    counts = planned_trials([cost.share for cost in costs], plan.spec.trials, plan.spec.most_at_full_size)
    return [int(min(count, (plan.space.size() or math.inf) + 1)) for count in counts]


def quote(plan: SweepPlan, request: Request) -> list[str]:
    if check_resume(request.stored, folder := output_folder(plan, request), plan, request):
        logger.info(f"{folder} can be resumed. The figures below are those of the whole sweep")
    scaling = plan.trainable.scaling
    [trials] = _counts(plan, [])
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
    costs = [_cost(plan, proxy, pack, sample) for proxy in range(len(plan.space.proxies))]
    counts = _counts(plan, costs)
    seconds, how = _time(plan, request, sample, counts, [cost.share for cost in costs], slots, pack)
    bound = "about" if sample.is_whole else "more than"
    lines = [*preview(plan, costs), *sample.lines]
    lines.append(f"Time:   {bound} {duration(min(seconds, request.budget_seconds))}{how}")
    if costs:
        without, _ = _time(plan, request, sample, [sum(counts)], [], slots, pack)
        lines.append(
            f"Saving: without proxies, {counted(sum(counts), 'trial')} would take {bound} "
            f"{duration(without)}, or {without / seconds:.1f} times as long"
        )
    if sample.sizes:
        lines += _size_lines(plan, request, sample, sample.sizes, counts[-1], slots)
    return lines


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _measured(plan: SweepPlan, pack: int, proxy: int | None = None) -> Measurement:
    """With the baseline's values, or else those in the middle of the ranges."""
    space = plan.space
    if proxy is None and plan.trainable.has_baseline:
        segment = space.baseline()
    else:
        segment = space.segment(initial_segments(space, [{}])[0].params, proxy=proxy)
    run, count = plan.trainable.measure(segment, pack), plan.spec.runs_per_trial
    return replace(run, seconds=count * run.seconds, packed_seconds=count * run.packed_seconds)


def _cost(plan: SweepPlan, proxy: int, pack: int, full: Measurement) -> _Cost:
    with naming(values := plan.space.proxies[proxy]):
        own = _measured(plan, pack, proxy)
    if own.is_whole:
        share, what = own.packed_seconds / full.packed_seconds, "a full training"
    elif own.report_seconds and full.report_seconds:
        share, what = own.report_seconds / full.report_seconds, "the full size's time for a report"
    else:
        return _Cost(text="whose cost did not show in this time")
    is_bound = own.is_whole and not full.is_whole
    if share > _DEAR_COST and not is_bound:
        logger.warning(f"{proxy_name(values)} takes {share:.0%} of {what}. A good one takes a tenth or less")
    return _Cost(share, f"each at {'under ' * is_bound}{share:.1%} of {what}")


def _time(
    plan: SweepPlan,
    request: Request,
    sample: Measurement,
    counts: list[int],
    costs: list[float],
    slots: int,
    pack: int,
) -> tuple[float, str]:
    """The seconds, and the end of the line that gives them. `counts` has the full size after the proxies."""
    sizes = list(zip(plan.sizes[-len(counts) :], [*costs, 1], counts, strict=True))
    if not plan.preflight.total_steps:
        cheap = sum(cost * count for _, cost, count in sizes[:-1])
        rounds = math.ceil((counts[-1] + request.extra_trainings) / slots) + cheap / slots
        return sample.seconds * rounds, f" if no trial is stopped early, {slots} at a time"
    trainings = sum(cost * each.trainings(count) for each, cost, count in sizes) + request.extra_trainings
    parallel, full, packed = math.ceil(slots / pack), sample.seconds, sample.packed_seconds
    # The last trial to go the whole way leaves the other slots idle.
    seconds = max(full, packed * trainings / parallel + max(full - packed / parallel, 0) / 2)
    seconds += 0 if request.no_ray else _RAY_SECONDS
    if not plan.trainable.scaling.reuse_workers:
        seconds += _COLD_SECONDS * sum(counts) * plan.spec.runs_per_trial / parallel
    unit = "trials" if plan.spec.average_over else "trainings"
    pace = f"{slots} at a time" + f" in packs of {pack}" * (pack > 1)
    return seconds, f", {pace} ({trainings:.1f} full {unit} of {duration(packed)} each)"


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
