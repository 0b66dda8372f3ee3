"""Runs PyTorch's CUDA operators with its CPU kernels, on the simulator's memory.

All else is PyTorch's own: the allocator, streams, events, autograd's threads and the NCCL backend.
An operator waits for its stream and for nothing else, so other streams run as late as they may.
"""

import ctypes
import functools
import os
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

_simulator = ctypes.CDLL(None)
_simulator.gpusim_host_address.restype = ctypes.c_void_p
_library = torch.library.Library("aten", "IMPL")

#: They launch no kernel.
_UNCHANGED = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "is_pinned"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_efficientzerotensor"),
}
#: They also take tensors on the CPU.
_MIXING = {"copy_", "index", "_index_put_impl_"}
#: The blocking copies between a GPU and the host, which the simulator does not see.
blocking_copies = []


def install():
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    with warnings.catch_warnings(action="ignore"):
        for name in [*names, "aten::copy_"]:
            space, _, name = name.partition("::")
            base, _, overload = name.partition(".")
            if space == "aten" and base not in _UNCHANGED:
                kernel = functools.partial(_run, base, overload or "default")
                _library.impl(name, kernel, "CUDA", allow_override=True)
        _library.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradCUDA", allow_override=True)
    torch.cuda._device_count_nvml = lambda: int(os.environ.get("GPUSIM_DEVICES", 4))
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)


def _gru_cell(inputs, hidden, state, input_bias, hidden_bias):
    """It has no CPU kernel."""
    x, h = (inputs + input_bias).chunk(3, 1), (hidden + hidden_bias).chunk(3, 1)
    new = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh()
    return new + (x[1] + h[1]).sigmoid() * (state - new), state.new_empty(0)


def _on_host(tensor):
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    size = span * tensor.element_size()
    address = _simulator.gpusim_host_address(
        ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(size)
    )
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(storage, 0, tensor.shape, tensor.stride())


def _run(name, overload, /, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        devices = {each.device for each in tensors if each.is_cuda or each.dim() > 0}
        if len(devices) > 1 and name not in _MIXING:
            raise RuntimeError(f"{name}: expected all tensors to be on the same device: {devices}")
        gpus = [each for each in devices if each.type == "cuda"] or [kwargs["device"]]
        if name == "copy_" and args[0].is_cuda != args[1].is_cuda and not any(args[2:]):
            blocking_copies.append(args[0].nbytes)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                _simulator.gpusim_reach(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))
        given, versions = {}, {}

        def down(value):
            if torch.is_tensor(value) and value.is_cuda:
                view = _on_host(value)
                given[id(view)] = value, view
                versions[id(view)] = 0 if view.is_inference() else view._version
                return view
            if isinstance(value, torch.device):
                return torch.device("cpu")
            return None if isinstance(value, torch.Generator) else value

        def up(value):
            if not torch.is_tensor(value) or (name == "copy_" and value is args[0]):
                return value
            if id(value) not in given:
                result = torch.empty_strided(
                    value.shape, value.stride(), dtype=value.dtype, device=gpus[0]
                )
            elif (result := given[id(value)][0]).shape == value.shape:
                return result
            else:  # An empty `out`.
                result.resize_(value.shape)
            _on_host(result).copy_(value)
            return result

        operator = getattr(getattr(torch.ops.aten, name), overload)
        result = tree_map(up, operator(*tree_map(down, args), **tree_map(down, kwargs)))
        if name.startswith("_foreach"):  # Their kernels count the writes themselves.
            for tensor, view in given.values():
                if not view.is_inference() and view._version > versions[id(view)]:
                    torch.autograd.graph.increment_version(tensor)
        return result
