"""BatchNorm statistics that follow the stream slowly: RoTTA's moving average, and TRIBE's class balance."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from ofu.nn.statistics import Rule


@dataclass(frozen=True)
class _Tracking(Rule):
    """Normalises by statistics that `follow` first updates from the batch."""

    def follow(self, values: Tensor, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance to use, given a layer's input as (B, C, positions) and its own statistics."""
        raise NotImplementedError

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
        assert running_mean is not None and running_var is not None
        values = x.reshape(*x.shape[:2], -1).to(torch.promote_types(x.dtype, torch.float32))
        mean, var = self.follow(values, running_mean, running_var)
        if self.alpha is not None and values.shape[2] > 1:
            return Rule(alpha=self.alpha).batch_norm(x, mean, var, weight, bias, eps=eps)
        # Written out, since F.batch_norm passes no gradient to statistics that it is given.
        scale = (var + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - mean * scale
        shape = (-1, *[1] * (x.ndim - 2))
        return (x * scale.view(shape) + shift.view(shape)).to(x.dtype)


def store(target: Tensor, value: Tensor) -> None:
    """Copy the finite entries. One overflowing image must not spoil a statistic for good."""
    value = value.detach().to(target.dtype)
    target.copy_(torch.where(value.isfinite(), value, target))


@dataclass(frozen=True)
class MovingAverage(_Tracking):
    """Moves the layer's own statistics toward the batch's by `momentum`, with gradients through the batch."""

    def follow(self, values: Tensor, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        batch_mean = values.mean((0, 2))
        batch_var = (values - batch_mean[:, None]).square().mean((0, 2))
        new_mean = (1 - self.momentum) * mean + self.momentum * batch_mean
        new_var = (1 - self.momentum) * var + self.momentum * batch_var
        store(mean, new_mean)
        store(var, new_var)
        return new_mean, new_var


def pooled(statistics: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of an equal mix of the classes, from their own as (2, K, C)."""
    means, variances = statistics
    return means.mean(0), variances.mean(0) + means.var(0)


@dataclass(frozen=True, kw_only=True)
class ClassBalanced(_Tracking):
    """Keeps one layer's statistics for each class, and normalises as if the classes were equally common.

    An image moves its class's statistics by `momentum`. The share `sharing` of that goes to all classes.
    """

    statistics: Tensor = field(compare=False)
    """(2, K, C): the means and the variances, which are updated in place."""
    labels: Tensor = field(compare=False)
    sharing: float

    def follow(self, values: Tensor, mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor]:
        if len(values) == len(self.labels):  # Otherwise this layer's rows are not images, and have no class.
            store(self.statistics, self._updated(values.detach().to(self.statistics.dtype)))
        return pooled(self.statistics)

    def _updated(self, values: Tensor) -> Tensor:
        means, variances = self.statistics
        with torch.autocast(values.device.type, enabled=False):
            members = (self.labels == torch.arange(len(means), device=values.device)[:, None]).to(
                values.dtype
            )
            deviations = values - means[self.labels, :, None]
            counts = members.sum(1, keepdim=True)
            rates = counts.reciprocal().clamp_max(self.momentum)
            moves = rates * (members @ deviations.mean(2))
            gains = rates * (members @ deviations.square().mean(2)) - moves.square()

        def shared(change: Tensor) -> Tensor:
            """Absent classes have no change, so this is the mean over those present."""
            return self.sharing * change.sum(0) / counts.count_nonzero()

        means = means + (1 - self.sharing) * moves + shared(moves)
        variances = variances + (1 - self.sharing) * (gains - rates * counts * variances)
        variances = variances + shared(gains) - shared(rates * counts) * variances
        return torch.stack([means, variances.clamp_min(0)])
