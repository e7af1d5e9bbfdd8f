"""Black-box shift estimation: a batch's class mix from its mean prediction."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

LEAST_SINGULAR_VALUE = 0.05
"""Below this, inverting a direction of the confusion matrix mostly amplifies noise."""


def summarise(probabilities: Tensor, hard: bool) -> Tensor:
    """φ: the probabilities themselves, or the one-hot of their largest."""
    if not hard:
        return probabilities
    return F.one_hot(probabilities.argmax(1), probabilities.shape[1]).to(probabilities.dtype)


def confusion_matrix(phi: Tensor, labels: Tensor) -> Tensor:
    """M[i, k] = E[φ_i | y = k]. A class with no example is taken to be recognised without fail."""
    classes = phi.shape[1]
    totals = phi.new_zeros(classes, classes).index_add_(0, labels, phi)
    counts = labels.bincount(minlength=classes)
    totals.diagonal().add_(counts == 0)
    return totals.div_(counts.clamp_min(1)[:, None]).T


class Inverse(NamedTuple):
    """s = matrix · m + offset solves M s = m, and keeps the source marginal wherever M is blind."""

    matrix: Tensor
    offset: Tensor
    least: Tensor
    """The least singular value that was inverted."""
    blindness: Tensor
    """For each class, how much of it lies in the directions that were not inverted."""

    def __call__(self, mean: Tensor) -> Tensor:
        return torch.addmv(self.offset, self.matrix, mean)


def invert(confusion: Tensor, source_prior: Tensor) -> Inverse:
    u, sigma, vh = torch.linalg.svd(confusion.double())
    seen = sigma >= LEAST_SINGULAR_VALUE
    matrix = (vh.T * (seen / sigma.clamp_min(LEAST_SINGULAR_VALUE))) @ u.T
    blind = vh * ~seen[:, None]
    least = torch.where(seen, sigma, sigma[0]).min()
    return Inverse(matrix, blind.T @ (blind @ source_prior), least, blind.square().sum(0))
