"""Whole commands against their peers, one after the other, on two cores."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import psutil
import pyarrow.parquet as pq

SPACE = Path(__file__).with_name("mlp_space.py")


@dataclass
class Run:
    """Times are seconds from the command's start."""

    seconds: float = 0.0
    first_steps: list[float] = field(default_factory=list)
    trial_ends: list[float] = field(default_factory=list)
    trials: list[dict] = field(default_factory=list)
    driver_bytes: int = 0
    most_files: int = 0


def ours(trials: int, *overrides: str) -> Run:
    run = Run()
    with tempfile.TemporaryDirectory() as stamps, tempfile.TemporaryDirectory() as out:
        arguments = [SPACE, *overrides, "--trials", trials, "--concurrency", 2, "--out", out]
        started = time.time()
        process = subprocess.Popen(
            [sys.executable, "-m", "raytrain.tune", *map(str, arguments)],
            env=os.environ | {"BENCHMARK_STAMPS": stamps},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        threading.Thread(target=_watch, args=(process, Path(out), run), daemon=True).start()
        lines = [(time.time() - started, line) for line in process.stderr or []]
        assert process.wait() == 0, "".join(line for _, line in lines)
        run.seconds = time.time() - started
        run.trial_ends = [seconds for seconds, line in lines if " completed at step " in line]
        run.first_steps = sorted(
            float(file.read_text().split()[0]) - started for file in Path(stamps).iterdir()
        )
        run.trials = pq.read_table(f"{out}/trials.parquet").to_pylist()
    assert len(run.trial_ends) == trials
    return run


def _watch(process: subprocess.Popen, out: Path, run: Run) -> None:
    with suppress(psutil.Error):
        driver = psutil.Process(process.pid)
        while process.poll() is None:
            run.driver_bytes = max(run.driver_bytes, driver.memory_info().rss)
            run.most_files = max(run.most_files, len(list(out.glob("[cw]*s/*.safetensors"))))
            time.sleep(0.25)


def peer(name: str, *arguments: int) -> tuple[float, str]:
    """How long the command took, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", f"benchmarks.peers.{name}", *map(str, arguments), folder]
        started = time.time()
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return time.time() - started, result.stdout


def _trial_seconds(run: Run) -> float:
    return statistics.median(trial["seconds"] for trial in run.trials)


@cache
def _step_seconds() -> float:
    """With both cores busy, as they will be. The first trials share them with Ray's start."""
    warm = ours(8, "train.steps=900").trials[4:]
    return statistics.fmean(trial["data_seconds"] + trial["compute_seconds"] for trial in warm) / 900


def _steps_for(seconds: float, evaluations: int) -> int:
    return round(seconds / _step_seconds() / evaluations) * evaluations


def against_ray() -> None:
    trials, steps, evaluations = 32, _steps_for(1.3, 5), 5
    run = ours(trials, f"train.steps={steps}", f"train.eval_every_steps={steps // evaluations}")
    seconds, _ = peer("ray_documented", trials, steps, evaluations)
    print(f"{trials} trials of {_trial_seconds(run):.1f} s: raytrain {run.seconds:.0f} s, ", end="")
    print(f"Tune with a TorchTrainer for each trial {seconds:.0f} s: {seconds / run.seconds:.1f}x")


def against_optuna() -> None:
    trials, steps, evaluations = 64, _steps_for(5, 9), 9
    run = ours(trials, f"train.steps={steps}")
    seconds, _ = peer("optuna_plain", trials, steps, evaluations)
    print(f"{trials} trials of {_trial_seconds(run):.1f} s: raytrain {run.seconds:.0f} s, ", end="")
    print(f"Optuna with a plain loop {seconds:.0f} s: {seconds / run.seconds:.2f}x")
    busy = sum(t["data_seconds"] + t["compute_seconds"] + t["evaluation_seconds"] for t in run.trials)
    warm = sum(run.trial_ends[-1] - first for first in run.first_steps)
    print(f"Warm workers trained or evaluated for {busy / warm:.1%} of their time")


def scripts() -> None:
    script, trials, seconds = Path(__file__).with_name("busy_script.py"), 64, 5
    tune = [sys.executable, "-m", "raytrain.tune", "--space=lr=loguniform(1e-4,1e-2)", "--objective=loss:min"]
    tune += [r"--pattern=loss (\S+)", f"--trials={trials}", "--concurrency=2", "--scheduler=fifo"]

    def timed(*flags: str) -> float:
        with tempfile.TemporaryDirectory() as out:
            started, command = time.time(), [sys.executable, str(script), "{lr}", str(seconds)]
            subprocess.run([*tune, *flags, "--out", out, "--", *command], check=True, capture_output=True)
            return time.time() - started

    local, optuna, on_ray = timed("--no-ray"), peer("optuna_script", trials, seconds)[0], timed()
    print(f"{trials} trials of a script: Optuna {optuna:.0f} s")
    for name, own in {"with --no-ray": local, "on Ray": on_ray}.items():
        print(f"raytrain {name}: {own:.0f} s, {own / optuna:.3f}x Optuna's time")


def start_up() -> None:
    pairs = []
    for _ in range(3):
        first_step, started = ours(2, "train.steps=9").first_steps[0], time.time()
        returned = float(re.findall(r"returned at ([\d.]+)", peer("empty_trainer")[1])[0])
        pairs.append((first_step, returned - started))
    ratios = sorted(first_step / bare for first_step, bare in pairs)
    first_step, bare = map(statistics.median, zip(*pairs, strict=True))
    print(f"First step after {first_step:.1f} s, a bare ray.init and empty fit {bare:.1f} s: ", end="")
    print(f"{ratios[1]:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def growth() -> None:
    facts = []
    for trials in (50, 500):
        run = ours(trials, "train.steps=90", "model.width=16", "model.depth=1")
        each = (run.trial_ends[-1] - run.first_steps[-1]) / trials
        facts.append((each, run.driver_bytes))
        print(f"{trials} tiny trials: {each * 1e3:.0f} ms each once warm, ", end="")
        print(f"driver {run.driver_bytes / 1e6:.0f} MB, at most {run.most_files} checkpoint and weight files")
    slower, larger = (many / few for few, many in zip(*facts, strict=True))
    print(f"500 against 50: time per trial {slower:.2f}x, driver memory {larger:.2f}x")
