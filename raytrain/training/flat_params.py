"""A family's tensors, arranged so that one operation updates, averages or copies many of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from raytrain.errors import require
from raytrain.model.build import Tensors, named_models

# Kernels run fastest on aligned tensors. Stored checkpoints depend on this value.
_ALIGN_ELEMENTS = 16


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor


def at_least_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.element_size() >= 4 else tensor.float()


class FlatBuffer:
    """The parameters of one model and dtype as views of one flat tensor, and their gradients likewise."""

    def __init__(self, parameters: list[nn.Parameter]) -> None:
        offsets = [0]
        for parameter in parameters:
            offsets.append(offsets[-1] + parameter.numel() + -parameter.numel() % _ALIGN_ELEMENTS)
        values, gradients = parameters[0].new_zeros(offsets[-1]), parameters[0].new_zeros(offsets[-1])
        self._links = []
        for parameter, offset in zip(parameters, offsets, strict=False):
            # Keeps a layout such as channels-last.
            layout = (parameter.shape, torch.empty_like(parameter).stride(), offset)
            view = values.as_strided(*layout)
            self._links.append((parameter, view, view.data_ptr(), gradients.as_strided(*layout)))
        self._values, self.gradients = _real(values), _real(gradients)
        self.relink()
        # Small updates would round away in half precision, so they go to a float32 copy.
        self.master = at_least_float32(self._values)

    def relink(self) -> None:
        """Take back tensors that code has replaced, as `zero_grad` and an RNN's `flatten_parameters` do."""
        for parameter, view, address, gradient in self._links:
            if parameter.data_ptr() != address:
                parameter.data = view.copy_(parameter.detach())
            if parameter.grad is not gradient:
                if parameter.grad is not None:
                    gradient.add_(parameter.grad)
                parameter.grad = gradient

    def copy_to_model(self) -> None:
        if self.master is not self._values:
            self._values.copy_(self.master)

    def copy_from_model(self) -> None:
        """Call after the parameters were written directly."""
        if self.master is not self._values:
            self.master.copy_(self._values)


class FlatParams:
    """A family's parameters as flat buffers, by named model, and its other tensors by name."""

    def __init__(self, family: nn.Module) -> None:
        self._family = family
        self.models: dict[str, dict[str, FlatBuffer]] = {}
        for model, parameters in named_models(family).items():
            by_type: dict[str, list[nn.Parameter]] = {}
            for parameter in parameters.values():
                by_type.setdefault(f"{model}/{parameter.dtype}", []).append(parameter)
            self.models[model] = {name: FlatBuffer(group) for name, group in by_type.items()}
        self.flats = {name: flat for flats in self.models.values() for name, flat in flats.items()}
        self._frozen = {name: p for name, p in family.named_parameters() if not p.requires_grad}
        stored = family.state_dict()
        for name, value in stored.items():
            require(isinstance(value, Tensor), f"{name} in the state dict is no tensor: keep it in a buffer")
        # Looked up on each use, since a module may assign a new tensor to a buffer.
        self._buffer_homes = {
            name: (family.get_submodule(name.rpartition(".")[0])._buffers, name.rpartition(".")[2])
            for name, _ in family.named_buffers()
            if name in stored
        }
        # Integers and tensors that hold infinities, such as attention masks, have no meaningful average.
        self._averaged: dict[str, list[str]] = {}
        for name, buffer in self.buffers().items():
            if buffer.is_floating_point() and buffer.isfinite().all():
                self._averaged.setdefault(f"buffers/{buffer.dtype}", []).append(name)

    def buffers(self) -> Tensors:
        return {name: home[key].detach() for name, (home, key) in self._buffer_homes.items()}  # type: ignore[union-attr]

    def layout(self) -> dict[str, list[int]]:
        """Names and shapes in order: what a checkpoint's flat tensors mean."""
        return {name: list(tensor.shape) for name, tensor in self._family.state_dict().items()}

    def untrained(self) -> Tensors:
        return {name: parameter.detach() for name, parameter in self._frozen.items()} | self.buffers()

    def state(self) -> Tensors:
        """Live tensors that together determine the family's state dict."""
        others = {f"other/{name}": tensor for name, tensor in self.untrained().items()}
        return {name: flat.master for name, flat in self.flats.items()} | others

    def averaged_values(self) -> Tensors:
        """Flat tensors of everything that an EMA averages."""
        values = {name: flat.master for name, flat in self.flats.items()}
        buffers = self.buffers() if self._averaged else {}
        for group, names in self._averaged.items():
            values[group] = at_least_float32(torch.cat([buffers[name].reshape(-1) for name in names]))
        return values

    def copy_to_model(self) -> None:
        for flat in self.flats.values():
            flat.copy_to_model()

    def copy_from_model(self) -> None:
        for flat in self.flats.values():
            flat.copy_from_model()

    @contextmanager
    def replaced_by(self, average: Mapping[str, Tensor] | None) -> Iterator[None]:
        """Give the family an average's values for a while. Whatever happens, the training ones come back."""
        buffers = self.buffers()
        saved = {name: tensor.clone() for name, tensor in buffers.items()}
        masters = {name: flat.master.clone() for name, flat in self.flats.items()} if average else {}
        try:
            if average:
                self._write_masters(average)
                for group, names in self._averaged.items():
                    pieces = average[group].split([buffers[name].numel() for name in names])
                    for name, piece in zip(names, pieces, strict=True):
                        buffers[name].copy_(piece.view(buffers[name].shape))
            yield
        finally:
            for flat in self.flats.values():
                flat.relink()
            if masters:
                self._write_masters(masters)
            self.write_buffers(saved)

    def write_buffers(self, values: Mapping[str, Tensor]) -> None:
        for name, buffer in self.buffers().items():
            buffer.copy_(values[name])

    def _write_masters(self, values: Mapping[str, Tensor]) -> None:
        for name, flat in self.flats.items():
            flat.master.copy_(values[name])
        self.copy_to_model()
