"""Scoring a model folder, and predicting with it."""

from collections.abc import Iterable
from pathlib import Path

from raytrain.config.trees import flatten
from raytrain.config.yaml_text import parse_overrides
from raytrain.errors import require
from raytrain.results.model_folder import open_model
from raytrain.results.progress import say
from raytrain.training.data import DataKeeper
from raytrain.training.orders import Numbers, finite_or_none
from raytrain.training.ranks import available_device
from raytrain.training.scoring import fixed_draws, objective_of, score

_LISTED_FILES = 10


def evaluate(folder: str | Path, overrides: Iterable[str], split: str) -> Numbers:
    typed = flatten(parse_overrides(overrides))
    model, data = open_model(folder, typed), DataKeeper()
    splits = data.load(model.config)
    require(split in splits, f"there is no split '{split}', only {', '.join(splits)}")
    if not typed and model.summary["data_fingerprint"] not in (None, data.fingerprint(model.config)):
        say("Warning: the data has changed since this model was trained")
    metrics = score(model.family.to(available_device(model.config.scaling)), splits[split])
    objective = objective_of(model.config, model.family)
    objective.read(metrics)
    return finite_or_none({"objective": metrics[objective.metric]} | metrics)


def predict(folder: str | Path, overrides: Iterable[str], out: Path) -> list[Path]:
    """The files written, or their folder if they are many."""
    require("://" not in str(out) and ":/" not in str(out), f"--out must be a local folder, got {out}")
    require(
        not out.exists() or (out.is_dir() and not any(out.iterdir())),
        f"{out} exists and is not an empty folder",
    )
    model = open_model(folder, flatten(parse_overrides(overrides)))
    family, items = model.family.to(available_device(model.config.scaling)), None
    if family._predict_reads_data:
        splits = DataKeeper().load(model.config)
        items = next(splits[name] for name in ("predict", "test", "val") if name in splits)
    out.mkdir(parents=True, exist_ok=True)
    with fixed_draws(family, model.config.seed) as rng:
        family.predict(items, rng, out)
    written = sorted(out.iterdir())
    return written if len(written) <= _LISTED_FILES else [out]
