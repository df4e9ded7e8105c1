"""From config values to a checked `Config`. The family gives the schemas of `model` and `data`."""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, make_dataclass
from functools import lru_cache
from typing import Any

from raytrain.config.interpolation import interpolated
from raytrain.config.loader import RawConfig
from raytrain.config.optim import optim_for, with_class_defaults
from raytrain.config.schema import Config, TrainConfig
from raytrain.config.trees import Tree, flatten, nest
from raytrain.config.typed import UnknownKeys, build, plain
from raytrain.errors import InputError, require
from raytrain.model.family import data_schema
from raytrain.model.lookup import anchored, find_family


def build_config(raw: RawConfig) -> Config:
    tree = nest(raw.values)
    if "${" in repr(tree):
        tree = nest(interpolated(flatten(tree), flatten(defaults_for(raw, tree.get("family")))))
    config = _typed(raw, tree)
    # Building each model's settings checks them.
    for name in config.optim.models:
        optim_for(config.optim, name)
    return config


def config_from(tree: Mapping[str, Any], values: Mapping[str, Any] | None = None) -> Config:
    """A config from values that are resolved already, with `values` on top."""
    raw = RawConfig().updated(tree).updated(values or {})
    return _typed(raw, nest(raw.values))


def config_at(config: Config, step: int) -> Config:
    """The config with the `train.changes` that are in force after `step` steps."""
    due = [change for change in config.train.changes if change.step <= step]
    if not due:
        return config
    return config_from(plain(config), {key: value for c in due for key, value in flatten(c.values).items()})


def _typed(raw: RawConfig, tree: Tree) -> Config:
    if isinstance(tree.get("optim"), dict):
        tree = tree | {"optim": with_class_defaults(tree["optim"])}
    try:
        config = build(Config, tree, "", raw.anchor)
    except UnknownKeys as error:
        try:
            _family_sections(raw, anchored(str(tree.get("family")), raw.folder_of("family")), tree)
        except InputError as further:
            raise UnknownKeys(error.lines + getattr(further, "lines", [])) from None
        raise
    config.family = anchored(config.family, raw.folder_of("family"))
    sections = _family_sections(raw, config.family, tree)
    config.model, config.data = sections.model, sections.data
    if config.proxy_of and config.proxy_of.model is not None:
        config.proxy_of.model = build(type(config.model), config.proxy_of.model, "proxy_of.model", raw.anchor)
    return config


def _family_sections(raw: RawConfig, name: str, tree: Tree) -> Any:
    family = find_family(name)
    require(is_dataclass(family.Config), f"{family.__name__}.Config must be a dataclass")
    values = {section: tree.get(section) for section in ("model", "data")}
    schemas: Any = family.Config, data_schema(family)
    return build(_sections_schema(*schemas), values, "", raw.anchor)


@lru_cache(maxsize=16)
def _sections_schema(model: type, data: type) -> type:
    return make_dataclass("Sections", [("model", model), ("data", data)])


def defaults_for(raw: RawConfig, family_name: object) -> Tree:
    defaults = _defaults_of(Config) | {"train": _defaults_of(TrainConfig)}
    if isinstance(family_name, str) and "${" not in family_name:
        family = find_family(anchored(family_name, raw.folder_of("family")))
        defaults |= {"model": _defaults_of(family.Config), "data": _defaults_of(data_schema(family))}
    return defaults


def _defaults_of(section: Any) -> Tree:
    """The values that a dataclass has for the keys that no one sets."""
    values = {}
    for known in fields(section) if is_dataclass(section) else ():
        if known.default is not MISSING:
            values[known.name] = known.default
        elif callable(known.default_factory):
            values[known.name] = known.default_factory()
    return plain(values)
