"""Tensors that report cuda:0, contain CPU data, and raise if mixed with host tensors, as CUDA tensors do.

`install` changes torch for the rest of the process, so the cases that use it run in a process of their own.
"""

import contextlib
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

READS = {"_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal", "allclose", "bincount", "_unique2"}


class Event(NamedTuple):
    name: str
    sync: str  # "upload", "download", "read", or "" for an operation that the host does not wait for
    size: int
    dense: bool


events = []


class FakeCudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, data):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, data.shape, data.stride(), data.storage_offset(), dtype=data.dtype, device="cuda:0"
        )
        tensor.host_data = data
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __format__(self, spec):
        return format(self.item(), spec)

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Creation(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


def dispatch(function, args, kwargs):
    name, device = function.__name__.split(".")[0], kwargs.get("device")
    tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, torch.Tensor)]
    on_device = {id(tensor.host_data): tensor for tensor in tensors if isinstance(tensor, FakeCudaTensor)}
    on_host = [tensor for tensor in tensors if not isinstance(tensor, FakeCudaTensor) and tensor.ndim]
    to_device = (
        device.type == "cuda" if device else isinstance(args[0], FakeCudaTensor) if name == "copy_" else bool(on_device)
    )
    if not on_device and not to_device:
        return function(*args, **kwargs)
    if name == "_has_compatible_shallow_copy_type":
        return False
    sync = "read" if name in READS else ""
    if name in ("_to_copy", "copy_"):
        sync = "download" if not to_device else "upload" if on_host or not on_device else ""
    elif on_device and on_host:
        raise RuntimeError(f"{function} mixes tensors on the device and on the host")
    source = tensors[-1] if tensors else torch.empty(0)
    dense = source.is_contiguous() or (source.ndim == 2 and source.stride() == (1, len(source)))
    events.append(Event(name, sync, source.numel(), dense))

    args, kwargs = tree_map(lambda leaf: getattr(leaf, "host_data", leaf), (args, kwargs))
    result = function(*args, **{**kwargs, **({"device": torch.device("cpu")} if device else {})})
    same = on_device if function._schema.is_mutable else {}

    def wrap(leaf):
        return (
            (same[id(leaf)] if id(leaf) in same else FakeCudaTensor(leaf)) if isinstance(leaf, torch.Tensor) else leaf
        )

    return tree_map(wrap, result) if to_device else result


def install():
    import torch._dynamo  # a dispatch mode imports it, which must see torch as it is

    torch._C._ensureCUDADeviceGuardSet()
    cuda, generator, tensor = torch.cuda, torch.Generator, torch.tensor
    cuda._lazy_init, cuda.is_available, cuda.device_count = lambda: None, lambda: True, lambda: 1
    cuda.current_device, cuda.device = lambda: 0, type("device", (contextlib.nullcontext,), {})
    torch.inference_mode = torch.no_grad
    torch.Generator = lambda device: generator()
    torch.tensor = lambda *args, device="cpu", **kwargs: tensor(*args, **kwargs).to(device)
    Creation().__enter__()
