"""A model folder: the config, the weights, a summary, and a copy of a user's family."""

import hashlib
import json
import platform
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from raytrain.config.reading import Draft, config_at, config_from
from raytrain.config.schema import DECAY, Config
from raytrain.config.trees import flatten, nest, within
from raytrain.config.typed import plain
from raytrain.config.yaml_text import parse_document
from raytrain.errors import InputError, require
from raytrain.families.base import Family
from raytrain.families.own_code import OwnCode, rehomed
from raytrain.results.record import Confirmation, Record, Trial, read_versioned
from raytrain.results.storage import Folder
from raytrain.results.tables import shown_status, swept_values
from raytrain.training import seeds
from raytrain.training.building import WEIGHTS_FILE, build_family, load_weights
from raytrain.training.data import DataKeeper
from raytrain.training.ema import set_decay
from raytrain.training.stand_ins import stand_in_items

CONFIG_FILE = "config.yaml"
SUMMARY_FILE = "summary.json"
MODEL_FILES = (SUMMARY_FILE, CONFIG_FILE, WEIGHTS_FILE, "code")
FORMAT_VERSION = 1


def summary_of(record: Record, trial: Trial) -> dict[str, Any]:
    setup, best = record.setup, trial.best
    assert best and record.baseline
    has_own_data = any(within(key, *setup.data_keys) for key in trial.best_phase.values)
    # Beside a full training's score, that of a shorter one would overstate the gain.
    is_ahead = trial.status == "completed" and record.baseline.status == "running"
    final = record.final_of(trial)
    return {
        "format_version": FORMAT_VERSION,
        "objective": best.objective,
        "metric": setup.objective.metric,
        "mode": setup.objective.mode,
        "baseline_objective": None if is_ahead else record.baseline.objective,
        "trial_id": trial.id,
        "status": shown_status(record, trial),
        "step": best.step,
        "ema_decay": set_decay(best.weights),
        "params": swept_values(record, trial),
        "val": best.scores[best.weights],
        "test": final.test if final else None,
        "confirmation": _confirmation(record.confirmation) if record.confirmation else None,
        "parameter_count": trial.parameter_count,
        "versions": _versions(),
        "data_fingerprint": None if has_own_data else setup.data_fingerprint,
        # What only loading needs. It is no part of the public format.
        "internal": {"stand_in": _stand_in(record, trial)},
    }


def _confirmation(confirmation: Confirmation) -> dict[str, Any]:
    """Field by field, so that the record can change and the summary stay."""
    contenders = [
        {
            "trial_id": contender.trial_id,
            "objectives": contender.objectives,
            "mean": contender.mean,
            "deviation": contender.deviation,
            "gain": contender.gain,
            "interval": contender.interval,
        }
        for contender in confirmation.contenders
    ]
    return {"verdict": confirmation.verdict, "seeds": confirmation.seeds, "contenders": contenders}


def _stand_in(record: Record, trial: Trial) -> Any:
    """The form of an item, if it is proved that this very model can be built from that alone."""
    if final := record.final_of(trial):
        return final.stand_in
    keys = ("model", "train.changes", *record.setup.data_keys)
    return None if any(within(key, *keys) for key in trial.best_phase.values) else record.setup.stand_in


@cache
def _versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("raytrain", "torch", "ray", "numpy")}
    return packages | {"python": platform.python_version()}


def model_files(record: Record, trial: Trial, weights: bytes, code: OwnCode) -> dict[str, bytes]:
    """The summary comes last: a folder that has it is whole."""
    summary = summary_of(record, trial)
    values = flatten(record.config_of(trial.best_phase))
    if isinstance(values[DECAY], list):
        values[DECAY] = summary["ema_decay"]
    escaped = {key: v.replace("${", r"\${") if isinstance(v, str) else v for key, v in values.items()}
    summary["internal"] |= {
        "code_root": code.root and str(code.root),
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
    }
    return {
        WEIGHTS_FILE: weights,
        CONFIG_FILE: OmegaConf.to_yaml(nest(escaped)).encode(),
        **{f"code/{name}": content for name, content in code.files.items()},
        SUMMARY_FILE: json.dumps(summary, indent=2, allow_nan=False).encode() + b"\n",
    }


@dataclass
class Model:
    config: Config
    family: Family
    summary: dict[str, Any]


def load(folder: str | Path) -> Family:
    """The model in a model folder, on the CPU and in evaluation mode. `folder` is a path or a URI.

    A user's family is code, which this runs: load only folders that you trust.
    """
    with seeds.globals_kept():
        return open_model(folder, {}).family


def open_model(location: str | Path, overrides: Mapping[str, Any]) -> Model:
    folder = Folder(location)
    summary = _read_summary(folder)
    internal = summary["internal"]
    draft = Draft().updated(parse_document(folder.read(CONFIG_FILE), str(folder / CONFIG_FILE)), folder.local)
    draft = draft.updated({"train.init_from": None})
    if internal["code_root"] and "family" not in overrides:
        root = _code_root(folder, Path(internal["code_root"]))
        draft = draft.updated({"family": rehomed(draft.values["family"], root)})
    # Other data may be scored, but the model is built as it was on its own.
    config = _as_scored(draft, summary, {key: v for key, v in overrides.items() if not within(key, "data")})
    overridden = _as_scored(draft, summary, overrides)
    if internal["stand_in"]:
        train = stand_in_items(internal["stand_in"])
    else:
        is_moved = config.data.path and not config.data.path.exists()
        train = DataKeeper().load(overridden if is_moved else config)["train"]
    family = build_family(config, train)
    weights = folder.read(WEIGHTS_FILE)
    require(
        hashlib.sha256(weights).hexdigest() == internal["weights_sha256"],
        f"{folder / WEIGHTS_FILE} is damaged: it is not the file that {SUMMARY_FILE} describes",
    )
    load_weights(family, weights, str(folder / WEIGHTS_FILE))
    return Model(overridden, family.eval(), summary)


def _as_scored(draft: Draft, summary: dict[str, Any], overrides: Mapping[str, Any]) -> Config:
    """The config at the step of the weights. An override outranks `train.changes`."""
    config = draft.updated(overrides).build()
    typed = {key: value for key, value in flatten(plain(config)).items() if within(key, *overrides)}
    return config_from(plain(config_at(config, summary["step"] - 1)), typed)


def _read_summary(folder: Folder) -> dict[str, Any]:
    for name in (SUMMARY_FILE, CONFIG_FILE, WEIGHTS_FILE):
        if not folder.has(name):
            hint = f"; did you mean {folder / 'best'}?" if folder.has(f"best/{SUMMARY_FILE}") else ""
            raise InputError(f"{folder} is not a model folder: it has no {name}{hint}")
    return read_versioned(folder, SUMMARY_FILE, FORMAT_VERSION)


def _code_root(folder: Folder, original: Path) -> Path:
    """Where the code that trained the model is. The original comes first, as files beside it may matter."""
    names = [name for name in folder.names("code", recursive=True) if name.endswith(".py")]
    code = OwnCode(original, {name.removeprefix("code/"): folder.read(name) for name in names})
    if code.lies_in(original):
        return original
    return (
        folder.local / "code" if folder.local else code.written_to(Path(tempfile.mkdtemp(prefix="raytrain-")))
    )
