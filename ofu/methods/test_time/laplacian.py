"""Laplacian-regularised assignments: LAME's output, and the estimate of ODS's tracker."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.errors import check_choice, check_number


@dataclass(frozen=True)
class Laplacian:
    """Pulls each prediction toward those of the batch's similar images.

    Seeks the Z that minimises Σ_i [KL(z_i ‖ p_i) − Σ_j s_ij z_i·z_j], by Z ← softmax(log P + S Z) from Z = P.
    S joins each image to its nearest `neighbours` on the unit sphere ("knn"), or is a Gaussian kernel as wide
    as the mean distance to the last of them ("rbf"). `symmetric` averages S with its transpose.
    """

    neighbours: int = 5
    affinity: str = "knn"
    symmetric: bool = False
    iterations: int = 100

    def __post_init__(self) -> None:
        check_number("neighbours", self.neighbours, whole=True)
        check_choice("affinity", self.affinity, ("knn", "rbf"))
        check_number("iterations", self.iterations, 1, whole=True)

    def __call__(self, logits: Tensor, features: Tensor) -> Tensor:
        """log Z."""
        return assign(logits, self.graph(features), self.iterations)

    def graph(self, features: Tensor) -> Tensor:
        """S, (B, B), with a zero diagonal."""
        unit = F.normalize(features.flatten(1), dim=1)
        distance = (2 - 2 * unit @ unit.T).clamp_min(0).fill_diagonal_(torch.inf)  # squared
        nearest = distance.topk(min(self.neighbours, len(unit) - 1), largest=False)
        if self.affinity == "rbf" and nearest.values.numel():
            width = nearest.values[:, -1].sqrt().mean().clamp_min(1e-6)
            return (-distance / (2 * width**2)).exp()
        graph = torch.zeros_like(distance).scatter_(1, nearest.indices, 1.0)
        return (graph + graph.T) / 2 if self.symmetric else graph


def assign(logits: Tensor, graph: Tensor, iterations: int) -> Tensor:
    """log Z after at most `iterations` of Z ← softmax(log P + S Z)."""
    # Classes along the rows: a softmax over a short last dimension is not vectorised on a CPU.
    scores = log_p = logits.log_softmax(1).T.contiguous()
    for done in range(1, iterations + 1):
        previous, scores = scores, torch.addmm(log_p, scores.softmax(0), graph.T)
        # On a GPU, waiting for the answer would cost more than the remaining iterations.
        if done % 10 == 0 and scores.is_cpu and (scores - previous).abs().max() < 1e-5:
            break
    return scores.T.log_softmax(1)
