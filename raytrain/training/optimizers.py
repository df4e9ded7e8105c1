"""One named model's optimizer, and the loss scale of fp16."""

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from raytrain.config.schema import OptimConfig
from raytrain.model.build import Tensors
from raytrain.training.flat_params import FlatBuffer, at_least_float32

# BLAS counts elements in 32 bits.
_DOT_ELEMENTS = 2**30


class Optimizer:
    """torch's update rules on flat buffers.

    The functional forms keep no hyperparameters in their state, so loading a checkpoint cannot bring
    back an old learning rate. They also spare each worker the import of torch's compiler, about 2 s.
    """

    def __init__(self, config: OptimConfig, flats: dict[str, FlatBuffer]) -> None:
        self.config, self._flats = config, flats
        moments = ("momentum",) if config.name == "sgd" else ("mean", "square")
        self._state = {
            name: {moment: torch.zeros_like(flat.master) for moment in moments}
            | {"count": torch.zeros((), dtype=torch.float32, device=flat.master.device)}
            for name, flat in flats.items()
        }
        self._gradients: Tensors = {}

    def state(self) -> Tensors:
        return {f"{name}/{kind}": t for name, state in self._state.items() for kind, t in state.items()}

    def squared_gradient_norm(self) -> Tensor:
        """Call once after backward and before `step`."""
        squares = []
        for name, flat in self._flats.items():
            flat.relink()
            gradient = self._gradients[name] = at_least_float32(flat.gradients)
            parts = gradient.split(_DOT_ELEMENTS) if gradient.numel() > _DOT_ELEMENTS else [gradient]
            squares += [part.dot(part).float() for part in parts]
        return squares[0] if len(squares) == 1 else torch.stack(squares).sum()

    def step(self, lr: float, gradient_norm: float, loss_scale: float) -> None:
        config = self.config
        factor = 1 / loss_scale
        if config.clip_norm is not None:
            factor *= min(1.0, config.clip_norm / (gradient_norm / loss_scale + 1e-6))
        for name, flat in self._flats.items():
            gradient, state = self._gradients[name], self._state[name]
            if factor != 1:
                gradient.mul_(factor)
            if config.name == "sgd":
                sgd(
                    [flat.master], [gradient], [state["momentum"]], foreach=False, lr=lr,
                    momentum=config.momentum, weight_decay=config.weight_decay, dampening=0.0,
                    nesterov=False, maximize=False,
                )  # fmt: skip
            else:
                # What `fused=True` runs, without a wrapper that on small models doubles its time.
                kernel = torch._fused_adamw_ if config.name == "adamw" else torch._fused_adam_
                kernel(
                    [flat.master], [gradient], [state["mean"]], [state["square"]], [],
                    [state["count"].add_(1)], lr=lr, beta1=config.betas[0], beta2=config.betas[1],
                    eps=config.eps, weight_decay=config.weight_decay, amsgrad=False, maximize=False,
                )  # fmt: skip
            flat.copy_to_model()


class GradScaler:
    """Keeps fp16 gradients from underflowing: halved on overflow, doubled after a calm stretch."""

    _GROWTH_INTERVAL_STEPS = 2000

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.restart()

    def restart(self) -> None:
        self.value = 2.0**16 if self._enabled else 1.0
        self.steps_since_overflow = 0

    def back_off(self) -> bool:
        """Whether a smaller scale is left to try."""
        if self.value <= 1:
            return False
        self.value, self.steps_since_overflow = self.value / 2, 0
        return True

    def succeed(self) -> None:
        self.steps_since_overflow += self._enabled
        if self.steps_since_overflow == self._GROWTH_INTERVAL_STEPS:
            self.value, self.steps_since_overflow = self.value * 2, 0
