"""Symptoms of a collapsed method, from two sets of logits for the same images. Each is an alarm above 1.

None looks at how concentrated the predictions are by themselves: a stream may truly hold one class.
"""

import torch
from torch import Tensor

LEAST_SPREAD = 0.05
MOST_OVERTURNED = 0.22


def _shares(logits: Tensor) -> Tensor:
    labels = logits.argmax(1)
    return torch.zeros_like(logits[0]).index_add_(0, labels, logits.new_ones(len(labels))) / len(labels)


def flatness(logits: Tensor, reference: Tensor) -> Tensor:
    """How much less the logits vary from image to image than the reference's do."""
    own, usual = ((z - z.mean(1, keepdim=True)).std(0).norm() for z in (logits, reference))
    # Copies of one image differ only by rounding, on both sides.
    return LEAST_SPREAD * usual / (own + 1e-4 * reference[0].norm() + 1e-12)


def unlearning(logits: Tensor, reference: Tensor, new: bool) -> Tensor:
    """How many predictions in the reference's surer half are overturned, where variety has been lost too.

    While the method is `new`, the other half counts too: sound learning is not so quick. Learning that
    repairs a shift overturns predictions as well, but it frees them from the few classes that the shift had
    favoured, or gathers them in a class that the reference already sees most.
    """
    best, overturned = reference.topk(2).values, (logits.argmax(1) != reference.argmax(1)).float()
    surer = (best[:, 0] - best[:, 1]).argsort(descending=True)[: len(reference) // 2]
    share = torch.maximum(2 * overturned[surer].mean(), new * overturned.mean())
    own, usual = _shares(logits), _shares(reference)
    support = (usual.gather(0, own.argmax(0, True))[0] - 1 / len(usual) - 0.1).clamp_min(0)
    return share * (own.square().sum() >= usual.square().sum()) / (MOST_OVERTURNED + support)


def overruling(logits: Tensor, raw: Tensor) -> Tensor:
    """The share of images moved into one class, beyond what the network's own votes for it could justify."""
    final, votes = _shares(logits), _shares(raw)
    return ((final - votes) * (votes < votes.max() / 3)).max() / 0.7
