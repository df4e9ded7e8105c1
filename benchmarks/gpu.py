"""Checks raytrain on this machine's GPU, and times it beside Optuna with a plain loop.

    python -m benchmarks.gpu --short    # what `make gpu-check` runs: it ends within 8 minutes
    python -m benchmarks.gpu            # three families, four times the trials, and whole ones for the peer

Each part is a process with a time limit, and the folder that is printed keeps its log and its sweep.
Without a GPU, either form is a rehearsal on a tiny scale, whose figures mean nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow.parquet as pq
import torch

ROOT = Path(__file__).parents[1]
_TRANSFORMER = ["examples/gpt/config.yaml", "train={micro_batches: 1, precision: bf16}", "ema.decay=0.999"]
_LARGE = ("model={width: 1024, depth: 24, heads: 16, context: 512}", "train.batch_size=16")


@dataclass(frozen=True)
class Scale:
    # For the whole check, and for each of its parts.
    seconds: float
    part_seconds: float
    families: tuple[str, ...] = ("diffusion", "flow", "policy")
    trials: int = 64
    workers: int = 4
    pack_size: int = 16
    # The peer is timed until this evaluation of a trial's nine, with each of these counts of processes.
    peer_evaluations: int = 1
    peer_processes: tuple[int, ...] = (1, 4, 8, 16)
    overrides: tuple[str, ...] = ()
    transformer: tuple[str, ...] = _LARGE
    tests: tuple[str, ...] = ("-n", "8")
    main_job: tuple[str, ...] = ()


# On an H100, one family's sweep and its peer take half of the time.
SHORT = Scale(470, 140, families=("diffusion",), main_job=("--trials", "3"))
FULL = Scale(7200, 1200, trials=256, peer_evaluations=9)
REHEARSAL = Scale(
    900,
    300,
    families=("flow",),
    trials=4,
    workers=2,
    pack_size=2,
    peer_processes=(1, 2),
    overrides=("train.steps=9", "train.eval_every_steps=3"),
    transformer=(),
    tests=("-p", "tests.support.simulated_gpu", "-k", "more_trials"),
    main_job=("--trials", "3"),
)


@dataclass
class Check:
    scale: Scale
    folder: Path
    failed: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)

    def run(self, name: str, *arguments: object) -> tuple[float, str] | None:
        """Runs a module, and gives its seconds and its last line. None if it fails or hangs."""
        log, started = self.folder / f"{name}.log", time.monotonic()
        limit = min(self.scale.part_seconds, self.started + self.scale.seconds - started)
        command = [sys.executable, "-u", "-m", *map(str, arguments)]
        with log.open("w") as file:
            process = subprocess.Popen(command, cwd=ROOT, stdout=file, stderr=file, start_new_session=True)
        try:
            trouble = process.wait(max(limit, 0)) and "failed"
        except subprocess.TimeoutExpired:
            trouble = f"was ended after {max(limit, 0):.0f} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if trouble:
            self.failed.append(name)
            self.say(f"{name} {trouble}: see {log}")
            return None
        return time.monotonic() - started, log.read_text().strip().rpartition("\n")[2]

    def say(self, line: str) -> None:
        print(line, flush=True)
        with (self.folder / "results.md").open("a") as results:
            print(line, file=results)

    def sweep(self, name: str, family: str, *arguments: object) -> float | None:
        """The seconds of the whole command."""
        out, space = self.folder / name, f"search_spaces/{family}.py"
        if not (
            ended := self.run(name, "raytrain.tune", space, *self.scale.overrides, *arguments, "--out", out)
        ):
            return None
        if set(pq.read_table(out / "trials.parquet")["status"].to_pylist()) - {"completed", "stopped"}:
            self.failed.append(name)
            self.say(f"{name} has trials that went wrong: see {out}")
            return None
        return ended[0]


def check_correctness(check: Check) -> None:
    """The tests also fork trials on the device, and make a capture fail, and a kernel."""
    # If the time runs out, the log still has each test that ended, and the stack of one that hangs.
    flags = "-v", "-o", "faulthandler_timeout=60", *check.scale.tests
    if ended := check.run("tests", "pytest", *flags, "tests/gpu"):
        check.say(f"tests: {ended[1].strip('= ')}")


def sweep_rows(check: Check, family: str) -> Iterator[tuple[str, str, float, float]]:
    scale, trials = check.scale, check.scale.trials
    share = [f"scaling.gpus_per_worker={1 / scale.workers}"] if torch.cuda.is_available() else []
    flags = "--trials", trials, "--search", "sobol", "--scheduler", "fifo"
    ours = check.sweep(family, family, *share, f"scaling.trials_per_worker={scale.pack_size}", *flags)
    counts = ",".join(map(str, scale.peer_processes))
    settings = f"configs/{family}.yaml", counts, scale.peer_evaluations, *scale.overrides
    if (peer := check.run(f"{family}-peer", "benchmarks.peers.optuna_family", *settings)) and ours:
        seconds = {int(count): each * trials / int(count) for count, each in json.loads(peer[1]).items()}
        work, best = f"{trials} trials of `{family}`", min(seconds, key=seconds.__getitem__)
        yield work, "Optuna, one trial at a time", ours, seconds[1]
        yield work, f"Optuna at its best, {best} at a time", ours, seconds[best]


def rows(check: Check) -> Iterator[tuple[str, str, float, float]]:
    steps = {
        "`diffusion`": ["configs/diffusion.yaml"],
        "a transformer": [*_TRANSFORMER, *check.scale.transformer],
    }
    for number, (name, settings) in enumerate(steps.items()):
        if ended := check.run(f"step-{number}", "benchmarks.gpu_step", *settings):
            yield f"One step of {name}", "The plain loop", *json.loads(ended[1])
    for family in check.scale.families:
        yield from sweep_rows(check, family)


def main() -> None:
    parser = argparse.ArgumentParser(description="Check raytrain on a GPU, and time it against a plain loop.")
    parser.add_argument("--short", action="store_true", help="end within 8 minutes")
    parser.add_argument("--out", type=Path, default=Path(time.strftime("runs/gpu-check-%Y%m%d-%H%M%S")))
    arguments = parser.parse_args()
    # The parts get one GPU, however many there are.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    has_gpu = torch.cuda.is_available()
    check = Check((SHORT if arguments.short else FULL) if has_gpu else REHEARSAL, arguments.out.resolve())
    check.folder.mkdir(parents=True)
    device = torch.cuda.get_device_name() if has_gpu else "No GPU, so this is a rehearsal"
    check.say(f"{device}. {os.cpu_count()} cores, torch {torch.__version__}. Writing to {check.folder}")
    check_correctness(check)
    if seconds := check.sweep("main", "diffusion", *check.scale.main_job):
        check.say(f"The main job, with {' '.join(check.scale.main_job) or 'its defaults'}: {seconds:.0f} s")
    check.say("\n| Work | Peer | raytrain, s | The peer, s | Ratio |\n|---|---|---|---|---|")
    for work, peer, ours, theirs in rows(check):
        check.say(f"| {work} | {peer} | {ours:.4g} | {theirs:.4g} | {theirs / ours:.2f}x |")
    check.say(
        f"\nAll took {time.monotonic() - check.started:.0f} s. Failed: {', '.join(check.failed) or 'none'}"
    )
    sys.exit(bool(check.failed))


if __name__ == "__main__":
    main()
