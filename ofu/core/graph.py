"""The structure of a set of features: their main directions, and which rows lie close together."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.seeding import generator

NEIGHBOURS = 10
SPREAD, ROUNDS = 0.85, 3
"""Label propagation: the share of a row's label that comes from its neighbours, and the iterations."""


class Axes(NamedTuple):
    """Principal axes, in the order of rising variance."""

    centre: Tensor
    directions: Tensor
    """(D, A), orthonormal."""
    variances: Tensor
    total: Tensor
    """The variance along all D directions together."""


def principal_axes(features: Tensor, count: int) -> Axes:
    """By subspace iteration (Halko et al., https://arxiv.org/abs/0909.4061).

    Classes differ along a few such directions. Over all of many features, noise makes any two rows unlike.
    """
    centre, width = features.mean(0), features.shape[1]
    scale = (features - centre).abs().max().clamp_min(1e-12)
    centred, basis = (features - centre) / scale, torch.eye(width)
    if width > count:
        basis = torch.randn(width, count, generator=generator("axes"))
        for _ in range(2):
            basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    projected = centred @ basis
    variances, turn = torch.linalg.eigh(projected.T @ projected / len(centred))
    total = centred.square().sum() / len(centred) + 1e-6
    return Axes(centre, basis @ turn, variances.clamp_min(0) * scale**2, total * scale**2)


def within_classes(values: Tensor, predicted: Tensor) -> Tensor:
    """Each row, less the mean of the rows that were given its class."""
    _, group, sizes = predicted.unique(return_inverse=True, return_counts=True)
    means = values.new_zeros(len(sizes), values.shape[1]).index_add_(0, group, values) / sizes[:, None]
    return values - means[group]


def nearest(points: Tensor, most: int = NEIGHBOURS) -> Tensor:
    """(N, k): each row's nearest others, by the cosine about their mean. A small sample gets fewer."""
    units = F.normalize(points - points.mean(0), dim=1)
    count = min(most, max(2, len(units) // 16), len(units))
    return (units @ units.T).fill_diagonal_(-2).topk(count, sorted=False).indices


def neighbours_mean(values: Tensor, graph: Tensor) -> Tensor:
    return F.embedding_bag(graph, values, mode="mean")


def propagate(labels: Tensor, graph: Tensor) -> Tensor:
    """Label propagation (Zhou et al., https://papers.nips.cc/paper/2506) of the columns of `labels`."""
    spread = labels
    for _ in range(ROUNDS):
        spread = labels.lerp(neighbours_mean(spread, graph), SPREAD)
    return spread
