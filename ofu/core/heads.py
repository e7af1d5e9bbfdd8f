"""Linear heads that are fitted to a stream's own clusters, with no labels.

Each starts from the network's own predictions, so one fit cannot feed the next.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ofu.core import graph, runs

AXES = 64
"""The heads see the features along this many principal axes."""
LEAST_ROWS, ROWS_A_CLASS = 16, 3
"""Fewer rows say nothing of the clusters."""
MOST_CLASSES = 1000
NAMES = (
    "calibrated",
    "uncalibrated",
    "discriminant",
    "debiased discriminant",
    "balanced discriminant",
)
FITTED = 3
"""The last so many of `NAMES` look at the features."""


def softmax(scores: Tensor) -> Tensor:
    """Over the last axis. For a few classes, torch's own kernel takes several times as long."""
    weights = (scores - scores.amax(-1, keepdim=True)).clamp_min(-60).exp()
    return weights / weights.sum(-1, keepdim=True)


def balancing(probabilities: Tensor, prior: Tensor, steps: int) -> Tensor:
    """(K,): offsets to the scores, from Sinkhorn's steps toward a mean prediction of `prior`.

    A shift of the inputs favours some classes, but so does a true change of the mix. The first step turns
    the unsure predictions, which is where a bias lies, and further ones turn the sure ones too.
    """
    factors, slack = torch.ones_like(prior), 0.05 + len(prior) / len(probabilities) / 4
    for _ in range(steps):
        mean = factors * ((probabilities @ factors).reciprocal() @ probabilities) / len(probabilities)
        factors = factors * (1 + slack) / (mean / prior + slack)
    return factors.log()


class Clusters(NamedTuple):
    """Some rows, whitened under a shrunk covariance, and the graph of their nearest neighbours."""

    centre: Tensor
    whitening: Tensor
    whitened: Tensor
    graph: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "Clusters":
        axes, (count, width) = graph.principal_axes(features, AXES), features.shape
        points = (features - axes.centre) @ axes.directions
        # The covariance is shrunk by the mean variance of a feature, and by more if the rows are few.
        ridge = axes.total / min(width, 4 * AXES) * (1 + points.shape[1] / count / 4)
        scales = (axes.variances + ridge).rsqrt()
        # Half-way to white, so that neither the largest directions nor the noise choose the neighbours.
        return cls(
            axes.centre, axes.directions * scales, points * scales, graph.nearest(points * scales.sqrt())
        )

    def discriminants(self, starts: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Linear discriminant analysis on each set of scores, once they are propagated over the graph.

        The results, (H, K, A) and (H, K), turn the whitened rows into scores. Each class gets one extra row
        at the centre. Its share is that of the start: with any other, a stream of one class would be cut up.
        """
        labels = softmax(torch.stack(starts, 1))
        shares = labels.mean(0) + 0.01 / labels.shape[2]
        labels = graph.propagate(labels.flatten(1), self.graph).view_as(labels).clamp_min(1e-4) ** 3
        labels = (labels / labels.sum(2, keepdim=True)).permute(1, 2, 0)
        sizes = labels.sum(2, keepdim=True) + 1
        means = labels @ self.whitened / sizes
        between = means * (sizes / len(self.whitened)).sqrt()
        matrices = torch.linalg.solve_ex(torch.eye(means.shape[2]) - between.mT @ between, means.mT).result.mT
        return matrices, shares.log() - (matrices * means).sum(2) / 2

    def scores(self, matrices: Tensor, offsets: Tensor) -> Tensor:
        """(H, N, K), of these rows."""
        return self.whitened @ matrices.mT + offsets[:, None]

    def disagreement(self, scores: Tensor) -> float:
        """How often a row and a neighbour are given different classes."""
        predicted = scores.argmax(1)
        return float((predicted[self.graph] != predicted[:, None]).float().mean())


class Heads(NamedTuple):
    """Head h turns calibrated scores s and features f into own[h] s + matrices[h] f + offsets[h]."""

    own: Tensor
    matrices: Tensor
    offsets: Tensor

    def __call__(self, features: Tensor, scores: Tensor) -> Tensor:
        """(H, N, K)"""
        return self.own[:, None, None] * scores + features @ self.matrices.mT + self.offsets[:, None]


class Structure(NamedTuple):
    """What the graph and the order of the rows show."""

    disagreement: float = 0.25
    fitted_disagreement: float = 0.25
    """The same under a discriminant that was started from balanced scores."""
    together: float = 0.0
    """The share of neighbours that are also near in time, beyond chance."""
    persistence: float = 0.0


def fit_heads(
    features: Tensor, scores: Tensor, prior: Tensor, bias: Tensor, wanted: bool
) -> tuple[Heads, Structure]:
    """The heads of `NAMES`. Those that are not `wanted`, or have too few rows, equal the first.

    `bias` is the calibration's.
    """
    count, classes = scores.shape
    own, matrices = torch.ones(len(NAMES)), torch.zeros(len(NAMES), classes, features.shape[1])
    offsets = torch.zeros(len(NAMES), classes).index_copy_(0, torch.tensor([1]), -bias[None])
    if count < ROWS_A_CLASS * classes or classes > MOST_CLASSES:
        return Heads(own, matrices, offsets), Structure()
    clusters, probabilities = Clusters.of(features), softmax(scores)
    debiased, balanced = (balancing(probabilities, prior, steps) for steps in (1, 6))
    matrix, offset = clusters.discriminants([scores, scores + debiased, scores + balanced])
    first = clusters.scores(matrix[2:], offset[2:])[0]
    # Balanced scores are the furthest from the clusters, so their discriminant is fitted a second time.
    matrix[2:], offset[2:] = clusters.discriminants([first])
    if wanted:
        own[-FITTED:], matrices[-FITTED:] = 0, matrix @ clusters.whitening.T
        offsets[-FITTED:] = offset - matrices[-FITTED:] @ clusters.centre
    near = float(((clusters.graph - torch.arange(count)[:, None]).abs() <= 16).float().mean())
    structure = Structure(
        clusters.disagreement(scores),
        clusters.disagreement(first),
        max(0, near - 32 / count),
        runs.persistence(features, scores),
    )
    return Heads(own, matrices, offsets), structure
