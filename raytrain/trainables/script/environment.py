"""The variables that a trial's processes get, and the names in its scratch folder."""

import os
import random
import re
import shlex
import shutil
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from raytrain.errors import is_users_file
from raytrain.recording import REPORTS_VARIABLE
from raytrain.trainables.protocol import Worker
from raytrain.trainables.script.wandb_account import OFFLINE, offline_variables

PARAMS_FILE, WANDB_CONFIG_FILE = "params.json", "wandb_config.yaml"
# These names lie in a trial's scratch folder.
TRIAL_DIR, REPORTS_FILE = "files", "reports"
_STARTUP = str(Path(__file__).parent / "startup")
# These variables describe the launcher of raytrain or its worker, or a W&B run of the caller's. A script
# would take them for its own, and some read all of SLURM's once they see one. Those that name paths stay.
_NOT_INHERITED = re.compile(
    r"(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_ADDR|MPI_LOCAL(RANKID|NRANKS)"
    r"|(TORCHELASTIC|OMPI_COMM_WORLD|OMPI_MCA_(ess|orte)|PMIX?|MV2_COMM_WORLD|JSM_NAMESPACE)(_.*)?"
    r"|SLURM_(?!TMPDIR$|SUBMIT_DIR$|CONF$).*|WANDB_(SERVICE|RUN_ID|SWEEP_ID|RESUME)"
)
# These variables differ between trials, and so does any that names a trial's folders.
OWN_VARIABLES = ["MASTER_PORT", "PET_MASTER_PORT", "PWD", "RAYTRAIN_MIRROR", "WANDB_NAME", "WANDB_RUN_GROUP"]
# torch's default port lies above these, and so do those that the system gives to outgoing connections.
_PORTS = range(20_000, 29_000)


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


def in_mirror(path: Path, origin: Path, folder: Path) -> Path:
    """`folder` stands in for `origin`, except for what it lacks and for a Python that is installed there."""
    if not path.is_relative_to(origin) or not is_users_file(str(path)):
        return path
    return moved if (moved := folder / path.relative_to(origin)).exists() else path


def _free_port(place: Place) -> int:
    """A trial may bind its port much later, so the trials of a node also claim theirs from each other."""
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            (place.base / f"warm-port-{port}").touch(exist_ok=False)
            break
    return port


def environment_for(
    worker: Worker, place: Place, is_offline: bool = False, proxy: int | None = None
) -> dict[str, str]:
    scratch, entries = place.scratch, os.environ.get("PYTHONPATH", "")
    python_path = [
        str(in_mirror(Path(entry), place.origin, place.folder)) if entry.startswith(os.sep) else entry
        for entry in (entries.split(os.pathsep) if entries else [])
    ]
    environment = {"OMP_NUM_THREADS": str(worker.threads), "WANDB_ERROR_REPORTING": "false"}
    environment |= {"WANDB_RUN_GROUP": place.sweep_name} if place.sweep_name else {}
    environment |= {name: value for name, value in os.environ.items() if not _NOT_INHERITED.fullmatch(name)}
    if proxy is not None and "WANDB_RUN_GROUP" in environment:
        # Scores compare only within a size.
        environment["WANDB_RUN_GROUP"] += f"-proxy{proxy}"
    if worker.gpu_ids is not None:
        environment |= {
            "CUDA_VISIBLE_DEVICES": ",".join(worker.gpu_ids),
            "OMP_NUM_THREADS": str(worker.threads),
        }
    return environment | {
        "PATH": search_path(),
        "PYTHONPATH": os.pathsep.join([_STARTUP, *python_path]),
        "PWD": str(place.folder),
        "RAYTRAIN_PROJECT": str(place.origin),
        "RAYTRAIN_MIRROR": str(place.folder),
        # `torchrun` reads the second.
        **dict.fromkeys(["MASTER_PORT", "PET_MASTER_PORT"], str(_free_port(place))),
        "PYTHONUNBUFFERED": "1",
        REPORTS_VARIABLE: str(scratch / REPORTS_FILE),
        "WANDB_SWEEP_PARAM_PATH": str(scratch / WANDB_CONFIG_FILE),
        **(OFFLINE if is_offline else offline_variables(place.origin)),
        "WANDB_DIR": str(scratch / TRIAL_DIR),
        "WANDB_NAME": place.trial_id,
        "WANDB_CONSOLE": "off",
        "WANDB_SILENT": "true",
    }


def with_startup(words: list[str]) -> list[str]:
    """`env PYTHONPATH=...` must not hide what adapts `wandb`."""
    own = f"PYTHONPATH={_STARTUP}{os.pathsep}"
    return [re.sub("^PYTHONPATH=", lambda _: own, word) if words[0] == "env" else word for word in words]


def rerun_exports(is_offline: bool = False) -> list[str]:
    """A rerun gets what a trial has: the same Python, `import raytrain`, and W&B online or offline."""
    variables = OFFLINE if is_offline else offline_variables(Path.cwd())
    return [
        f'export PATH={shlex.quote(_python_folder())}:"$PATH"',
        f'export PYTHONPATH={shlex.quote(_STARTUP)}"${{PYTHONPATH:+:$PYTHONPATH}}"',
        *(f"export {name}={value}" for name, value in variables.items()),
    ]
