"""Whether and where runs are logged, from the config and W&B's own settings."""

import os
import re
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version

from raytrain.config.schema import WandbConfig
from raytrain.errors import InputError, require
from raytrain.tracking.process import ClientProcess, TrackingError

# The client needs settings that older releases lack. A script's own calls work with those too.
_LEAST_WANDB = "0.32"
# These values of WANDB_MODE keep a run off the network.
_LOCAL_MODES = {"offline": "offline", "dryrun": "offline", "disabled": "disabled"}


@dataclass(frozen=True)
class Destination:
    """The arguments of `wandb.init` that say where runs go."""

    mode: str
    project: str
    entity: str | None


def destination_of(config: WandbConfig) -> Destination | None:
    """The environment fills in what the config leaves open, but never turns tracking on."""
    mode = config.mode or _LOCAL_MODES.get(os.environ.get("WANDB_MODE", "").lower(), "online")
    if mode == "disabled" or not (config.mode or config.project):
        return None
    project = config.project or os.environ.get("WANDB_PROJECT") or "raytrain"
    return Destination(mode, project, config.entity or os.environ.get("WANDB_ENTITY"))


def check_tracking(config: WandbConfig) -> None:
    """Refuse settings that cannot work, before the first trial."""
    if not (destination := destination_of(config)):
        return
    require(
        re.fullmatch(r"[^/\\#?%:]{1,128}", destination.project),
        f"wandb.project must have at most 128 characters and none of / \\ # ? % :, "
        f"got '{destination.project}'. A team's name goes in wandb.entity",
    )
    for tag in config.tags:
        require(0 < len(tag) <= 64, f"each of wandb.tags must have 1 to 64 characters, got '{tag}'")
    require(
        _release(installed := version("wandb")) >= _release(_LEAST_WANDB),
        f"tracking needs wandb {_LEAST_WANDB} or newer, and {installed} is installed: "
        "run `pip install --upgrade wandb`, or else set wandb.mode=disabled",
    )
    if destination.mode == "offline":
        return
    try:
        with closing(ClientProcess()) as client:
            found = client.call("read_settings")
    except TrackingError as error:
        raise InputError(f"W&B cannot be used: {error}") from error
    require(
        config.mode or found["mode"] not in _LOCAL_MODES,
        f"W&B's own settings say '{found['mode']}': set wandb.mode to online, offline or disabled",
    )
    require(
        found["has_key"],
        "W&B has no API key: run `wandb login` or set WANDB_API_KEY, or else set wandb.mode=offline",
    )


def _release(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
