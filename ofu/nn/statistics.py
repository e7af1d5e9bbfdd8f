"""Changing which statistics a model's BatchNorm layers normalise by, without replacing the layers."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@dataclass(frozen=True)
class Rule:
    """How a BatchNorm layer finds its statistics. The default is the layer's own way."""

    batch: bool = False
    """Take them from the batch, in eval mode too."""
    momentum: float = 0.0
    """With `batch`, how far the running statistics move toward the batch's."""
    alpha: float | None = None
    """IABN: move them toward each sample's own, where those lie more than `alpha` standard errors away."""

    def batch_norm(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """What stands in for `F.batch_norm`."""
        if self.batch:
            training, momentum = True, self.momentum
        positions = math.prod(x.shape[2:])
        if running_mean is not None and len(x) * positions < 2:
            training = False  # One value a channel has no variance.
        if training and not momentum:
            running_mean = running_var = None
        if self.alpha is None or positions < 2:
            return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)

        own_mean, own_var = instance_moments(x)
        mean, var = running_mean, running_var
        if training:
            mean, var = _pooled(own_mean, own_var, positions)
            for running, now in ((running_mean, mean), (running_var, var)):
                if running is not None:
                    running.lerp_(now.detach().to(running.dtype), momentum)
        assert mean is not None and var is not None
        spread = var.to(own_var.dtype) + eps
        mean = _within(mean, own_mean, self.alpha * (spread / positions).sqrt())
        var = _within(var, own_var, self.alpha * math.sqrt(2 / (positions - 1)) * spread)
        scale = (var + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        return _affine(x, scale, shift).to(x.dtype)


def _affine(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """x · scale + shift, the last two of shape (B, C)."""
    shape = (*scale.shape, *[1] * (x.ndim - 2))
    scale, shift = scale.view(shape), shift.view(shape)
    # addcmul saves a pass, but its backward adds one, and a CPU vectorises it only with the channels last.
    if torch.is_grad_enabled() or (x.is_cpu and x.stride(1) != 1):
        return (x * scale).add_(shift)
    return torch.addcmul(shift, x, scale)


def _within(reference: Tensor, own: Tensor, reach: Tensor) -> Tensor:
    """reference + softshrink(own − reference; reach), which lies between the two."""
    return own - (own - reference).clamp(-reach, reach)


def _pooled(means: Tensor, variances: Tensor, positions: int) -> tuple[Tensor, Tensor]:
    """The batch's mean and unbiased variance from its samples', which saves a pass over the maps."""
    mean = means.mean(0)
    squares = (positions - 1) * variances + positions * (means - mean).square()
    return mean, squares.sum(0) / (len(means) * positions - 1)


def instance_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and unbiased variance over positions, each (B, C), in float32 or better."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    moments: Callable[..., tuple[Tensor, Tensor]] = _Moments.apply if x.requires_grad else _Moments.forward
    return moments(x)


class _Moments(torch.autograd.Function):
    """`torch.var_mean` is several times slower on a CPU, and its backward makes more passes over the maps."""

    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        dimensions = list(range(2, x.ndim))
        mean = x.mean(dimensions, keepdim=True)
        return mean.flatten(1), (x - mean).square_().sum(dimensions) / (math.prod(x.shape[2:]) - 1)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(inputs[0], output[0])

    @staticmethod
    def backward(ctx: Any, to_mean: Tensor, to_var: Tensor) -> Tensor:
        x, mean = ctx.saved_tensors
        positions = math.prod(x.shape[2:])
        slope = to_var * (2 / (positions - 1))
        return _affine(x, slope, to_mean / positions - slope * mean)


class _Intercept(TorchFunctionMode):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.rule = rule

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self.rule.batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


_active_rules: ContextVar[dict[nn.Module, Rule]] = ContextVar("normalisation rules")
_EDITING = threading.Lock()


@dataclass(eq=False)
class ForwardWithRule:
    """A layer's `forward` under the rule that this thread has chosen for it, or else under its own `rule`.

    The class's own `forward` still runs, so a subclass keeps its activation.
    """

    layer: nn.Module
    rule: Rule | None
    users: int = 0
    """The blocks that are using it, if it is to be taken off after the last."""
    replaced: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        rule = _active_rules.get({}).get(self.layer, self.rule)
        if rule is None and self.replaced is not None:
            return self.replaced(*arguments, **keywords)
        with nullcontext() if rule is None else _Intercept(rule):
            return type(self.layer).forward(self.layer, *arguments, **keywords)


def own_rule(layer: nn.Module) -> Rule:
    forward = vars(layer).get("forward")
    return (forward.rule if isinstance(forward, ForwardWithRule) else None) or Rule()


def rule_for(layer: nn.Module, rule: Rule) -> Rule:
    """A layer that was trained as IABN stays IABN under any rule."""
    alpha = own_rule(layer).alpha
    return replace(rule, alpha=alpha) if rule.alpha is None and alpha is not None else rule


@contextmanager
def accepting_rules(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Prepare BatchNorm layers for `using_rule`, which then need not edit them. Blocks may overlap."""
    with _EDITING:
        for layer in layers:
            if not isinstance(forward := vars(layer).get("forward"), ForwardWithRule):
                forward = vars(layer)["forward"] = ForwardWithRule(layer, None, replaced=forward)
            forward.users += 1
    try:
        yield
    finally:
        with _EDITING:
            for layer in layers:
                forward = vars(layer)["forward"]
                forward.users -= 1
                if not forward.users and forward.rule is None:
                    del vars(layer)["forward"]
                    if forward.replaced is not None:
                        vars(layer)["forward"] = forward.replaced


@contextmanager
def using_rule(layers: Sequence[nn.Module], rule: Rule) -> Iterator[None]:
    """Make BatchNorm layers normalise by `rule` for a block, in this thread alone."""
    token = _active_rules.set(_active_rules.get({}) | {layer: rule_for(layer, rule) for layer in layers})
    try:
        with accepting_rules(layers):
            yield
    finally:
        _active_rules.reset(token)
