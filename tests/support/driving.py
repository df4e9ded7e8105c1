"""Driving the training loop directly, in this process or on several ranks without Ray."""

import faulthandler
import math
import multiprocessing
import os
import pickle
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
import torch.distributed as dist

from raytrain.config.loader import read_raw_config
from raytrain.config.schema import Config
from raytrain.config.typed import plain
from raytrain.config.yaml_text import parse_overrides
from raytrain.messages import StartRequest, TrainRequest, WorkerResult
from raytrain.model.config import build_config, config_from
from raytrain.model.splits import DatasetCache
from raytrain.output import messages_into
from raytrain.trainables.family.runner import FamilyRunner
from raytrain.trainables.protocol import Worker
from raytrain.training.checkpoints import Checkpoint
from raytrain.training.distributed import DistributedContext
from raytrain.training.loop import Trainer

TOY = Path(__file__).with_name("toy.yaml")
_TIMEOUT_SECONDS = 120

# One server imports torch and what the modules of tests import, and each process is a fork of it.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.support.preload"])
# The classes of a family file exist only in a process that has read a config which names it.
ForkingPickler.register(Config, lambda config: (config_from, (plain(config),)))


def configured(*overrides, family=None, config=TOY):
    """The toy's config, or that of a class in a test module. A later override wins."""
    named = [f"family={family.__module__}:{family.__name__}"] if family else []
    raw = read_raw_config(config)
    for override in [*named, *overrides]:
        raw = raw.updated(parse_overrides([override]))
    return build_config(raw)


def trained(config, steps=0, ranks=None):
    trainer = Trainer(config, DatasetCache().load(config), ranks)
    for _ in range(steps):
        trainer.step()
    return trainer


@dataclass
class Run:
    evaluations: list
    last: WorkerResult
    # Every tensor of this rank's training state, at the end.
    state: dict
    warnings: list

    @property
    def history(self):
        return [(e.step, e.scores, e.training) for e in self.evaluations]


class LoneRunner(FamilyRunner):
    def run(self, request):
        result = WorkerResult()
        with messages_into(result.warnings):
            for _ in self.work(request, result):
                continue
        return result


def runner_on(ranks=None):
    return LoneRunner(Worker(ranks.rank, ranks.size, str(ranks.device)) if ranks else Worker())


def drive(config, checkpoint=None, until=math.inf, ranks=None):
    """Give a runner requests until the run ends, or has a checkpoint at or after step `until`."""
    runner, evaluations, warnings = runner_on(ranks), [], []
    onward = TrainRequest("t", math.inf, save_at_end=True, to_beat=(0, math.inf))
    request = StartRequest(**vars(onward), config=plain(config), checkpoint=checkpoint)
    while True:
        result = runner.run(request)
        evaluations += filter(None, [result.evaluation])
        warnings += result.warnings
        if result.failure or result.divergence or result.step >= min(until, result.total_steps):
            state = runner.trainer.state.save().tensors if runner.trainer else {}
            return Run(evaluations, result, state, warnings)
        request = onward


def finish(config, checkpoint=None, until=math.inf, ranks=None):
    """`drive`, for a run that must go well."""
    run = drive(config, checkpoint, until, ranks)
    assert not run.last.failure, run.last.failure.traceback or run.last.failure.message
    assert not run.last.divergence, run.last.divergence
    return run


def counters_in(checkpoint):
    return Checkpoint.from_file(checkpoint).metadata["counters"]


def assert_identical(tensors, expected):
    torch.testing.assert_close(dict(tensors), dict(expected), rtol=0, atol=0)


def on_ranks(size, function, *arguments, backend="gloo", devices=None):
    """Each rank's `function(*arguments, ranks=...)`, in a fresh process. A rank that hangs fails the test."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            DistributedContext(rank, size, torch.device(devices[rank] if devices else "cpu"))
            for rank in range(size)
        ]
        processes = [
            _processes.Process(target=_serve, args=(Path(folder), own, backend, function, arguments))
            for own in ranks
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + _TIMEOUT_SECONDS
            while alive := [process.sentinel for process in processes if process.is_alive()]:
                assert wait(alive, max(deadline - time.monotonic(), 0)), "a rank hangs"
                assert not any(process.exitcode for process in processes), "a rank failed: see its stderr"
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
        return [pickle.loads((Path(folder) / str(rank)).read_bytes()) for rank in range(size)]


def _serve(folder, ranks, backend, function, arguments):
    faulthandler.dump_traceback_later(_TIMEOUT_SECONDS - 2)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    if ranks.device.type == "cuda":
        torch.cuda.set_device(ranks.device)
    if ranks.size > 1:
        store = dist.FileStore(str(folder / "store"), ranks.size)
        timeout = timedelta(seconds=_TIMEOUT_SECONDS)
        dist.init_process_group(backend, store=store, rank=ranks.rank, world_size=ranks.size, timeout=timeout)
    (folder / str(ranks.rank)).write_bytes(pickle.dumps(function(*arguments, ranks=ranks)))
    if ranks.size > 1:
        dist.barrier()
        # A trial's process ends so too. Destroying a gloo group can hang under older versions of torch.
        os._exit(0)
