"""ROGD: online gradient descent on the weights of a reweighted classifier."""

import math

import torch
from torch import Tensor

from ofu.errors import check_choice, check_number
from ofu.maths.estimator import Estimator, Evidence
from ofu.maths.simplex import project

STENCIL = ((1, 3 / 4), (2, -3 / 20), (3, 1 / 60))
"""Central differences over three steps each way."""


def surrogate_gradient(p: Tensor, ratios: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """∇_p of Σ_i weights_i (1 − g_i), where g_i = ratios[i, y_i] p[y_i] / (ratios_i · p)."""
    total = ratios @ p
    own = weights * ratios.gather(1, labels[:, None])[:, 0] / total
    return (own * p[labels] / total) @ ratios - torch.zeros_like(p).index_add_(0, labels, own)


def difference_gradient(p: Tensor, ratios: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Central differences of the weighted 0-1 error. Moving p_j changes only column j, so this is O(N K)."""
    step = 0.1 / len(p)
    scores, label = ratios * p, labels[:, None]
    own, own_ratio = scores.gather(1, label), ratios.gather(1, label)
    (first, second), rival = (t.split(1, 1) for t in scores.scatter(1, label, -math.inf).topk(2))
    # With column j set aside, does the true class beat every other?
    beats_rest = (own > first).expand_as(scores).scatter(1, rival[0], own > second)
    margin = own - scores

    def accuracy(delta: float) -> Tensor:
        right = beats_rest & (margin > delta * ratios)
        return weights @ right.scatter_(1, label, own + delta * own_ratio > first).to(weights.dtype)

    return torch.stack([c * (accuracy(-m * step) - accuracy(m * step)) for m, c in STENCIL]).sum(0) / step


GRADIENTS = {"surrogate": surrogate_gradient, "differences": difference_gradient}


class ROGD(Estimator):
    """p ← Π(p − η ∇ Σ_k s_k e_k(p)), e_k being the held-out error on class k of the model reweighted by p.

    η is `lr`, or else √(2 / horizon) / `lipschitz`, a bound to which longer gradients are cut. No class
    falls under 0.1/K.
    """

    uses_examples = True
    of_the_model = ("ratios", "labels", "counts")
    ratios: Tensor
    labels: Tensor
    counts: Tensor

    def __init__(self, lr: float | None = None, lipschitz: float = 0.7, gradient: str = "surrogate") -> None:
        super().__init__()
        check_choice("gradient", gradient, GRADIENTS)
        check_number("lipschitz", lipschitz, above=True)
        if lr is not None:
            check_number("lr", lr)
        self.lr, self.lipschitz, self.gradient = lr, lipschitz, GRADIENTS[gradient]

    def start(self, source_prior: Tensor, horizon: int) -> None:
        super().start(source_prior, horizon)
        self.rate = math.sqrt(2 / horizon) / self.lipschitz if self.lr is None else self.lr

    def fit(self, probabilities: Tensor, labels: Tensor) -> None:
        self.register_buffer("ratios", (probabilities / self.source_prior).float())
        self.register_buffer("labels", labels)
        self.register_buffer("counts", labels.bincount(minlength=len(self.source_prior)))

    def update(self, evidence: Evidence) -> None:
        weights = (evidence.estimate / self.counts).float()[self.labels]
        gradient = self.gradient(self.marginal.float(), self.ratios, self.labels, weights)
        # Only the part along the simplex moves p, so only that counts toward the bound.
        gradient = gradient * (self.lipschitz / (gradient - gradient.mean()).norm()).clamp_max(1)
        self.marginal = project(self.marginal - self.rate * gradient, floor=0.1 / len(gradient))
