"""Maximum-likelihood label shift: Saerens, Latinne and Decaestecker's EM, over a sliding window."""

import torch
from torch import Tensor

from ofu.errors import check_number
from ofu.maths.estimator import Estimator, Evidence


def maximum_likelihood(ratios: Tensor, marginal: Tensor, iterations: int) -> Tensor:
    """EM steps from `marginal` toward the q that maximises Σ_i ln Σ_k q_k ratios[i, k]."""
    for _ in range(iterations):
        marginal = marginal * ((ratios @ marginal).reciprocal() @ ratios) / len(ratios)
    return marginal


class MLLS(Estimator):
    """The likeliest marginal of the last `images` images, by `iterations` steps of EM after each batch."""

    uses_confusion = False
    ratios: Tensor

    def __init__(self, images: int = 1000, iterations: int = 20) -> None:
        super().__init__()
        check_number("images", images, 1, 1_000_000, whole=True)
        check_number("iterations", iterations, 1, 10_000, whole=True)
        self.images, self.iterations = images, iterations

    def start(self, source_prior: Tensor, horizon: int) -> None:
        super().start(source_prior, horizon)
        self.register_buffer("ratios", source_prior.new_zeros(0, len(source_prior)))

    def update(self, evidence: Evidence) -> None:
        self.ratios = torch.cat([self.ratios, evidence.probabilities / self.source_prior])[-self.images :]
        # EM multiplies, so a class that has reached zero could never return to a purely warm start.
        start = self.marginal.lerp(self.source_prior, 0.01)
        self.marginal = maximum_likelihood(self.ratios, start, self.iterations)
