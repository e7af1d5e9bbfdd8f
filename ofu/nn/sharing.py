"""A second tree of modules over the same weights."""

import copy
import functools
import inspect
from collections import OrderedDict
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn


def sharing_copy(model: nn.Module) -> nn.Module:
    """A copy whose modules, hooks, modes and `requires_grad` are its own, and whose memory is the model's.

    Assigning to a tensor's `.data` affects one tree alone, and a change in place affects both. Attributes
    other than modules, tensors and their containers are shared, so a model that `deepcopy` refuses is fine.
    """
    twins: dict[int, Any] = {}
    modules = []
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):  # Its state lives outside Python.
            twins[id(module)] = copy.deepcopy(module)
        else:
            twins[id(module)] = object.__new__(type(module))
            modules.append(module)
    for module in modules:
        attributes = {name: _twin(value, twins) for name, value in list(vars(module).items())}
        attributes.pop("_compiled_call_impl", None)  # It is bound to the original.
        vars(twins[id(module)]).update(attributes)
    twin: nn.Module = twins[id(model)]
    return twin


def _twin(value: Any, twins: dict[int, Any]) -> Any:
    """What stands for `value` in the new tree. `twins` holds the answers so far, by identity."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if id(value) in twins:
        return twins[id(value)]
    if kind in (dict, OrderedDict):
        mapping = twins.setdefault(id(value), kind())
        mapping.update((key, _twin(item, twins)) for key, item in list(value.items()))
        return mapping
    if kind in (list, tuple, set):
        return kind(_twin(item, twins) for item in value)
    if isinstance(value, Tensor):
        return twins.setdefault(id(value), _alias(value))
    return _rebound(value, twins) if callable(value) else value


def _alias(tensor: Tensor) -> Tensor:
    if type(tensor) is nn.Parameter:
        return nn.Parameter(tensor.data, tensor.requires_grad)
    return copy.deepcopy(tensor) if isinstance(tensor, nn.Parameter) else tensor.data


def _rebound(function: Any, twins: dict[int, Any]) -> Any:
    """A hook or a replaced `forward` must work on the new tree's modules."""
    if isinstance(function, MethodType):
        return MethodType(function.__func__, twins.get(id(function.__self__), function.__self__))
    if isinstance(function, functools.partial):
        parts = _twin([function.func, function.args, function.keywords], twins)
        return functools.partial(parts[0], *parts[1], **parts[2])
    if isinstance(function, FunctionType):
        compiled = hasattr(function, "_torchdynamo_orig_callable")
        return _twin(inspect.unwrap(function), twins) if compiled else function
    attributes = getattr(function, "__dict__", {})
    if any(isinstance(item, nn.Module) and id(item) in twins for item in attributes.values()):
        twins[id(function)] = twin = copy.copy(function)
        vars(twin).update({name: _twin(item, twins) for name, item in attributes.items()})
        return twin
    return function
