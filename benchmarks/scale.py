"""The real driver on 1,000 simulated slots. They answer in real time, so a slow driver leaves them idle."""

import heapq
import itertools
import logging
import math
import os
import queue
import random
import tempfile
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from ray import tune

from benchmarks.curve_sets import Task
from benchmarks.replay import replay
from benchmarks.search import job_for, sweep
from raytrain import Sweep
from raytrain.cluster.capacity import fit
from raytrain.cluster.ray_pool import WORKER_GROUPS, RayPool
from raytrain.cluster.worker import Ready
from raytrain.config.schema import ScalingConfig
from raytrain.driver import run
from raytrain.messages import End, Halt, StartRequest, TrainRequest, WorkerResult
from raytrain.output import logger
from raytrain.state.trial import RAW, Evaluation
from raytrain.storage.files import File, named

_SLOTS = 1000
# From one evaluation to the next, give or take a half. A full trial has nine.
_SECONDS = 10.0
_STEPS, _TOTAL_STEPS = 180, 1620


@dataclass(eq=False)
class _Group:
    workers: list[str]


@dataclass
class _Slot:
    request: TrainRequest
    step: int
    lr: float
    is_halted: bool = False


class Cluster:
    """Stands in for `RayBackend`. Its workers share one thread, and store files of one byte."""

    def __init__(self, out: Path) -> None:
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._out, self._numbers, self._rng = out, itertools.count(), random.Random(0)
        self._slots: dict[str, _Slot] = {}
        self._due: list[tuple[float, str]] = []
        # When each stretch of training began and ended, and when each trial first began.
        self.spans: list[tuple[float, float]] = []
        self.starts: list[float] = []
        self.cpu_seconds = 0.0
        for name in ("checkpoints", "weights"):
            (out / name).mkdir(exist_ok=True)
        threading.Thread(target=self._serve, daemon=True).start()

    def nodes(self, without: Collection[str] = ()) -> list[dict[str, float]]:
        return [{"CPU": 8}] * (_SLOTS // 8)

    free = nodes

    def start_group(self, size: int, without: Collection[str]) -> _Group:
        group = _Group([f"worker/{next(self._numbers)}" for _ in range(size)])
        for slot in group.workers:
            self.events.put((slot, Ready("node")))
        return group

    def post(self, slot: str, message: Any) -> None:
        self._inbox.put((slot, message))

    def dismiss(self, worker: str) -> None:
        return

    def _serve(self) -> None:
        while True:
            try:
                self._take(
                    *self._inbox.get(timeout=max(self._due[0][0] - time.time(), 0) if self._due else None)
                )
            except queue.Empty:
                self._answer(heapq.heappop(self._due)[1])
            self.cpu_seconds = time.thread_time()

    def _take(self, name: str, message: Any) -> None:
        if isinstance(message, Halt):
            self._slots[name].is_halted = True
        elif isinstance(message, StartRequest):
            step = int(message.checkpoint.name.split("-")[1]) if message.checkpoint else 0
            self.starts += [time.time()] * (not step)
            self._train(name, _Slot(message, step, message.config["optim"]["lr"]))
        elif isinstance(message, TrainRequest):
            self._train(name, _Slot(message, self._slots[name].step, self._slots[name].lr))
        elif isinstance(message, End):
            self._slots.pop(name, None)
        else:
            self.events.put((name, WorkerResult()))

    def _train(self, name: str, slot: _Slot) -> None:
        self._slots[name], now = slot, time.time()
        self.spans.append((now, now + _SECONDS * self._rng.uniform(0.5, 1.5)))
        heapq.heappush(self._due, (self.spans[-1][1], name))

    def _answer(self, name: str) -> None:
        slot = self._slots[name]
        slot.step += _STEPS
        loss = 1 + math.log10(slot.lr / 3e-3) ** 2 + _STEPS / slot.step + self._rng.gauss(0, 0.01)
        evaluation = Evaluation(
            slot.step, slot.step // _STEPS, {RAW: {"mse": loss}}, RAW, loss, {"lr": slot.lr}
        )
        result = WorkerResult(slot.step, _TOTAL_STEPS, evaluation=evaluation, rank_key=(0, loss), node="node")
        result.seconds, result.checkpoint = {"compute": _SECONDS}, self._file("checkpoints", slot)
        result.weights = self._file("weights", slot) if (0, loss) < slot.request.to_beat else None
        following = None if slot.is_halted else slot.request.following(result)
        result.goes_on = following is not None
        self.events.put((name, result))
        if following:
            self._train(name, _Slot(following, slot.step, slot.lr))

    def _file(self, kind: str, slot: _Slot) -> File:
        name = named(
            f"{kind}/{slot.request.trial_id}-{slot.step}-{next(self._numbers)}", ".safetensors", b"x"
        )
        (self._out / name).write_bytes(b"x")
        return File(name=name)


def _simulate(trials: int) -> float:
    """Gives the driver's CPU seconds, from the opening of its pool to its last line."""
    opened: list[tuple[Cluster, float, float]] = []

    def open_pool(*_: Any) -> RayPool:
        opened.append((cluster := Cluster(Path(out)), time.time(), time.process_time()))
        return RayPool(cluster, fit(ScalingConfig(), cluster.nodes()), None, WORKER_GROUPS, 600)

    space = {"optim.lr": tune.loguniform(1e-5, 1e-1), "optim.weight_decay": tune.loguniform(1e-4, 1e-1)}
    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(run, "_open_pool", open_pool),
        mock.patch.object(logger, "handlers", [logging.FileHandler(os.devnull)]),
    ):
        Sweep(
            Path(__file__).with_name("mlp.yaml"), space, trials=trials, search="sobol", scheduler="asha"
        ).run(out=out)
        cluster, began, cpu_before = opened[0]
        cpu_seconds = time.process_time() - cpu_before - cluster.cpu_seconds
    # After the last trial has begun, a free slot may have nothing to take.
    end = cluster.starts[-1]
    busy = sum(min(b, end) - a for a, b in cluster.spans if a < end) / (_SLOTS * (end - began))
    print(f"{trials} trials, {len(cluster.spans)} results in {time.time() - began:.0f} s: ", end="")
    print(f"{cpu_seconds:.1f} s of driver CPU; slots {busy:.1%} busy in the first {end - began:.0f} s")
    return cpu_seconds


def main() -> None:
    # The first sweep of a process also pays for imports, which would flatter the ratio.
    with mock.patch(f"{__name__}._SECONDS", 0.01):
        _simulate(4)
    few, many = _simulate(1000), _simulate(10_000)
    print(f"10,000 trials against 1,000: {many / few:.1f}x the driver's CPU time")


def suggestion() -> None:
    """The driver's CPU time from one new trial to the next, with all decisions in between."""
    logger.setLevel(logging.ERROR)
    for keys in (5, 50):
        stamps: list[float] = []

        def bowl(units: np.ndarray, stamps: list[float] = stamps) -> np.ndarray:
            stamps.append(time.process_time())
            return np.square(units - 0.3).sum() + 1 / np.arange(1, 10)

        task = Task("bowl", "made up", [0] * keys, 0, 1, [[0.9] * keys], [], bowl)
        state = sweep(task, 0, math.inf, trials=1000)[1]
        gaps, started = np.diff(stamps[-100:]), time.process_time()
        state.spec.trials += 1
        replay(job_for(task, 0, 1001), lambda params, number: 1 / number, state)
        resume_seconds = time.process_time() - started
        print(f"{keys} keys, trials 901 to 1,000: {np.median(gaps) * 1e3:.0f} ms each, ", end="")
        print(f"at most {gaps.max() * 1e3:.0f} ms. A resume with one more took {resume_seconds:.1f} s")
