"""Turning live objects into copies that load with `weights_only=True`, and back."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ofu.nn.network import Network


def copied(value: Any, device: torch.device | None = None) -> Any:
    """Nested tensors and plain values, sharing no memory with the original. Tuples become lists."""
    if isinstance(value, Tensor):
        return value.detach().to(device or value.device, copy=True)
    if isinstance(value, dict):
        return {key: copied(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copied(item, device) for item in value]
    return value


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    """The model's own tensors, without the other objects that a state dict may hold."""
    return {n: t for n, t in model.state_dict().items() if isinstance(t, Tensor) and not t.is_quantized}


def set_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Overwrite some of the model's tensors in place."""
    own = weights_of(model) if weights else {}
    for name, tensor in weights.items():
        own[name].copy_(tensor)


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
