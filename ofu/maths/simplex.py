"""Probability vectors: projection, entropy and divergence."""

import torch
from torch import Tensor


def project(v: Tensor, floor: float = 0.0) -> Tensor:
    """The nearest point, in Euclidean distance, that sums to 1 with no entry under `floor`.

    It is max(v − θ, floor) for one threshold θ, the largest of the candidates from the sorted entries.
    """
    if floor:
        return _above_threshold(v - floor, 1 - v.shape[-1] * floor) + floor
    return _above_threshold(v, 1)


def _above_threshold(v: Tensor, total: float) -> Tensor:
    ranks = torch.arange(1, v.shape[-1] + 1, dtype=v.dtype, device=v.device)
    candidates = (v.sort(descending=True).values.cumsum(-1) - total) / ranks
    return (v - candidates.amax(-1, keepdim=True)).clamp_min(0)


def clip(v: Tensor) -> Tensor:
    """Clamp at zero and renormalise."""
    v = v.clamp_min(0)
    return v / v.sum(-1, keepdim=True).clamp_min(1e-30)


def safe_log(p: Tensor) -> Tensor:
    """A logarithm that stays finite at zero, in float32 too."""
    return p.clamp_min(1e-30).log()


def entropy(logits: Tensor) -> Tensor:
    """−Σ p ln p of each row's softmax."""
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def total_variation(p: Tensor, q: Tensor) -> Tensor:
    return (p - q).abs().sum(-1) / 2


def kl_divergence(p: Tensor, q: Tensor) -> Tensor:
    """KL(p ‖ q), with q held above 1e-6 so that one missed class does not make it infinite."""
    return (torch.xlogy(p, p) - p * q.clamp_min(1e-6).log()).sum(-1)
