"""The CPU's kernels, registered for a second device whose tensors share memory with twins on the CPU."""

from functools import partial

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from tests.support.simulated_gpu.card import CARD, COUNTS, NAME

aten = torch.ops.aten
_AS_ON_CPU = DispatchKeySet(DispatchKey.CPU)
# Their own code only rewrites sizes and strides, so it works on any device.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}
# These have one kernel for all devices, which would look for a library of this one.
_GENERIC = {
    "convolution",
    "convolution_backward",
    "copy_",
    "_linalg_check_errors",
    "_foreach_copy_",
    "_foreach_norm",
}
_TAKE_CPU_INDICES = {"index", "_index_put_impl_"}
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim", "bincount"}
# On CUDA these check their input on the host.
_CHECKING = {aten._linalg_check_errors.default, aten.normal.Tensor_Tensor, aten.normal.float_Tensor}
_NO_KERNEL = {"empty", "empty_strided", "resize_"}
# A part of the two lists of CUDA's autocast.
_TO_HALF = [
    "linear",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "matmul",
    "conv1d",
    "conv2d",
    "conv3d",
    "scaled_dot_product_attention",
]
_TO_FLOAT = ["layer_norm", "group_norm", "mse_loss", "l1_loss", "nll_loss", "softplus", "exp", "log", "cdist"]


def _each(value, function):
    if isinstance(value, list | tuple):
        return type(value)([_each(part, function) for part in value])
    return {k: _each(v, function) for k, v in value.items()} if isinstance(value, dict) else function(value)


def _point(tensor, host):
    """Make a tensor of the device show the memory of `host`."""
    memory = host.untyped_storage()
    if getattr(storage := tensor.untyped_storage(), "host", None) is not memory or (
        (storage.data_ptr(), storage.nbytes()) != (memory.data_ptr(), memory.nbytes())
    ):
        storage = torch._C._construct_storage_from_data_pointer(
            memory.data_ptr(), tensor.device, memory.nbytes()
        )
        storage.host = memory
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_AS_ON_CPU, tensor, storage, *layout)
    return tensor


def _on_device(host):
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(tensor):
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    host = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(tensor.untyped_storage().host, *layout)
    torch._C._set_conj(host, tensor.is_conj())
    torch._C._set_neg(host, tensor.is_neg())
    return host


def _with_tensors(operation, positional):
    """A kernel in Python gets the 8 of `x % 8` as a number, which most operations do not take back."""
    if torch._C._should_allow_numbers_as_tensors(operation.overloadpacket.__name__):
        return positional
    first = next((value for value in positional if isinstance(value, Tensor)), 0)
    return [
        torch.tensor(value, dtype=torch.result_type(first, value))
        if isinstance(value, int | float | complex) and isinstance(argument.type, torch.TensorType)
        else value
        for value, argument in zip(positional, operation._schema.arguments, strict=False)
    ]


def _count(operation, positional, strangers):
    """Applies CUDA's rules to the arguments that lie on the CPU."""
    name = operation.overloadpacket.__name__
    if name == "_foreach_copy_" and strangers:
        raise RuntimeError("a list of copies between devices is not simulated")
    if name == "copy_" and positional[0].is_cpu:
        COUNTS["downloaded bytes"] += positional[1].nbytes
        CARD.wait()
    elif name == "copy_" or (name in _TAKE_CPU_INDICES and not positional[0].is_cpu):
        for _ in strangers:
            CARD.upload()
    elif any(t.ndim or (t is positional[0] and name.endswith("_")) for t in strangers):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {NAME}:0 and cpu")
    has_mask = name in _TAKE_CPU_INDICES and any(
        t is not None and t.dtype == torch.bool for t in positional[1]
    )
    if has_mask or name in _WAITING or operation in _CHECKING:
        CARD.wait()


def _run(operation, *positional, **named):
    """The CPU's kernel, on the same memory."""
    twins, strangers = {}, []

    def lower(value):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, Tensor) and value.device.type == NAME:
            host = _on_host(value)
            twins[id(host)] = host, value
            return host
        if isinstance(value, Tensor):
            strangers.append(value)
            # A graph keeps the value that a scalar of the CPU had in the capture.
            return value.clone() if CARD.capturing else value
        return value

    lowered, lowered_named = _each((positional, named), lower)
    _count(operation, positional, strangers)
    kernel = partial(operation, *_with_tensors(operation, lowered), **lowered_named)
    if operation.overloadpacket.__name__ in _NO_KERNEL:
        result = kernel()
    else:
        is_random = torch.Tag.nondeterministic_seeded in operation.tags
        result = CARD.launch(kernel, [host for host, _ in twins.values()], is_random)
    for host, own in twins.values():
        if (host.shape, host.stride(), host.data_ptr()) != (own.shape, own.stride(), own.data_ptr()):
            _point(own, host)

    def lift(value):
        if not isinstance(value, Tensor) or any(value is each for each in strangers):
            return value
        return twins[id(value)][1] if id(value) in twins else _on_device(value)

    return _each(result, lift)


def _view(operation, *positional, **named):
    return operation.redispatch(_AS_ON_CPU, *positional, **named)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **named):
    """In float32, CUDA picks its memory-efficient kernel."""
    is_plain = attn_mask is None and not dropout_p and not named.get("enable_gqa")
    if is_plain and query.ndim == 4 and query.dtype == torch.float32 and query.shape[-1] % 4 == 0:
        arguments = query, key, value, None, True, 0.0, is_causal
        return aten._scaled_dot_product_efficient_attention(*arguments, scale=named.get("scale"))[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, **named
    )[0]


def _efficient(query, key, value, bias, wants_sums, dropout_p=0.0, is_causal=False, scale=None):
    kernel = aten._scaled_dot_product_flash_attention_for_cpu.default
    # Outside a capture, CUDA's kernel leaves its seed and its offset on the CPU.
    seeds = [torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2)]
    return *_run(kernel, query, key, value, 0.0, is_causal, scale=scale), *seeds


def _efficient_backward(
    grad, query, key, value, bias, out, sums, seed, offset, p, mask, causal=False, scale=None
):
    kernel = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    return *_run(kernel, grad, query, key, value, out, sums, 0.0, causal, scale=scale), None


def _gru_cell(of_input, of_state, state, input_bias=None, state_bias=None):
    if input_bias is not None:
        of_input, of_state = of_input + input_bias, of_state + state_bias
    ours, theirs = of_input.chunk(3, 1), of_state.chunk(3, 1)
    reset, kept = ((ours[n] + theirs[n]).sigmoid() for n in (0, 1))
    return (ours[2] + reset * theirs[2]).tanh().lerp(state, kept), state.new_empty(0)


def _lstm_cell(of_input, of_state, cell, input_bias=None, state_bias=None):
    gates = of_input + of_state if input_bias is None else of_input + of_state + input_bias + state_bias
    taken, kept, new, shown = gates.chunk(4, 1)
    cell = kept.sigmoid() * cell + taken.sigmoid() * new.tanh()
    return shown.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def _autocast(operation, to_half, *positional, **named):
    dtype = torch.get_autocast_dtype(NAME) if to_half else torch.float32

    def cast(value):
        is_cast = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype) if is_cast and value.device.type == NAME else value

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        return operation(*_each(positional, cast), **_each(named, cast))


def _convert(module, function, recurse=True, original=torch.nn.Module._apply):
    """A parameter that moves to a GPU stays the same object, so that tied ones stay tied."""
    for parameter in module.parameters(recurse=False):
        if (moved := function(parameter.detach())).device != parameter.device:
            torch._C._swap_tensor_impl(parameter, torch.nn.Parameter(moved, parameter.requires_grad))
    return original(module, function, recurse)


def register():
    """Gives the libraries, which must stay alive."""
    torch.nn.Module._apply = _convert
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        if space == "aten" and (name in _GENERIC or has("CPU")) and not has("CompositeImplicitAutograd"):
            operation = getattr(getattr(aten, name), overload or "default")
            kernels.impl(operation, partial(_view if name in _VIEWS else _run, operation), "PrivateUse1")
    kernels.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    kernels.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    kernels.impl("_scaled_dot_product_efficient_attention", _efficient, "PrivateUse1")
    kernels.impl("_scaled_dot_product_efficient_attention_backward", _efficient_backward, "PrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _TO_HALF + _TO_FLOAT:
        rule = partial(_autocast, getattr(aten, name).default, name in _TO_HALF)
        kernels.impl(name, rule, "AutocastPrivateUse1")
    return kernels, others
