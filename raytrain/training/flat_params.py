"""A family's tensors, arranged so that one operation updates, averages or copies many of them."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from raytrain.model.members import named_models
from raytrain.model.tensor_files import Tensors
from raytrain.training.buffers import Buffers, at_least_float32

# Kernels run fastest on aligned tensors. Stored checkpoints depend on this value.
_ALIGN_ELEMENTS = 16

# cuDNN wants a buffer for each recurrent module alone, so it copies their weights. Users cannot change that.
warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous chunk")


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor


class FlatBuffer:
    """The parameters of one model and dtype, as views of one flat tensor."""

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self.parameters, self._layouts, offset = parameters, [], 0
        for parameter in parameters.values():
            # The strides are kept, so that a layout such as channels-last survives.
            self._layouts.append((parameter.shape, torch.empty_like(parameter).stride(), offset))
            offset += parameter.numel() + -parameter.numel() % _ALIGN_ELEMENTS
        self.values = next(iter(parameters.values())).new_zeros(offset)
        pairs = zip(parameters.values(), self.views(self.values), strict=True)
        self._links = [(parameter, view, view.data_ptr()) for parameter, view in pairs]
        self.relink()
        # Small updates would round away in half precision, so they go to a float32 copy.
        self.has_copy = self.values.element_size() < 4
        self.master = at_least_float32(as_real(self.values))
        # An optimizer updates these tensors, which are the parameters or their float32 copies.
        self.masters: Tensors = dict(parameters)
        if self.has_copy:
            self.masters = dict(zip(parameters, self.views(self.master), strict=True))

    def views(self, flat: Tensor) -> list[Tensor]:
        return [flat.as_strided(*layout) for layout in self._layouts]

    def relink(self) -> None:
        """Take back parameters that code has replaced, as an RNN's `flatten_parameters` does."""
        for parameter, view, address in self._links:
            if parameter.data_ptr() != address:
                parameter.data = view.copy_(parameter.detach())

    def copy_to_model(self) -> None:
        if self.has_copy:
            self.values.copy_(self.master)

    def copy_from_model(self) -> None:
        """Call after the parameters were written directly."""
        if self.has_copy:
            self.master.copy_(self.values)


class FlatParams:
    """A family's parameters as flat buffers, by named model, and its other tensors by name."""

    def __init__(self, family: nn.Module) -> None:
        self.models: dict[str, dict[str, FlatBuffer]] = {}
        for model, parameters in named_models(family).items():
            by_type: dict[str, dict[str, nn.Parameter]] = {}
            for name, parameter in parameters.items():
                by_type.setdefault(f"{model}/{parameter.dtype}", {})[name] = parameter
            self.models[model] = {name: FlatBuffer(group) for name, group in by_type.items()}
        self.flats = {name: flat for flats in self.models.values() for name, flat in flats.items()}
        self._frozen = {name: p for name, p in family.named_parameters() if not p.requires_grad}
        self.buffers = Buffers(family)
        # The names and shapes before any training say what a checkpoint's flat tensors mean.
        self.layout = {name: list(tensor.shape) for name, tensor in family.state_dict().items()}

    def untrained(self) -> Tensors:
        return self._frozen | self.buffers.live()

    def state(self) -> Tensors:
        """Live tensors that together determine the family's state dict."""
        others = {f"other/{name}": tensor for name, tensor in self.untrained().items()}
        return {name: flat.master for name, flat in self.flats.items()} | others

    def averaged_values(self) -> Tensors:
        """Flat tensors of everything that an EMA averages."""
        return {name: flat.master for name, flat in self.flats.items()} | self.buffers.averaged_values()

    def copy_to_model(self) -> None:
        for flat in self.flats.values():
            flat.copy_to_model()

    def copy_from_model(self) -> None:
        for flat in self.flats.values():
            flat.copy_from_model()

    @contextmanager
    def replaced_by(self, average: Mapping[str, Tensor] | None) -> Iterator[None]:
        """Give the family an average's values for a while. Whatever happens, the training ones come back."""
        buffers = self.buffers.copies()
        masters = {name: flat.master.clone() for name, flat in self.flats.items()} if average else {}
        try:
            if average:
                self._write_masters(average)
                self.buffers.write_averages(average)
            yield
        finally:
            for flat in self.flats.values():
                flat.relink()
            if masters:
                self._write_masters(masters)
            self.buffers.write(buffers)

    def _write_masters(self, values: Mapping[str, Tensor]) -> None:
        for name, flat in self.flats.items():
            flat.master.copy_(values[name])
        self.copy_to_model()
