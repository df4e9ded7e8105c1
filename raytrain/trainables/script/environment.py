"""The variables that a trial's processes get, and the names in its scratch folder."""

import os
import re
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from raytrain.recording import REPORTS_VARIABLE
from raytrain.trainables.protocol import Worker

PARAMS_FILE, WANDB_CONFIG_FILE = "params.json", "wandb_config.yaml"
# These names lie in a trial's scratch folder.
TRIAL_DIR, REPORTS_FILE = "files", "reports"
_STARTUP = str(Path(__file__).parent / "startup")
# These variables describe the worker, or a W&B run of the caller's. A script would take them for its own.
_NOT_INHERITED = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK", "MASTER_ADDR"]
_NOT_INHERITED += ["MASTER_PORT", "WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID", "WANDB_RESUME"]


@dataclass(frozen=True)
class Place:
    """Where one run of a trial takes place on its node."""

    trial_id: str
    # The project as the sweep has found it, and the folder in which the trial runs.
    origin: Path
    folder: Path
    # The base is private to this command and common to its trials. Names in it that begin with `warm` are
    # those of the warm parents. The scratch folder is new for each run.
    base: Path
    scratch: Path
    # The script's own W&B runs are grouped under this name.
    sweep_name: str | None = None


def search_path() -> str:
    """With no environment activated, `python` and `torchrun` are those beside raytrain."""
    folders = [os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    is_activated = "VIRTUAL_ENV" in os.environ or "CONDA_PREFIX" in os.environ
    return os.pathsep.join(folders if is_activated else reversed(folders))


def _python_folder() -> str:
    return str(Path(shutil.which("python", path=search_path()) or sys.executable).parent)


def environment_for(worker: Worker, place: Place) -> dict[str, str]:
    scratch = place.scratch
    environment = {"OMP_NUM_THREADS": str(worker.threads), "WANDB_ERROR_REPORTING": "false"}
    environment |= {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    if worker.gpu_ids is not None:
        environment |= {
            "CUDA_VISIBLE_DEVICES": ",".join(worker.gpu_ids),
            "OMP_NUM_THREADS": str(worker.threads),
        }
    return environment | {
        "PATH": search_path(),
        "PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        REPORTS_VARIABLE: str(scratch / REPORTS_FILE),
        "WANDB_SWEEP_PARAM_PATH": str(scratch / WANDB_CONFIG_FILE),
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(scratch / TRIAL_DIR),
        "WANDB_CONSOLE": "off",
        "WANDB_SILENT": "true",
    }


def with_startup(words: list[str]) -> list[str]:
    """`env PYTHONPATH=...` must not hide what adapts `wandb`."""
    own = f"PYTHONPATH={_STARTUP}{os.pathsep}"
    return [re.sub("^PYTHONPATH=", lambda _: own, word) if words[0] == "env" else word for word in words]


def rerun_exports() -> list[str]:
    """A rerun gets what a trial has: the same Python, `import raytrain`, and W&B without an account."""
    return [
        f'export PATH={shlex.quote(_python_folder())}:"$PATH"',
        f'export PYTHONPATH={shlex.quote(_STARTUP)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
    ]
