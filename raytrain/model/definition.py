"""Mistakes in a family's class that would otherwise surface in raytrain's own frames, or not at all."""

import inspect
from collections.abc import Sequence
from dataclasses import is_dataclass
from difflib import get_close_matches

from raytrain.errors import require
from raytrain.model.family import Family
from raytrain.model.members import METHODS, declared_stages, forward_arguments, method_of, named_models

_METHODS = {
    "__init__": ("self", "config", "train"),
    "draw": ("self", "batch", "rng"),
    "forward": ("self", "batch"),
    "evaluate": ("self", "data", "rng"),
    "figures": ("self", "data", "rng"),
    "predict": ("self", "data", "rng", "out"),
}
# What takes the place of a method of Lightning's.
_IN_PLACE_OF = {
    "training_step": "return the loss terms from `forward`",
    "validation_step": "define `evaluate`",
    "test_step": "define `evaluate`",
    "predict_step": "define `predict`",
    "train_dataloader": "return the loader from `load_data`",
    "val_dataloader": "return the loader from `load_data`",
    "optimizer_step": "define `stages`, or an optimizer of your own",
    "configure_gradient_clipping": "set optim.clip_norm",
    "lr_scheduler_step": "define `lr_factor`",
}
_LIGHTNING = ("lightning.", "pytorch_lightning.")
_HOOKS = ("on_train_", "on_validation_", "on_fit_", "on_before_", "on_after_")


def unused_members(family: Family) -> list[str]:
    """A warning for each member that looks as if the loop would use it."""
    cls, found = type(family), []
    # A family may also inherit from `LightningModule`, which has dozens of empty hooks.
    members = inspect.getmembers(cls, inspect.isfunction)
    methods = {name: each for name, each in members if not each.__module__.startswith(_LIGHTNING)}
    # The family's own code may call it.
    for name in sorted(methods.keys() - {name for m in methods.values() for name in m.__code__.co_names}):
        if name in METHODS and not method_of(family, name):
            found.append(
                f"{cls.__name__}.{name} is not used: it must take (self, {', '.join(METHODS[name])})"
            )
        elif name in _IN_PLACE_OF or name.startswith(_HOOKS):
            found.append(
                f"{cls.__name__}.{name} is not used: {_IN_PLACE_OF.get(name, 'the loop has no hooks')}"
            )
        elif name not in METHODS and (meant := get_close_matches(name, METHODS, 1, 0.92)):
            found.append(f"{cls.__name__}.{name} is not used: did you mean '{meant[0]}'?")
    if not method_of(family, "configure_optimizers"):
        for name, child in family.named_children():
            if hasattr(child, "configure_optimizers"):
                found.append(
                    f"{name}.configure_optimizers is not used: only the family's own is, or else `optim`"
                )
    arguments, stages = forward_arguments(cls), declared_stages(family) or {}
    if arguments.get("step") is False:
        found.append(f"{cls.__name__}.forward is given no step, since that argument has a default")
    if "stage" not in arguments and named_models(family).keys() & {
        n for names in stages.values() for n in names
    }:
        found.append(f"{cls.__name__}.stages is not used: forward must take (self, batch, stage)")
    return found


def check_definition(family: type[Family]) -> None:
    _check_call(family, "load_data", ("config",), "be a @staticmethod that takes")
    for name, arguments in _METHODS.items():
        # Only a plain function is sure to receive `self`.
        if inspect.isfunction(inspect.getattr_static(family, name)):
            further = [key for key, is_required in forward_arguments(family).items() if is_required]
            _check_call(family, name, arguments, "take", further if name == "forward" else [])
    if is_dataclass(family.Config):
        for name, value in vars(family.Config).items():
            is_value = not (name.startswith("_") or callable(value) or hasattr(value, "__get__"))
            require(
                not is_value or name in family.Config.__dataclass_fields__,
                f"{family.__name__}.Config.{name} needs a type to be a config key, "
                f"as in `{name}: {type(value).__name__} = {value!r:.40}`",
            )


def _check_call(
    family: type[Family], name: str, arguments: tuple[str, ...], demand: str, named: Sequence[str] = ()
) -> None:
    # A decorator may supply arguments of its own, so the outermost function counts.
    signature = inspect.signature(getattr(family, name), follow_wrapped=False)
    try:
        bound = signature.bind(*arguments, **dict.fromkeys(named)).arguments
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
