"""`raytrain convert`: from a checkpoint or a run to a model folder, and from that to a published layout."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from raytrain.config.loader import RawConfig, read_raw_config
from raytrain.config.schema import DECAY
from raytrain.config.trees import flatten, within
from raytrain.config.typed import plain
from raytrain.config.yaml_text import parse_overrides
from raytrain.errors import InputError, require
from raytrain.model.build import build_family
from raytrain.model.config import build_config, config_from
from raytrain.model.family import Family
from raytrain.model.folder import Model, open_model, unscored_summary, write_model
from raytrain.model.input_spec import infer_input_spec
from raytrain.model.lookup import use_current_code
from raytrain.model.members import method_of
from raytrain.model.scoring import objective_of
from raytrain.model.splits import DatasetCache
from raytrain.model.starting_weights import starting_weights
from raytrain.output import logger, results
from raytrain.state.state_file import has_state
from raytrain.state.trial import RAW
from raytrain.storage.downloads import download
from raytrain.storage.folder import Folder
from raytrain.storage.layout import BEST
from raytrain.trainables.family.run_weights import model_of_run


def convert(
    source: str,
    overrides: list[str],
    out: str,
    config: str | None = None,
    weights: str | None = None,
    step: int | None = None,
    epoch: int | None = None,
) -> None:
    folder, target, typed = Folder(source), Folder(out), flatten(parse_overrides(overrides))
    require(not (target.is_file() or target.names()), f"{target} exists and is not an empty folder")
    require(folder.is_file() or folder.names(), f"there is no file or folder {folder}")
    is_run = not folder.is_file() and has_state(folder)
    require(is_run or step is epoch is None, f"--step and --epoch need the folder of a run, not {folder}")
    require(folder.is_file() or not config, f"--config is for a checkpoint file, but {folder} is a folder")
    for key in () if folder.is_file() else typed:
        require(
            within(key, "data", "family"),
            f"{key} is part of how these weights were trained, so it cannot be set",
        )
    if folder.is_file():
        require(config, "a checkpoint needs --config, a YAML file or a built-in's name, to build its model")
        require(weights in (RAW, "ema"), "a checkpoint needs --weights raw, or --weights ema for its average")
        write_model(target, _imported(RawConfig().anchor("", source), str(config), typed, str(weights)))
    elif is_run:
        require(weights, f"name the run's weights with --weights, or give {folder / BEST} to export that")
        write_model(target, model_of_run(folder, typed, str(weights), step, epoch))
    else:
        require(not weights, f"{folder} has one set of weights: for others, give the run's folder")
        return _export(open_model(source, typed), target)
    results.info(f"Model: {target}")


def _imported(path: Path, config_name: str, overrides: Mapping[str, Any], weights: str) -> Model:
    raw = read_raw_config(config_name).updated(overrides).updated({"train.init_from": None})
    use_current_code(str(raw.values.get("family")), raw.folder_of("family"))
    config = build_config(raw)
    download([path])
    train = DatasetCache().load(config)["train"]
    family = build_family(config, train)
    with torch.no_grad():
        if load := method_of(family, "import_checkpoint"):
            notes = load(path, weights, config) or {}
        else:
            notes = _load_state_dict(family, path, weights)
    epoch = f" of epoch {notes['epoch']}" if "epoch" in notes else ""
    data = (
        "" if config.data.path else ". No data.path is set, so the model is built for the family's own data"
    )
    results.info(
        f"Read the {'averaged' if weights == 'ema' else 'raw'} weights{epoch} from {path.name}{data}"
    )
    summary = unscored_summary(objective_of(config, family), sum(p.numel() for p in family.parameters()))
    summary["ema_decay"] = notes.get("ema_decay")
    summary["internal"] = {"stand_in": infer_input_spec(config, family, train), "notes": notes}
    if isinstance(config.ema.decay, list):
        config = config_from(plain(config), {DECAY: summary["ema_decay"]})
    return Model(config, family, summary)


def _load_state_dict(family: Family, path: Path, weights: str) -> dict[str, Any]:
    require(weights == RAW, "a plain state dict has one set of weights, so convert it with --weights raw")
    own, stored = family.state_dict(keep_vars=True), starting_weights(family, path, None)
    loaded = {id(own[name]) for name in stored}
    if lacking := [name for name, tensor in family.named_parameters() if id(tensor) not in loaded]:
        raise InputError(
            f"{path} lacks {len(lacking)} of the model's parameters, such as {lacking[0]}. "
            "To start a training from a part of a model, use train.init_from"
        )
    if others := [name for name, tensor in own.items() if id(tensor) not in loaded]:
        logger.warning(f"{path} lacks {', '.join(others):.200}, which stay as the family has built them")
    family.load_state_dict(stored, strict=False)
    return {}


def _export(model: Model, target: Folder) -> None:
    summary, family = model.summary, model.family
    notes = {"epoch": model.config.train.epochs or 1, "step": summary["step"]}
    notes |= {"ema_decay": summary["ema_decay"]} | summary["internal"].get("notes", {})
    # The files are staged, so that a refusal leaves nothing behind.
    with TemporaryDirectory() as staged:
        if export := method_of(family, "export_checkpoint"):
            export(Path(staged), notes, model.config)
        else:
            torch.save(
                {name: t.clone() for name, t in family.state_dict().items()}, f"{staged}/state_dict.pt"
            )
        written = Folder(staged)
        for name in sorted(written.listing()):
            target.write(name, written.pieces(name))
            results.info(str(target / name))
