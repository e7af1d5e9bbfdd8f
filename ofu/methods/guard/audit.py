"""Symptoms of collapse or harm, from two sets of logits for the same images. Each is an alarm above 1.

Concentrated predictions are no symptom by themselves: a stream may truly hold one class.
"""

import torch
from torch import Tensor

LEAST_SPREAD = 0.05
MOST_OVERTURNED = 0.22
MOST_TAKEN = 0.3


def _shares(logits: Tensor) -> Tensor:
    labels = logits.argmax(1)
    return torch.zeros_like(logits[0]).index_add_(0, labels, logits.new_ones(len(labels))) / len(labels)


def _spread(logits: Tensor) -> Tensor:
    return (logits - logits.mean(1, keepdim=True)).std(0).norm()


def flatness(logits: Tensor, reference: Tensor) -> Tensor:
    """How much less the logits vary from image to image than the reference's do."""
    own, usual = _spread(logits), _spread(reference)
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


def scattering(logits: Tensor, frozen: Tensor) -> Tensor:
    """The share of images taken out of a class in which the frozen model has good grounds to put most.

    Batch statistics do that to a stream of one class. A shift can also drive the frozen model into one class,
    and then the method is right. But that flattens its logits or, far from the source, inflates them, and
    it seldom leaves it surer than the method.
    """
    votes = _shares(frozen)
    taken = (votes - _shares(logits)).gather(0, votes.argmax(0, True))[0]
    own, usual = (-z.topk(2).values.diff().mean() for z in (logits, frozen))
    spread = _spread(frozen) / (_spread(logits) + 1e-12)
    grounded = (votes.max() >= 0.5) & (usual > 1.1 * own) & (spread > 0.5) & (spread < 1.1)
    return grounded * taken / MOST_TAKEN
