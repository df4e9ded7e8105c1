"""Stores what this version of raytrain writes, for later versions to open.

python -m tests.formats.store tests/formats/NUMBER
"""

import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import raytrain.init
from raytrain.driver.space_files import read_sweep
from raytrain.model.lookup import BUILT_IN
from raytrain.reporting.progress import Progress
from tests.support.running import ROOT, rows, train_here

OVERRIDES = ("model.width=4", "train.steps=18")


def sweep(project, out, trials=5, **flags):
    read_sweep(str(project / "space.py"), None).run(
        *OVERRIDES, out=out, trials=trials, confirm=2, no_ray=True, **flags
    )


def interrupt(progress, trial):
    if trial.id == "t001" and trial.step == 2:
        os.kill(os.getpid(), signal.SIGINT)


def store(target):
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch).resolve() / "project"
        raytrain.init.main([str(project)])
        sweep(project, project / "finished")
        with mock.patch.object(Progress, "evaluated", interrupt), suppress(KeyboardInterrupt):
            sweep(project, project / "interrupted")
        for family in BUILT_IN:
            train_here(Path(scratch) / family, config=ROOT / f"tests/families/{family}/tiny.yaml")
            shutil.copytree(Path(scratch) / family / "best", project / "models" / family)
        (project / "trials.json").write_text(json.dumps(rows(project / "finished", "trials"), indent=1))
        for file in [*project.rglob("*.json"), *project.rglob("*.yaml")]:
            file.write_text(file.read_text().replace(str(project), "/project"))
        unwanted = shutil.ignore_patterns(
            "__pycache__", ".lock", ".sweep.json.gz", "report.html", "next_space.py", "trials"
        )
        shutil.copytree(project, target, ignore=unwanted)


if __name__ == "__main__":
    store(Path(sys.argv[1]))
