"""A W&B sweep file as the arguments of a `Sweep`."""

import difflib
import math
from pathlib import Path
from typing import Any

from raytrain.config.loader import shipped_file
from raytrain.config.schema import DECAY
from raytrain.config.yaml_text import read_yaml
from raytrain.errors import InputError, require, suggest
from raytrain.output import logger
from raytrain.search.dimensions import Dimension, Range
from raytrain.search.wandb_sweeps.checks import Warn, count, finite, one_of, section
from raytrain.search.wandb_sweeps.early_terminate import scheduler_for
from raytrain.search.wandb_sweeps.parameters import read_parameters, refuse_groups, routes_of
from raytrain.search.wandb_sweeps.program import read_program

_SEARCHES = {"grid": "grid", "random": "random", "bayes": "tpe"}
_MODES = {"minimize": "min", "maximize": "max"}
_HONOURED = ("method", "parameters", "metric", "early_terminate", "run_cap")
_FOR_PROGRAM = ("program", "command", "project", "entity")
_UNUSED = {
    **dict.fromkeys(["program", "command"], "what is trained, and with which settings, is up to --config"),
    **dict.fromkeys(["name", "description"], "the sweep is named after its file"),
    **dict.fromkeys(["project", "entity"], "to log to W&B, set wandb.project and wandb.entity"),
    **dict.fromkeys(
        ["scheduler", "controller", "job", "image_uri", "apiVersion", "kind"], "Ray runs the trials"
    ),
}
_MAX_TRACKED_DECAYS = 100


def read_wandb_sweep(path: Path, config: str | None, has_proxies: bool = False) -> dict[str, Any]:
    document = read_yaml(path)
    require(
        "method" in document or not document.keys() & {"family", "extends"},
        f"{path} is a config, not a search space: `raytrain train` takes it",
    )
    require(
        config or document.keys() & {"program", "command"},
        f"{path}: a W&B sweep file needs a `program` to run, or --config, the config whose keys it sweeps",
    )
    base = shipped_file(config, "configs", ".yaml", Path.cwd()) if config else None
    warnings: list[str] = []
    try:
        arguments = _arguments(document, base, has_proxies, warnings.append)
        if not base:
            arguments |= read_program(document, path) | {"routes": routes_of(document["parameters"])}
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    for warning in warnings:
        logger.warning(f"{path.name}: {warning}")
    return arguments


def _arguments(
    document: dict[str, Any], config: Path | None, has_proxies: bool, warn: Warn
) -> dict[str, Any]:
    _name_unused([key for key in document if config or key not in _FOR_PROGRAM], warn)
    method = one_of(document.get("method"), "method", _SEARCHES)
    if method == "bayes" and not has_proxies:
        warn("bayes is searched with TPE unless --search names another search, such as gp")
    space = read_parameters(document.get("parameters"), method == "grid", warn)
    if config:
        refuse_groups(space)
    for name, entry in document["parameters"].items():
        if config and "parameters" in entry:
            warn(f"the other keys of {name} keep the config's values; W&B would drop them")
    track_decays = bool(config) and _can_track(space.get(DECAY), warn)
    varying = [value for key, value in space.items() if not (key == DECAY and track_decays)]
    return {
        "config": config,
        "space": space,
        "trials": _trials(document.get("run_cap"), varying if method == "grid" else None, warn),
        "scheduler": scheduler_for(document.get("early_terminate"), warn),
        "search": "gp" if method == "bayes" and has_proxies else _SEARCHES[method],
        "objective": _objective(document.get("metric"), warn),
        "target": _target(document.get("metric") or {}),
        "track_decays": track_decays,
    }


def _name_unused(keys: list[Any], warn: Warn) -> None:
    require("metrics" not in keys, "`metrics` cannot be used: a sweep has one objective, under `metric`")
    unused: dict[str, list[str]] = {}
    for key in (str(key) for key in keys if key not in _HONOURED):
        if key not in _UNUSED and difflib.get_close_matches(key.lower(), _HONOURED, cutoff=0.7):
            raise InputError(f"unknown key '{key}': {suggest(key.lower(), _HONOURED)}")
        unused.setdefault(_UNUSED.get(key, "W&B has no such key"), []).append(f"`{key}`")
    for reason, names in unused.items():
        warn(f"ignoring {' and '.join(names)}: {reason}")


def _can_track(decay: Any, warn: Warn) -> bool:
    """Whether each trial can score all the decays, instead of drawing one."""
    if isinstance(decay, Range) and not decay.step:
        warn(f"{DECAY} is not drawn: every trial tracks several decays from that range")
        return True
    return not isinstance(decay, Dimension) or 0 < len(decay.points() or []) <= _MAX_TRACKED_DECAYS


def _trials(run_cap: Any, grid: list[Any] | None, warn: Warn) -> int | None:
    if run_cap is None:
        if grid is None:
            warn("with no run_cap, W&B goes on until it is stopped; here --trials sets the number")
        return None
    cap = count(run_cap, "run_cap")
    size = math.prod(len(value.points() or []) for value in grid or [] if isinstance(value, Dimension))
    return None if grid is not None and cap > size else cap


def _target(metric: dict[str, Any]) -> float | None:
    return None if metric.get("target") is None else finite(metric["target"], "metric.target")


def _objective(metric: Any, warn: Warn) -> tuple[str, str] | None:
    if metric is None:
        return None
    section(metric, "metric", ["name", "goal", "target", "impute", "impute_while_running"])
    name = metric.get("name")
    is_name = isinstance(name, str) and name
    require(is_name, f"metric.name must name a metric, got {name!r}")
    if "goal" not in metric:
        warn(f"metric has no goal, so {name} is minimized")
    if metric.get("impute", "worst") != "worst":
        warn("ignoring metric.impute: a trial that fails counts as the worst")
    if metric.get("impute_while_running") not in (None, False, "false"):
        warn("ignoring metric.impute_while_running: the search learns from trials that have ended")
    return name, _MODES[one_of(metric.get("goal", "minimize"), "metric.goal", _MODES)]
