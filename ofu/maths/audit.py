"""Symptoms of a collapsed method, from two sets of logits for the same images. Each is an alarm above 1.

None looks at how concentrated the predictions are by themselves: a stream may truly hold one class.
"""

import torch
from torch import Tensor

LEAST_SPREAD = 0.05
MOST_OVERTURNED = 0.4


def _shares(logits: Tensor) -> Tensor:
    labels = logits.argmax(1)
    return torch.zeros_like(logits[0]).index_add_(0, labels, logits.new_ones(len(labels))) / len(labels)


def flatness(logits: Tensor, reference: Tensor) -> Tensor:
    """How much less the logits vary from image to image than the reference's do."""
    own, usual = ((z - z.mean(1, keepdim=True)).std(0).norm() for z in (logits, reference))
    # Copies of one image differ only by rounding, on both sides.
    return LEAST_SPREAD * usual / (own + 1e-4 * reference[0].norm() + 1e-12)


def unlearning(logits: Tensor, reference: Tensor) -> Tensor:
    """The share of the reference's surer predictions that are overturned, where variety has been lost too.

    Learning that repairs a shift overturns predictions as well, but it frees them from the few classes that
    the shift had favoured.
    """
    best = reference.topk(2).values
    surer = (best[:, 0] - best[:, 1]).argsort(descending=True)[: len(reference) // 2]
    overturned = (logits.argmax(1) != reference.argmax(1))[surer].float().mean()
    narrower = _shares(logits).square().sum() >= _shares(reference).square().sum()
    return overturned * narrower / MOST_OVERTURNED


def overruling(logits: Tensor, raw: Tensor) -> Tensor:
    """The share of images moved into one class, beyond what the network's own votes for it could justify."""
    final, votes = _shares(logits), _shares(raw)
    return ((final - votes) * (votes < votes.max() / 3)).max() / 0.7
