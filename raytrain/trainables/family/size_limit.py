"""Giving up on building a model once it proves too large."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_module


class TooLarge(BaseException):
    """This is no `Exception`, since no handler in the user's constructor may catch it."""


@contextmanager
def module_size_limit(limit_bytes: float) -> Iterator[None]:
    """Raises `TooLarge` once the live parameters and buffers exceed it. torch fills them only later."""
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and not nn.parameter.is_lazy(tensor) and id(tensor) not in sizes:
            sizes[id(tensor)] = tensor.numel() * tensor.element_size()
            weakref.finalize(module, sizes.pop, id(tensor), None)
            if sum(sizes.values()) > limit_bytes:
                raise TooLarge

    with (
        torch_module.register_module_parameter_registration_hook(count),
        torch_module.register_module_buffer_registration_hook(count),
    ):
        yield


def within_limit(limit_bytes: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """What the function returns, or None if it builds a larger model."""
    with suppress(TooLarge), module_size_limit(limit_bytes):
        return function(*arguments)
    return None
