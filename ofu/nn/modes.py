"""Temporary changes to a model's modes."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """The BatchNorm layers of any dimension that keep running statistics."""
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.running_mean is not None]


def mixes_rows(model: nn.Module) -> bool:
    """Whether some BatchNorm layer keeps no statistics, and so uses the batch's even in eval mode."""
    return any(isinstance(m, _BatchNorm) and m.running_mean is None for m in model.modules())


@contextmanager
def modes_restored(model: nn.Module) -> Iterator[None]:
    """Put back the layers' modes, BatchNorm's settings, and the parameters' `requires_grad` and gradients."""
    modes = [(module, module.training) for module in model.modules()]
    norms = [(norm, norm.momentum, norm.track_running_stats) for norm in batch_norms(model)]
    parameters = [(p, p.requires_grad, p.grad) for p in model.parameters()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
        for norm, momentum, tracking in norms:
            norm.momentum, norm.track_running_stats = momentum, tracking
        for parameter, trained, gradient in parameters:
            parameter.requires_grad_(trained)
            parameter.grad = gradient
