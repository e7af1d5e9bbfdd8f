"""A linear head fitted to the stream's own clusters, from a bounded memory of features and no labels."""

from typing import NamedTuple

import torch
from torch import Tensor

from ofu.inputs.source import Embedded
from ofu.maths.calibration import Calibration
from ofu.methods.auto import neighbours
from ofu.methods.auto.neighbours import Rows

SPREAD, ROUNDS = 0.85, 8
"""Label propagation: the share of an image's label that comes from its neighbours, and the iterations."""
SHRINKAGE = 3.0
"""The multiple of the features' mean variance that is added to their covariance."""
RUINED = 0.86
"""Once a shift causes this share of the network's doubt, any skew of its predictions may be bias."""
IMAGES_A_CLASS = 3
"""The memory says nothing of the clusters until it holds this many images for each class."""


class StreamHead(NamedTuple):
    """It turns calibrated scores s and features f into (1 − weight) s + matrix f + offset."""

    weight: float
    matrix: Tensor
    offset: Tensor
    bias_share: float
    """The share of a lasting skew in its predictions that is put down to bias, and not to label shift."""

    def __call__(self, features: Tensor, scores: Tensor) -> Tensor:
        return (
            torch.addmm(self.offset, neighbours.folded(features), self.matrix.T) + (1 - self.weight) * scores
        )


def propagate(probabilities: Tensor, graph: Tensor) -> Tensor:
    """Label propagation (Zhou et al., https://papers.nips.cc/paper/2506), and then nearly hard labels."""
    spread = probabilities
    for _ in range(ROUNDS):
        spread = probabilities.lerp(neighbours.neighbours_mean(spread, graph), SPREAD)
    return (3 * spread.clamp_min(1e-12).log()).softmax(1)


def discriminant(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix and offset of linear discriminant analysis on soft labels: log p(f | k), up to a constant.

    Each class gets one extra example at the overall mean, so that a class with no others scores 0.
    """
    centre = features.mean(0)
    centred, counts = features - centre, labels.sum(0) + 1
    means = labels.T @ centred / counts[:, None]
    total = centred.T @ centred / len(centred)
    within = total - (means.T * counts / len(centred)) @ means
    within.diagonal().add_(SHRINKAGE * total.diagonal().mean() + 1e-30)
    matrix = torch.cholesky_solve(means.T, torch.linalg.cholesky_ex(within).L).T
    return matrix, -((centre + means / 2) * matrix).sum(1)


def study_head(val: Embedded, calibration: Calibration, prior: Tensor) -> list[float]:
    """The `unsureness` that a stream must exceed before a head is fitted to it.

    That is somewhat under these source images' own, if a head fitted to them without their labels does as
    well as the network's. Where classes overlap it does worse, and then only a real loss calls for one.
    """
    if len(val.labels) < 2:
        return [1.0, 1.0]
    features, scores = neighbours.folded(val.features), calibration(val.logits)
    graph = neighbours.nearest(features)
    matrix, offset = discriminant(features, propagate(scores.softmax(1), graph))
    own, fitted = (z.argmax(1) == val.labels for z in (scores, features @ matrix.T + offset + prior.log()))
    points_lost = 100 * (own.float() - fitted.float()).mean()
    return (neighbours.unsureness(scores, graph) * (0.6 + 0.2 * points_lost).clamp(0.7, 1)).tolist()


def _need(lost: float, doubt: float, disagreement: float) -> float:
    """From 0 to 1, given the share of the network's doubt that the shift has caused, and its `unsureness`.

    Neighbours can only add what the network's head does not know already. If they disagree much less often
    than it doubts, its doubt comes from classes that overlap, and no other head would do better. If they
    disagree often, it cuts through clusters, even if it did so on source images too.
    """
    ratio = disagreement / (doubt + 1e-9)
    cutting = min(1, (ratio - 0.6) / 0.3) * min(1, disagreement / 0.3)
    return max(0, lost * min(1, ratio / 0.9) ** 2, 0.8 * cutting)


def fit_head(
    rows: Rows,
    calibration: Calibration,
    prior: Tensor,
    at_source: list[float],
    skew: float,
    corrected: bool = False,
) -> StreamHead | None:
    """The head for these images, or None if the network's own does as well on them.

    The labels always start from the network's own predictions, so one fit cannot feed the next. The weight
    grows with the memory and with the `_need`, for which `at_source` is the usual unsureness. It falls
    when few classes are predicted, since the clusters then say little about the others.

    `skew` is the lasting total variation of the estimated mix from `prior`. If the images are `corrected`,
    most of the shift's bias is gone: the more the skew exceeds the network's doubt, the less of it can be
    bias, unless that doubt is itself far above the source's. If they are not, a skew that the doubt could
    explain is taken for bias, since following it would add to it.
    """
    features, scores = rows.features.float(), calibration(rows.logits.float())
    if (spare := len(scores) - IMAGES_A_CLASS * len(prior)) <= 0:
        return None
    graph = neighbours.nearest(features)
    doubts = neighbours.unsureness(scores, graph).tolist()
    usual = max(at_source[0] / (doubts[0] + 1e-9), sum(at_source) / (sum(doubts) + 1e-9))
    varied = min(1, float(neighbours.variety(scores.softmax(1))) / 0.6)
    if not (need := varied * _need(1 - usual, *doubts)) > 0:
        return None
    weight = need * spare / (len(scores) + 32)
    explained = max(doubts) / (skew + 1e-9)
    suspicion = min(1, max(explained, (1 - usual) / RUINED)) ** 4 if corrected else 1.0
    leeway = suspicion * min(1, 2 * max(doubts))
    offsets = (1 + suspicion) / 2 * neighbours.debias(scores, prior)
    # Propagation favours the classes that are predicted most, so its result is debiased again.
    spread = propagate((scores + offsets).softmax(1), graph).clamp_min(1e-12).log()
    matrix, offset = discriminant(features, (spread + leeway * neighbours.debias(spread, prior)).softmax(1))
    offset = weight * (offset + prior.log() + (1 - weight) * offsets)
    if not (matrix.sum() + offset.sum()).isfinite():
        return None
    bias_share = 0.8 * max(need, varied * (1 - usual)) * leeway
    if not corrected:
        bias_share = max(bias_share, varied * min(1, 0.8 * explained) ** 2)
    return StreamHead(weight, weight * matrix, offset, bias_share)
