"""A family's `torch.optim` optimizers: made from the config or by the family, scheduled, saved and loaded."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from raytrain.config.optim import OptimConfig, optim_for
from raytrain.config.schema import Config
from raytrain.errors import InputError, require
from raytrain.model.family import Family
from raytrain.model.full_size import Shapes
from raytrain.model.members import method_of
from raytrain.model.optimizer_classes import arguments_for, fits, groups_for, optimizer_class
from raytrain.training.flat_params import FlatBuffer, FlatParams
from raytrain.training.proxy_rates import Narrowing, narrowed_matrices, scaled_groups

# These classes have fused kernels that can skip an update on the device, and treat each element alike.
_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_NOT_FUSED_WITH = ("fused", "foreach", "differentiable", "dampening")


class Optimizer:
    """`owners` gives, for each tensor that may be updated, its name and its named model.

    `narrowed` are the matrices whose rates a proxy scales.
    """

    def __init__(
        self,
        inner: torch.optim.Optimizer,
        owners: Mapping[Tensor, tuple[str, str]],
        narrowed: Mapping[Tensor, Narrowing],
    ) -> None:
        self.inner: Any = inner
        # A group follows the schedule of the model that its first parameter belongs to.
        parts = [
            (part, next((owners[tensor][1] for tensor in group["params"] if tensor in owners), ""))
            for group in inner.param_groups
            for part in scaled_groups(inner, group, narrowed)
        ]
        inner.param_groups[:], self.group_models = [part for part, _ in parts], [model for _, model in parts]
        groups = [[owners.get(tensor) for tensor in group["params"]] for group in inner.param_groups]
        self.names = [owner and owner[0] for group in groups for owner in group]
        self.models = {owner[1] for group in groups for owner in group if owner}
        self.settings = [{k: v for k, v in group.items() if k != "params"} for group in inner.param_groups]
        self.needs_closure = any(a.default is a.empty and a.name == "closure" for a in _arguments(inner.step))
        self.skips_on_device = type(inner) in _FUSED and all(
            group.get("fused") and not group.get("dampening") for group in inner.param_groups
        )
        # A fused kernel divides the gradients by this in the next update.
        self.divisor: Tensor | None = None
        self._rates: list[Tensor] = []
        if self.skips_on_device:
            device = inner.param_groups[0]["params"][0].device
            dtype = torch.float64 if device.type == "cpu" else torch.float32
            self._rates = [torch.zeros((), dtype=dtype, device=device) for _ in groups]
        self._prepare()
        self._call("train")

    def _prepare(self) -> None:
        """Fused SGD would leave its momentum unset if its first update were skipped."""
        if self.skips_on_device and type(self.inner) is torch.optim.SGD:
            for group in self.inner.param_groups:
                for tensor in group["params"] if group["momentum"] else ():
                    self.inner.state[tensor].setdefault("momentum_buffer", torch.zeros_like(tensor))

    def set_rates(self, factors: Mapping[str, float]) -> None:
        """Scale each group's own rate by the factor of its model."""
        for number, (group, model) in enumerate(zip(self.inner.param_groups, self.group_models, strict=True)):
            # The rate is None in an optimizer that finds one by itself.
            if model and (rate := self.settings[number].get("lr")) is not None:
                rate = rate * factors[model]
                group["lr"] = self._rates[number].fill_(rate) if self._rates else rate

    def step(self, halted: Tensor, closure: Callable[[], Tensor]) -> None:
        """Changes nothing if `halted` is 1."""
        if self.skips_on_device:
            # A fused optimizer reads these two attributes, which `GradScaler` would set.
            self.inner.found_inf, self.inner.grad_scale, self.divisor = halted, self.divisor, None
            self.inner.step()
        elif not halted.item():
            self.inner.step(*[closure] * self.needs_closure)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """A schedule-free optimizer trains at other weights than those that it means to be scored."""
        self._call("eval")
        try:
            yield
        finally:
            self._call("train")

    @property
    def has_modes(self) -> bool:
        return all(callable(getattr(self.inner, name, None)) for name in ("train", "eval"))

    def _call(self, mode: str) -> None:
        if self.has_modes:
            getattr(self.inner, mode)()

    def state(self) -> dict[str, Any]:
        """Live tensors and plain values. Of a group's entries, only those that the optimizer has changed."""
        state = self.inner.state_dict()
        groups = [
            {
                key: value
                for key, value in group.items()
                if key not in ("params", "lr") and (isinstance(value, Tensor) or value != settings.get(key))
            }
            for group, settings in zip(state["param_groups"], self.settings, strict=True)
        ]
        parts = state["state"].items()
        named = {self.names[key]: part for key, part in parts if isinstance(key, int)}
        # Some optimizers keep a counter in their state, under a name.
        others = {key: part for key, part in parts if not isinstance(key, int)}
        return state | {"state": named, "other state": others, "param_groups": groups}

    def load(self, state: dict[str, Any]) -> None:
        """Hyperparameters stay as they were made, so a clone keeps its own. Takes the tensors over."""
        numbers = {name: number for number, name in enumerate(self.names)}
        changes = state.get("param_groups") or [{}] * len(self.settings)
        own = self.inner.state_dict()["param_groups"]
        require(
            len(changes) == len(own) and all(name in numbers for name in state["state"]),
            "the checkpoint belongs to an optimizer with other parameters or groups",
        )
        groups = [
            settings | changed | {"params": group["params"]}
            for group, settings, changed in zip(own, self.settings, changes, strict=True)
        ]
        numbered = {numbers[name]: part for name, part in state["state"].items()} | state.pop(
            "other state", {}
        )
        self.inner.load_state_dict(state | {"state": numbered, "param_groups": groups})
        tensors = [tensor for group in self.inner.param_groups for tensor in group["params"]]
        for name, part in state["state"].items():
            tensor = tensors[numbers[name]]
            loaded = self.inner.state[tensor]
            for key in (key for key, value in part.items() if isinstance(value, Tensor) and key in loaded):
                # torch has cast the state to the parameter's dtype, and a fused kernel needs its layout.
                like = tensor if loaded[key].shape == tensor.shape and tensor.ndim else loaded[key]
                if (loaded[key].dtype, loaded[key].stride()) != (part[key].dtype, like.stride()):
                    loaded[key] = torch.empty_like(like, dtype=part[key].dtype).copy_(part[key])
        self._prepare()


def _arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def has_flat_gradients(config: Config, family: Family, model: str) -> bool:
    is_sparse = optim_for(config.optim, model).name == "sparseadam"
    return not (is_sparse or method_of(family, "configure_optimizers"))


def make_optimizers(
    config: Config, family: Family, params: FlatParams, full_shapes: Shapes | None = None
) -> dict[str, Optimizer]:
    """`full_shapes` are those that a proxy's parameters have at full size."""
    narrowed = narrowed_matrices(family, full_shapes) if full_shapes else {}
    owners: dict[Tensor, tuple[str, str]] = {}
    for model, flats in params.models.items():
        for key, flat in flats.items():
            owners |= {flat.master: (key, model)} | {t: (name, model) for name, t in flat.masters.items()}
    if configure := method_of(family, "configure_optimizers"):
        made = _own_optimizers(
            f"{type(family).__name__}.configure_optimizers", configure(config), family, params
        )
    else:
        _refuse_empty_groups(config, params)
        made = {
            model: _configured(optim_for(config.optim, model), flats, is_alike=not narrowed)
            for model, flats in params.models.items()
        }
    by_tensor = {tensor: narrowed[name] for tensor, (name, _) in owners.items() if name in narrowed}
    return {name: Optimizer(inner, owners, by_tensor) for name, inner in made.items()}


def _refuse_empty_groups(config: Config, params: FlatParams) -> None:
    """Each pattern must fit something, or a misspelt one would pass beside a sound one."""
    is_used: dict[tuple[str, str], bool] = {}
    for model, flats in params.models.items():
        parameters = [pair for flat in flats.values() for pair in flat.parameters.items()]
        for key, group in optim_for(config.optim, model).groups.items():
            for pattern in group.patterns:
                is_fitting = any(fits(replace(group, match=pattern), *pair) for pair in parameters)
                is_used[key, pattern] = is_used.get((key, pattern), False) or is_fitting
    names = [name for flat in params.flats.values() for name in flat.parameters]
    for key, pattern in is_used:
        require(
            is_used[key, pattern],
            f"optim.groups.{key} fits no trainable parameter with '{pattern}'. One is named {names[-1]}",
        )


def _configured(optim: OptimConfig, flats: dict[str, FlatBuffer], is_alike: bool) -> torch.optim.Optimizer:
    """Without `is_alike`, tensors will get rates of their own."""
    cls, arguments = optimizer_class(optim.name), arguments_for(optim)
    masters = {name: tensor for flat in flats.values() for name, tensor in flat.masters.items()}
    parameters = {name: tensor for flat in flats.values() for name, tensor in flat.parameters.items()}
    groups = [
        {"params": [masters[name] for name in names], **own} for names, own in groups_for(optim, parameters)
    ]
    if cls in _FUSED and not any(key in arguments for key in _NOT_FUSED_WITH):
        if is_alike and not optim.groups:
            # The optimizer gets flat buffers, since a small model's update is mostly per-tensor overhead.
            groups = [{"params": [flat.master for flat in flats.values()]}]
        arguments["fused"] = not any(tensor.is_complex() for group in groups for tensor in group["params"])
    try:
        return cls(groups, **arguments)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"optim.name={optim.name} cannot be made: {error}") from error


def _own_optimizers(where: str, made: Any, family: Family, params: FlatParams) -> dict[str, Any]:
    named = dict(made) if isinstance(made, Mapping) else {"optimizer": made}
    require(
        named and all(isinstance(optimizer, torch.optim.Optimizer) for optimizer in named.values()),
        f"{where} must return a torch.optim optimizer or a dict of them, and nothing else. "
        "A schedule goes into `lr_factor` or optim.schedule",
    )
    masters = {p: flat.masters[name] for flat in params.flats.values() for name, p in flat.parameters.items()}
    known = set(family.parameters())
    for optimizer in named.values():
        for group in optimizer.param_groups:
            require(
                known.issuperset(group["params"]),
                f"{where} optimizes a tensor that is no parameter of the family",
            )
            # A torch scheduler leaves `initial_lr` behind, and has changed the rate.
            require(
                "initial_lr" not in group,
                f"{where} makes a scheduler: put that into `lr_factor` or optim.schedule",
            )
            for index, parameter in enumerate(group["params"]):
                if (master := masters.get(parameter, parameter)) is not parameter:
                    group["params"][index] = master
                    if state := optimizer.state.pop(parameter, None):
                        optimizer.state[master] = {
                            k: v.float() if torch.is_tensor(v) else v for k, v in state.items()
                        }
    return {str(name): optimizer for name, optimizer in named.items()}
