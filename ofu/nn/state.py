"""Turning live objects into copies that load with `weights_only=True`, and back."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ofu.nn.network import Network


def plain(tensor: Tensor) -> Tensor:
    """The same values as a plain tensor with no graph. A subclass would spread to all that it touches."""
    if type(tensor) is Tensor:
        return tensor.detach()
    with torch._C.DisableTorchFunctionSubclass():
        return Tensor.as_subclass(Tensor.detach(tensor), Tensor)


def copied(value: Any, device: torch.device | None = None) -> Any:
    """Nested tensors and plain values, sharing no memory with the original. Tuples become lists."""
    if isinstance(value, Tensor):
        return plain(value).to(device or value.device, copy=True)
    if isinstance(value, dict):
        return {key: copied(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copied(item, device) for item in value]
    return value


def weights_of(model: nn.Module, keep_vars: bool = False) -> dict[str, Tensor]:
    """The model's own tensors, without the other objects that a state dict may hold."""
    state = model.state_dict(keep_vars=keep_vars)
    return {n: t for n, t in state.items() if isinstance(t, Tensor) and not t.is_quantized}


def equal(a: Any, b: Any) -> bool:
    """Whether two results of `copied` hold the same values, on any devices. NaN equals NaN."""
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        if a is b or a.shape != b.shape or a.dtype != b.dtype:
            return a is b
        return bool(a.isclose(b.to(a.device), rtol=0, atol=0, equal_nan=True).all())
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(equal, a, b))
    return type(a) is type(b) and bool(a == b)


def pack(value: Any) -> Any:
    if isinstance(value, Network):
        value = value.model
    if isinstance(value, Optimizer):
        return copy.deepcopy(value.state_dict())
    return copied(value.state_dict() if isinstance(value, nn.Module) else value)


def unpack(saved: Any, current: Any, device: torch.device) -> Any:
    """What to put in place of `current`: itself with `saved` loaded, or a copy of `saved`."""
    holder = current.model if isinstance(current, Network) else current
    if isinstance(holder, Optimizer):
        holder.load_state_dict(copy.deepcopy(saved))
    elif isinstance(holder, nn.Module):
        # An estimator's buffers change size when it is refitted on other examples.
        for name, buffer in holder.named_buffers(recurse=False):
            if name in saved and saved[name].shape != buffer.shape:
                setattr(holder, name, torch.empty_like(saved[name], device=device))
        holder.load_state_dict(saved)
    elif isinstance(current, tuple) and hasattr(current, "_fields"):
        return type(current)(*copied(saved, device))
    else:
        return copied(saved, device)
    return current
