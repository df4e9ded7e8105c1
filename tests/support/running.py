"""Ways to run raytrain from a test, and to read what it wrote."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from raytrain import Sweep
from raytrain.config.loader import read_raw_config, shipped_file
from raytrain.config.yaml_text import parse_overrides
from raytrain.driver.checks import Checks
from raytrain.driver.plan import plan_run
from raytrain.driver.request import Request
from raytrain.driver.run import run_plan
from raytrain.model.config import build_config
from raytrain.state.state_file import read_state
from raytrain.storage.folder import Folder
from raytrain.trainables.family.trainable import FamilyTrainable
from raytrain.trainables.protocol import Worker
from tests.support.driving import LoneRunner

ROOT = Path(__file__).parents[2]
TOY = ROOT / "tests/support/toy.yaml"
TOY_SPACE = ROOT / "tests/support/toy_space.py"


def load_config(name, overrides=()):
    return build_config(read_raw_config(name).updated(parse_overrides(overrides)))


def sweep_here(out, space, *overrides, config=TOY, concurrency=1, confirm=None, budget_seconds=None, **sweep):
    """What `tune --no-ray` does. Gives the state."""
    flags = {"concurrency": concurrency, "confirm": confirm, "time_budget": budget_seconds}
    Sweep(config, space, **sweep).run(*overrides, out=out, no_ray=True, **flags)
    return state_in(out)


def train_here(out, *overrides, config=TOY):
    """What `train --no-ray` does. Gives the summary."""
    file, options = shipped_file(str(config), "configs", ".yaml", Path.cwd()), Request(out, no_ray=True)
    with Checks(options) as checks:
        return run_plan(plan_run(FamilyTrainable(file, parse_overrides(overrides), checks)), options, checks)


class ChecksInThisProcess:
    """A `Checker` for tests that only plan a job, and start no trial."""

    is_on_cluster = False

    def answer(self, trainable, request, on_worker=False):
        result = LoneRunner(Worker()).run(request)
        result.show_messages(set())
        return result


def trainable_of(config, typed):
    return FamilyTrainable(config, typed, ChecksInThisProcess())


def job_of(sweep, overrides=None):
    return sweep._plan(sweep._request(overrides=overrides or {}), ChecksInThisProcess())


def run_here(job, options):
    with Checks(options) as checks:
        return run_plan(job, options, checks)


def printed_in(log):
    """A trial's log without raytrain's own lines."""
    return re.sub(r"(?m)^\d\d:\d\d:\d\d t\d+ .*\n", "", log.read_text())


def state_in(out):
    return read_state(Folder(out))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rows(out, table):
    # Given a path, pyarrow opens it twice, and a running sweep may replace it in between.
    return pq.read_table(pa.BufferReader((Path(out) / f"{table}.parquet").read_bytes())).to_pylist()


def timeless(trial_rows):
    """Rows of the trials table without the columns that measure the machine."""
    return [{k: v for k, v in row.items() if "second" not in k and "memory" not in k} for row in trial_rows]


def start(name, *arguments, cwd=None, env=None):
    """A command in a process group of its own, as a shell would start it."""
    return subprocess.Popen(
        [sys.executable, "-m", f"raytrain.{name}", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | (env or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def command(name, *arguments, status=0, timeout=300, **where):
    """Run a command to its end, and check its exit status."""
    process = start(name, *arguments, **where)
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == status, f"exit status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.05)
    return value
