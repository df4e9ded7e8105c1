"""The names in a sweep's folder, and in a model folder such as `best/`."""

import json
from typing import Any, NamedTuple

# The winner, each trial of a Pareto front and a better post-hoc EMA each get a model folder.
BEST, PARETO, REFINED = "best", "pareto", "refined"
# Each trial has a folder in this one.
TRIALS = "trials"
# A script's trial lists its kept files in the first. While a sweep runs, its scripts work in the second.
LISTINGS, WORK = ".listings", ".work"
# The first has the claims to the folder's lock, and the second lists what was written to each model folder.
LOCKS, EXPORTS = ".locks", ".exports"
# `raytrain stop` and `raytrain add` leave their requests here.
REQUESTS = ".requests"
# This has a copy of the user's code.
CODE_COPY = ".code"

SUMMARY_FILE, CONFIG_FILE, WEIGHTS_FILE, CODE = "summary.json", "config.yaml", "weights.safetensors", "code"
SUMMARY_FORMAT = 1
# A script's model folder has what the script has written, what it has printed, and what runs it again.
FILES, LOG_FILE, COMMAND_FILE = "files", "log.txt", "command.sh"


class ModelFiles(NamedTuple):
    """What a model folder holds besides its weights."""

    files: dict[str, bytes]
    summary: dict[str, Any]


def is_foreign(name: str, names: list[str]) -> bool:
    """For one of the `names` in a folder without a state. A hidden one matters only if we need its name."""
    is_taken = name in (WORK, CODE_COPY, EXPORTS) and LOCKS not in names
    return is_taken or not name.startswith(".")


def as_json(summary: dict[str, Any]) -> bytes:
    return json.dumps(summary, indent=2, allow_nan=False).encode() + b"\n"


def epoch_notes(step: int, epoch_steps: int) -> dict[str, int]:
    """Published layouts name a checkpoint by its epoch."""
    return {"epoch": -(-step // epoch_steps)} if epoch_steps else {}
