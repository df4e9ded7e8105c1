"""Real sweeps under strain: a model or data of 1 GB, an outage of the storage, and random kills."""

import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

import psutil

from benchmarks.sweeps import SPACE
from raytrain.state.state_file import has_state, read_state
from raytrain.storage.files import is_intact
from raytrain.storage.folder import Folder
from tests.support.s3 import KEY, SECRET, S3Server

_LARGE = ["model.width=4096", "model.depth=16", "optim.name=sgd", "optim.lr=1e-4", "ema.decay=null"]
_LARGE += ["train.steps=4", "train.eval_every_steps=2", "train.batch_size=8"]
_TINY = ["model.width=16", "model.depth=1"]
_OUTAGE_SECONDS = 30
_KILLS = 100


class Command:
    """A `tune` command that is under way."""

    def __init__(self, out: object, *arguments: object) -> None:
        self._stamps = tempfile.TemporaryDirectory()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "raytrain.tune", *map(str, [SPACE, *arguments, "--out", out])],
            env=os.environ | {"BENCHMARK_STAMPS": self._stamps.name},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.lines: list[str] = []
        self._reader = threading.Thread(target=lambda: self.lines.extend(self.process.stderr or []))
        self._reader.start()

    def wait_for(self, condition: Callable[[], Any]) -> Any:
        while not (value := condition()):
            assert self.process.poll() is None, "".join(self.lines)
            time.sleep(0.02)
        return value

    def printed_as_ended(self) -> set[str]:
        return set(re.findall(r"\b(t\d+) (?:completed|stopped) at step", "".join(self.lines)))

    def _stamps_by_worker(self) -> dict[int, list[str]]:
        return {int(file.name): file.read_text().split() for file in Path(self._stamps.name).iterdir()}

    def steps(self) -> dict[int, list[float]]:
        """By worker, times at which it has taken a training step."""
        return {worker: list(map(float, words[::2])) for worker, words in self._stamps_by_worker().items()}

    def training_processes(self) -> set[str]:
        return {pid for words in self._stamps_by_worker().values() for pid in words[1::2]}

    def trial(self) -> psutil.Process | None:
        """A live process that has begun to train."""
        for words in self._stamps_by_worker().values():
            with suppress(psutil.Error, IndexError):
                if (process := psutil.Process(int(words[-1]))).status() != psutil.STATUS_ZOMBIE:
                    return process
        return None

    def kill_trial(self, with_worker: bool) -> bool:
        """False if it had just ended."""
        with suppress(psutil.Error):
            if trial := self.trial():
                workers = [each for each in trial.parents() if each.cmdline()[0].startswith("ray::")]
                (workers[0] if with_worker else trial).kill()
                self.wait_for(lambda: self.trial() != trial)
                return True
        return False

    def kill(self) -> None:
        # Ray's agents would take a minute to notice.
        for process in [psutil.Process(self.process.pid), *psutil.Process(self.process.pid).children(True)]:
            with suppress(psutil.Error):
                process.kill()
        self.process.wait()
        self._reader.join()

    def finish(self) -> None:
        self._reader.join()
        assert self.process.wait() == 0, "".join(self.lines)


@contextmanager
def _s3() -> Iterator[S3Server]:
    os.environ.update(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
    with tempfile.TemporaryDirectory() as folder, closing(S3Server(Path(folder), volume_mb=1024)) as server:
        server.start()
        yield server


def _results(out: Any) -> list[Any]:
    trials = read_state(Folder(out)).trials
    return [(t.id, t.status, t.segments, [(e.step, e.scores) for e in t.evaluations]) for t in trials]


def _require_equal(out: Any, undisturbed: Any) -> None:
    """The folders are temporary, so the message has to hold the evidence."""
    failures = {trial.id: trial.failure.message for trial in read_state(Folder(out)).trials if trial.failure}
    for ours, expected in zip_longest(_results(out), _results(undisturbed)):
        assert ours == expected, f"\n{ours}\n{expected}\nFailures: {failures}"


def _require_stored(out: Any, printed: set[str]) -> None:
    folder = Folder(out)
    if printed or has_state(folder):
        state = read_state(folder)
        assert printed <= {trial.id for trial in state.trials if trial.status != "running"}
        assert all(
            re.search(f"{name} (completed|stopped) at", folder.read(f"trials/{name}/log.txt").decode())
            for name in printed
        )
        assert all(is_intact(name, folder.pieces(name)) for name in state.files())


def _watch_memory(command: Command, peaks: dict[str, int]) -> None:
    """The kernel's own high-water marks, which miss no spike between two looks."""
    while command.process.poll() is None:
        with suppress(psutil.Error, OSError, IndexError):
            driver = psutil.Process(command.process.pid)
            brokers = [
                child for child in driver.children(True) if "MessageBroker" in " ".join(child.cmdline())
            ]
            for name, process in [("driver", driver), *(("broker", broker) for broker in brokers)]:
                kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
                peaks[name] = max(peaks.get(name, 0), 1024 * int(kilobytes))
        time.sleep(0.2)


def large_model() -> None:
    with tempfile.TemporaryDirectory() as local:
        _large_model("Local disk", local)
    with _s3() as server:
        _large_model("S3", f"s3://bucket/large?{server.options}")


def _large_model(place: str, out: str) -> None:
    peaks: dict[str, int] = {}

    def started() -> Command:
        command = Command(out, *_LARGE, "--trials", 3, "--concurrency", 1)
        threading.Thread(target=_watch_memory, args=(command, peaks), daemon=True).start()
        return command

    first = started()
    first.wait_for(first.printed_as_ended)
    time.sleep(2)
    first.kill()
    _require_stored(out, first.printed_as_ended())
    started().finish()
    size, _ = Folder(out).listing()["best/weights.safetensors"]
    print(
        f"{place}: {size / 1e6:.0f} MB of weights; the driver peaked at {peaks['driver'] / 1e6:.0f} MB, ",
        end="",
    )
    print(
        f"its broker at {peaks['broker'] / 1e6:.0f} MB; {first.printed_as_ended()} survived a kill 2 s later"
    )


def memory() -> None:
    """Proportional set sizes, which count a page that several processes share only once in all."""
    sweep = [*_TINY, "train.steps=90000", "scaling.cpus_per_worker=0.25", "--trials", 8, "--concurrency", 8]
    heavy = f"family={SPACE.with_name('heavy.py')}:Heavy"
    for name, flags in {"On Ray": [], "With --no-ray": ["--no-ray"]}.items():
        light_bytes, heavy_bytes = (_bytes_in_training(*family, *sweep, *flags) for family in ([], [heavy]))
        print(f"{name}, 8 trials at once take {light_bytes / 1e9:.1f} GB in all, ", end="")
        print(f"and hold a dataset of 1 GB {(heavy_bytes - light_bytes) / 1e9:.1f} times")


def _bytes_in_training(*arguments: object) -> int:
    with tempfile.TemporaryDirectory() as out:
        command = Command(out, *arguments)
        command.wait_for(lambda: len(command.training_processes()) == 8)
        driver = psutil.Process(command.process.pid)
        total = sum(process.memory_full_info().pss for process in [driver, *driver.children(True)])
        command.kill()
    return total


def outage() -> None:
    # A search that learns would depend on the order in which two workers finish.
    sweep = [*_TINY, "train.steps=2700", "--trials", 60, "--concurrency", 2, "--search", "sobol"]
    with _s3() as server, tempfile.TemporaryDirectory() as local:
        Command(local, *sweep).finish()
        kinds = {"refuses": (server.close, server.start), "hangs": (server.suspend, server.resume)}
        for kind, (begin, end) in kinds.items():
            command = Command(out := f"s3://bucket/{kind}?{server.options}", *sweep)
            command.wait_for(command.printed_as_ended)
            begin()
            began = time.time()
            time.sleep(_OUTAGE_SECONDS)
            end()
            ended = time.time()
            command.finish()
            _require_equal(out, local)
            _require_stored(out, command.printed_as_ended())
            workers = [
                [began, *(t for t in times if began < t < ended), ended] for times in command.steps().values()
            ]
            pauses = [max(b - a for a, b in pairwise(times)) for times in workers]
            print(f"The server {kind} for {ended - began:.0f} s: equal results; ", end="")
            print(f"each worker's longest pause was {', '.join(f'{pause:.1f} s' for pause in pauses)}")


def kills() -> None:
    sweep = [*_TINY, "train.steps=900", "--scheduler", "asha", "--trials", 500, "--concurrency", 1]
    kinds = ["a trial", "a worker", "the driver", "the driver as it starts"]
    rng, counts = random.Random(0), dict.fromkeys(kinds, 0)
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as undisturbed:
        reference, command = Command(undisturbed, *sweep, "--no-ray"), Command(out, *sweep)
        for kind in rng.choices(list(counts), weights=[5, 2, 2, 1], k=_KILLS):
            if kind == "the driver as it starts" and not command.steps():
                time.sleep(rng.uniform(0, 10))
            else:
                kind = kind.removesuffix(" as it starts")
                command.wait_for(command.trial)
                time.sleep(rng.uniform(0, 1.5))
            assert command.process.poll() is None, "".join(command.lines)
            counts[kind] += 1
            if kind in kinds[:2]:
                command.wait_for(partial(command.kill_trial, kind == "a worker"))
            else:
                command.kill()
                _require_stored(out, command.printed_as_ended())
                command = Command(out, *sweep)
        reached = len(_results(out))
        command.finish()
        reference.finish()
        _require_equal(out, undisturbed)
        assert (
            len({Path(folder, "best/weights.safetensors").read_bytes() for folder in (out, undisturbed)}) == 1
        )
    print(f"Kills of {counts} in the first {reached} of 500 trials: equal scores, and equal best weights")
