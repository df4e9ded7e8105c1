"""One named model's optimizer, and the loss scale of fp16."""

import torch
from torch import Tensor
from torch.optim.sgd import sgd

from raytrain.config.schema import OptimConfig
from raytrain.training.weights import Block, Tensors, at_least_float32

# BLAS counts elements in 32 bits.
_DOT_ELEMENTS = 2**30


class Optimizer:
    """torch's update rules on flat blocks.

    The functional forms keep no hyperparameters in their state, so loading a checkpoint cannot bring
    back an old rate. They also spare each worker the import of torch's compiler, about 2 s.
    """

    def __init__(self, config: OptimConfig, blocks: dict[str, Block]) -> None:
        self.config, self._blocks = config, blocks
        moments = ("momentum",) if config.name == "sgd" else ("mean", "square")
        self._state = {
            name: {moment: torch.zeros_like(block.master) for moment in moments}
            | {"count": torch.zeros((), dtype=torch.float32, device=block.master.device)}
            for name, block in blocks.items()
        }
        self._gradients: Tensors = {}

    def state(self) -> Tensors:
        return {
            f"{name}/{kind}": tensor for name, state in self._state.items() for kind, tensor in state.items()
        }

    def squared_gradient_norm(self) -> Tensor:
        """Call once after backward and before `step`."""
        squares = []
        for name, block in self._blocks.items():
            block.relink()
            gradient = self._gradients[name] = at_least_float32(block.gradients)
            parts = gradient.split(_DOT_ELEMENTS) if gradient.numel() > _DOT_ELEMENTS else [gradient]
            squares += [part.dot(part).float() for part in parts]
        return squares[0] if len(squares) == 1 else torch.stack(squares).sum()

    def step(self, lr: float, gradient_norm: float, loss_scale: float) -> None:
        config = self.config
        factor = 1 / loss_scale
        if config.clip_norm is not None:
            factor *= min(1.0, config.clip_norm / (gradient_norm / loss_scale + 1e-6))
        for name, block in self._blocks.items():
            gradient, state = self._gradients[name], self._state[name]
            if factor != 1:
                gradient.mul_(factor)
            if config.name == "sgd":
                sgd(
                    [block.master], [gradient], [state["momentum"]], foreach=False, lr=lr,
                    momentum=config.momentum, weight_decay=config.weight_decay, dampening=0.0,
                    nesterov=False, maximize=False,
                )  # fmt: skip
            else:
                # What `fused=True` runs, without a wrapper that on small models doubles its time.
                kernel = torch._fused_adamw_ if config.name == "adamw" else torch._fused_adam_
                kernel(
                    [block.master], [gradient], [state["mean"]], [state["square"]], [],
                    [state["count"].add_(1)], lr=lr, beta1=config.betas[0], beta2=config.betas[1],
                    eps=config.eps, weight_decay=config.weight_decay, amsgrad=False, maximize=False,
                )  # fmt: skip
            block.publish()


class LossScale:
    """Keeps fp16 gradients from underflowing: halved on overflow, doubled after a calm stretch."""

    _CALM_STEPS = 2000

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.restart()

    def restart(self) -> None:
        self.value = 2.0**16 if self._enabled else 1.0
        self.calm_steps = 0

    def back_off(self) -> bool:
        """Whether a smaller scale is left to try."""
        if self.value <= 1:
            return False
        self.value, self.calm_steps = self.value / 2, 0
        return True

    def succeed(self) -> None:
        self.calm_steps += self._enabled
        if self.calm_steps == self._CALM_STEPS:
            self.value, self.calm_steps = self.value * 2, 0
