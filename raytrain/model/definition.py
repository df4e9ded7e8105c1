"""Mistakes in a family's class that would otherwise surface in raytrain's own frames, or not at all."""

import inspect
from dataclasses import is_dataclass

from raytrain.errors import require
from raytrain.model.family import Family

_METHODS = {
    "__init__": ("self", "config", "train"),
    "draw": ("self", "batch", "rng"),
    "forward": ("self", "batch"),
    "evaluate": ("self", "data", "rng"),
    "figures": ("self", "data", "rng"),
    "predict": ("self", "data", "rng", "out"),
}


def check_definition(family: type[Family]) -> None:
    _check_call(family, "load_data", ("config",), "be a @staticmethod that takes")
    for name, arguments in _METHODS.items():
        # Only a plain function is sure to receive `self`.
        if inspect.isfunction(inspect.getattr_static(family, name)):
            _check_call(family, name, arguments, "take")
    if is_dataclass(family.Config):
        for name, value in vars(family.Config).items():
            is_value = not (name.startswith("_") or callable(value) or hasattr(value, "__get__"))
            require(
                not is_value or name in family.Config.__dataclass_fields__,
                f"{family.__name__}.Config.{name} needs a type to be a config key, "
                f"as in `{name}: {type(value).__name__} = {value!r:.40}`",
            )


def _check_call(family: type[Family], name: str, arguments: tuple[str, ...], demand: str) -> None:
    # A decorator may supply arguments of its own, so the outermost function counts.
    signature = inspect.signature(getattr(family, name), follow_wrapped=False)
    try:
        bound = signature.bind(*arguments).arguments
    except TypeError:
        fits = False
    else:
        # `__init__(self, width=64, depth=2)` would take the config for its width.
        fits = not any(isinstance(signature.parameters[key].default, int | float | str) for key in bound)
    require(
        fits,
        f"{family.__name__}.{name} must {demand} ({', '.join(arguments)}), "
        f"but takes ({', '.join(signature.parameters)})",
    )
