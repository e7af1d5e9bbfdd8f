"""How badly a stream's scores fit label shift alone, which is how much of an estimated shift may be false."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ofu.methods.auto.moments import Tally

COLUMNS = 64
"""With more classes than this, only some of the scores are watched."""


def _describe(scores: Tensor) -> Tensor:
    """(N, 1 + D): the top probability, then the centred scores."""
    centred = scores - scores.mean(1, keepdim=True)
    stride = math.ceil(scores.shape[1] / COLUMNS)
    return torch.cat([scores.softmax(1).amax(1, keepdim=True), centred[:, ::stride]], 1)


class Expected(NamedTuple):
    """What calibrated scores look like on source data."""

    means: Tensor
    """(K, 1 + D), by class."""
    deviations: Tensor
    counts: Tensor
    gap: Tensor
    """How much less confident the model expects to be when it is wrong."""

    @classmethod
    def fit(cls, scores: Tensor, labels: Tensor) -> "Expected":
        rows, tally = _describe(scores), Tally(scores.shape[1])
        tally.add(rows, labels)
        means, within, _ = tally.result()
        top, counts = rows[:, 0], labels.bincount(minlength=scores.shape[1]).clamp_min(1).float()
        means[:, 0] = (means[:, 0] * counts + 5 * top.mean()) / (counts + 5)
        gap = top.mean() - top @ (1 - top) / (1 - top).sum().clamp_min(1e-12)
        return cls(means, within.sqrt() + 1e-4, counts, gap.clamp(0.05, 1))

    def residual(self, scores: Tensor, posterior: Tensor) -> Tensor:
        """The batch's mean departure, in deviations, from what source images of these classes would show.

        Given the posterior under the stream's true marginal, label shift leaves its expectation at zero.
        """
        return (_describe(scores).mean(0) - posterior.mean(0) @ self.means) / self.deviations

    def judge(self, residual: Tensor, images: int, marginal: Tensor) -> tuple[Tensor, Tensor]:
        """From the mean residual of some images: the share of them degraded, and the shift that may be false.

        The first comes from lost confidence. The second, a total variation, adds the other scores' misfit and
        the calibration's own error. Whatever chance explains counts for nothing.
        """
        chance = 1 / images + marginal.float().square() @ self.counts.reciprocal()
        degraded = (-residual[0] - chance.sqrt()).clamp_min(0) * self.deviations[0] / self.gap
        excess = residual[1:].square().mean() - chance * (1 + 2 / (len(residual) - 2))
        return degraded, degraded + 3.2 * excess.clamp_min(0).sqrt() + 0.6 * self.counts.mean().rsqrt()
