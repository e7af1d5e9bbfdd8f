"""Fitting linear heads. A head is one (K, D + 1) matrix whose last column is the bias."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ofu.maths.calibration import minimise


def with_ones(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=1.0)


def logistic_refit(features: Tensor, labels: Tensor, start: Tensor, l2: float, steps: int = 50) -> Tensor:
    """Minimise mean cross-entropy + l2/2 ‖W‖², from `start`. A class with no example keeps its row."""
    if not (present := labels.bincount(minlength=len(start)) > 0).all():
        fitted = logistic_refit(features, (present.cumsum(0) - 1)[labels], start[present], l2, steps)
        return start.index_put((present,), fitted)
    # Features are strongly correlated, which slows L-BFGS. It works in coordinates that undo that.
    curvature = (features.T @ features).double() / (4 * len(start) * len(features))
    curvature.diagonal().add_(l2 + 1e-5 * curvature.diagonal().mean())
    basis = torch.linalg.inv_ex(torch.linalg.cholesky_ex(curvature).L).inverse.to(start.dtype)
    move = torch.zeros_like(start, requires_grad=True)

    def loss() -> Tensor:
        head = start + move @ basis
        return F.cross_entropy(features @ head.T, labels) + l2 / 2 * head.square().sum()

    minimise(loss, [move], steps)
    return start + move.detach() @ basis


def ridge_refit(features: Tensor, targets: Tensor, centre: Tensor, shrinkage: float) -> Tensor:
    """Minimise mean ‖W φ − target‖² + λ ‖W − centre‖², with λ = `shrinkage` × φ's mean square entry."""
    features, centre64 = features.double(), centre.double()
    gram = features.T @ features / len(features)
    gram.diagonal().add_(shrinkage * gram.diagonal().mean())
    residual = features.T @ (targets - features @ centre64.T) / len(features)
    factor, _ = torch.linalg.cholesky_ex(gram)
    return (centre64 + torch.cholesky_solve(residual, factor).T).to(centre.dtype)


def gradient_bound(head: Tensor, features: Tensor, labels: Tensor) -> Tensor:
    """The largest norm, over single examples, of the cross-entropy's gradient in the head."""
    miss = (features @ head.T).softmax(1) - F.one_hot(labels, len(head))
    # A model that is right on every example would give no bound at all, and so an endless step.
    return (miss.norm(dim=1) * features.norm(dim=1)).max().maximum(features.norm(dim=1).mean() / 2)


class HeadLearners(nn.Module):
    """Heads that descend one weighted risk at different rates, mixed by exponential weights.

    One learner is UOGD and several are ATLAS. Each is projected onto the Frobenius ball of `radius`.
    """

    heads: Tensor
    rates: Tensor
    radius: Tensor
    risks: Tensor

    def __init__(self, head: Tensor, rates: Tensor, radius: Tensor, horizon: int) -> None:
        super().__init__()
        self.register_buffer("heads", head.repeat(len(rates), 1, 1))
        self.register_buffer("rates", rates.view(-1, 1, 1).to(head))
        self.register_buffer("radius", radius)
        self.register_buffer("risks", head.new_zeros(len(rates), dtype=torch.float64))
        self.meta_rate = 2 * math.sqrt(math.log(len(rates)) / horizon)

    def mixture(self) -> Tensor:
        return torch.tensordot((-self.meta_rate * self.risks).softmax(0).to(self.heads.dtype), self.heads, 1)

    def update(self, features: Tensor, labels: Tensor, weights: Tensor, fixed: Tensor | None = None) -> None:
        """Score each learner on Σ_i weights_i × cross-entropy_i, then step them all.

        The classes in the mask `fixed` have no examples, which would only ever push them down. They stay out.
        """
        # Examples lie along the last axis, where the softmax over few classes vectorises.
        scores = self.heads @ features.T
        log_p = (scores if fixed is None else scores.masked_fill(fixed[:, None], -torch.inf)).log_softmax(1)
        label = labels.expand(len(self.heads), 1, -1)
        self.risks -= log_p.gather(1, label)[:, 0] @ weights
        miss = (log_p.exp_() * weights).scatter_add_(1, label, -weights.expand_as(label))
        moved = self.heads - self.rates * (miss @ features)
        free = moved if fixed is None else moved.masked_fill(fixed[:, None], 0)
        projected = moved * (self.radius / free.norm(dim=(1, 2), keepdim=True)).clamp_max(1)
        self.heads = projected if fixed is None else torch.where(fixed[:, None], self.heads, projected)
