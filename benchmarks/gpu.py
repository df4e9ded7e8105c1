"""Captured and packed trials against a plain loop, on one GPU.

    python -m benchmarks.gpu            # the whole table
    python -m benchmarks.gpu --short    # the CUDA tests, and then fewer and shorter trials of `diffusion`

Without a GPU, both are a rehearsal: the same commands on a tiny scale, whose figures mean nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq
import torch

from benchmarks.peers.optuna_family import PlainLoop, load_config
from raytrain.data.batch_schedule import BatchSchedule
from raytrain.model.devices import available_device
from raytrain.model.splits import DatasetCache
from raytrain.trainables.family.measure import TimedPack, measure

ROOT = Path(__file__).parents[1]
CAPTURED = "train.capture=true"
_TRANSFORMER = ["train={micro_batches: 1, precision: bf16}", "ema.decay=0.999"]


@dataclass(frozen=True)
class Scale:
    families: tuple[str, ...]
    trials: int
    # A shorter trial ends at this evaluation, so that evaluating keeps its share of the time.
    evaluations: int | None
    process_counts: tuple[int, ...]
    transformer: tuple[str, ...]
    eval_every_steps: int | None = None


_LARGE = "model={width: 1024, depth: 24, heads: 16, context: 512}", "train.batch_size=16"
FULL = Scale(("diffusion", "flow", "policy"), 64, None, (2, 4, 8, 16), _LARGE)
SHORT = Scale(("diffusion",), 32, 2, (8, 16), _LARGE)
REHEARSAL = Scale(("diffusion", "flow", "policy"), 4, 1, (2,), (), 8)


def _timed(*arguments: object) -> tuple[float, str, str]:
    started = time.perf_counter()
    ended = subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True, cwd=ROOT
    )
    assert ended.returncode == 0, ended.stderr
    return time.perf_counter() - started, ended.stdout, ended.stderr


def our_seconds(family: str, trials: int, pack_size: int, overrides: list[str]) -> float:
    with tempfile.TemporaryDirectory() as out:
        settings = *overrides, CAPTURED, f"scaling.trials_per_worker={pack_size}"
        flags = "--trials", trials, "--scheduler", "fifo", "--concurrency", pack_size, "--out", out
        seconds, _, printed = _timed("raytrain.tune", f"search_spaces/{family}.py", *settings, *flags)
        statuses = pq.read_table(f"{out}/trials.parquet")["status"].to_pylist()
    assert statuses == ["completed"] * trials, printed
    for line in printed.splitlines():
        if "is not captured" in line or "of a pack go back" in line:
            print(f"{family}: {line}", file=sys.stderr)
    return seconds


def peer_seconds(file: Path, trials: int, processes: int, overrides: list[str]) -> float:
    """One trial in each process is timed, and scaled up. The start counts once."""
    with tempfile.TemporaryDirectory() as folder:
        seconds, printed, _ = _timed("benchmarks.peers.optuna_family", file, processes, folder, *overrides)
    return seconds + float(printed.split()[-1]) * (trials / processes - 1)


def sweep_rows(family: str, scale: Scale) -> Iterator[tuple[str, str, float, float]]:
    file, overrides = ROOT / f"configs/{family}.yaml", []
    config = load_config(file, [CAPTURED])
    data = DatasetCache().load(config)
    if scale.evaluations:
        every = scale.eval_every_steps or BatchSchedule(config, data["train"]).eval_every_steps
        overrides = [f"train.steps={every * scale.evaluations}", f"train.eval_every_steps={every}"]
    pack_size = (measure(config, data).best_pack_size or 1) if torch.cuda.is_available() else 2
    torch.cuda.empty_cache()
    ours = our_seconds(family, scale.trials, pack_size, overrides)
    peers = {
        count: peer_seconds(file, scale.trials, count, overrides) for count in (1, *scale.process_counts)
    }
    work, best = (
        f"{scale.trials} trials of `{family}`, in packs of {pack_size}",
        min(peers, key=peers.__getitem__),
    )
    yield work, "Optuna, one trial at a time", ours, peers[1]
    yield work, f"Optuna at its best, {best} at a time", ours, peers[best]


def step_row(work: str, file: Path, overrides: list[str]) -> tuple[str, str, float, float]:
    config = load_config(file, [*overrides, CAPTURED])
    data, device = DatasetCache().load(config), available_device(config.scaling)
    ours = TimedPack(config, data, device).step_seconds(1)
    loop, started, steps = PlainLoop(config, data), 0.0, 30
    for count in (5, steps):
        started = time.perf_counter()
        for _ in range(count):
            loop.step()
        getattr(torch, device.type).synchronize()
    return work, "The plain loop", ours, (time.perf_counter() - started) / steps


def rows(scale: Scale) -> Iterator[tuple[str, str, float, float]]:
    for family in scale.families:
        yield from sweep_rows(family, scale)
    yield step_row("One step of `diffusion`", ROOT / "configs/diffusion.yaml", [])
    yield step_row(
        "One step of a transformer", ROOT / "examples/gpt/config.yaml", [*_TRANSFORMER, *scale.transformer]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time captured and packed trials against a plain loop.")
    parser.add_argument("--short", action="store_true", help="the CUDA tests and a short form of the table")
    is_short, status, has_gpu = parser.parse_args().short, 0, torch.cuda.is_available()
    if is_short:
        tests = "tests/training/test_cuda.py", "tests/training/test_capture.py"
        command = [sys.executable, "-m", "pytest", "-q", "-k", "cuda", *tests]
        status = subprocess.run(command, cwd=ROOT, check=False).returncode
    # The commands below get one GPU, however many there are.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    torch.set_num_threads(1)
    device = torch.cuda.get_device_name() if has_gpu else "No GPU, so this is a rehearsal"
    print(f"{device}. {os.cpu_count()} cores, torch {torch.__version__}\n")
    print("| Work | Peer | raytrain, s | The peer, s | Ratio |\n|---|---|---|---|---|", flush=True)
    for work, peer, ours, theirs in rows((SHORT if is_short else FULL) if has_gpu else REHEARSAL):
        print(f"| {work} | {peer} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.2f}x |", flush=True)
    sys.exit(status)


if __name__ == "__main__":
    main()
