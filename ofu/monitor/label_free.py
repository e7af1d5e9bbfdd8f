"""Each image's chance of being right, without labels.

On images like the source's, a calibrated method's confidence is that chance, whatever the class mix. Under a
shift it is too high. One amount, the overconfidence, is then taken off the log-odds of all the latest images.
"""

import torch
from torch import Tensor

from ofu.monitor.memory import Rows, tail
from ofu.monitor.records import Served
from ofu.monitor.reference import Reference

FAMILIAR = 0.98
"""A mean likeness above this is not a shift."""
SHIFTED = 0.92
"""A mean likeness under this is one for certain."""
PER_OVERRULED = 2.5
PER_UNLIKENESS = 1.0
SCALES = torch.linspace(-2.2, 0.8, 16).exp()


def shifted(likeness: Tensor) -> float:
    """From 0 for images that may well be the source's, to 1 for images that are clearly not."""
    noise = float(likeness.std(correction=0)) / len(likeness) ** 0.5
    return min(1, max(0, (FAMILIAR - noise - float(likeness.mean())) / (FAMILIAR - SHIFTED)))


def overconfidence(rows: Rows) -> float:
    """In log-odds, from the columns `likeness` and `overruled` of the latest images."""
    overruled, unlikeness = float(rows["overruled"].float().mean()), 1 - float(rows["likeness"].mean())
    return shifted(rows["likeness"]) * (PER_OVERRULED * overruled + PER_UNLIKENESS * unlikeness)


def frozen_lead(served: Served, reference: Reference) -> Tensor:
    """(B,): by how much the frozen model is likelier to be right, or 0 where its opinion does not count.

    It counts if the batch looks to it like source data, since it is calibrated there. It does not count
    against a change that left the network's own prediction alone, as reweighting does. No GPU is waited for.
    """
    assert served.frozen is not None and served.frozen_features is not None
    probabilities = (served.frozen / reference.temperature).softmax(1)
    confidence, predicted = probabilities.max(1)
    likeness = reference.likeness(served.frozen_features, served.frozen).nanmean()
    at_home = (likeness > (FAMILIAR + SHIFTED) / 2) & (confidence.nanmean() > reference.accuracy - 0.1)
    lead = confidence - probabilities.gather(1, served.logits.argmax(1, keepdim=True))[:, 0]
    return lead.where(at_home & (predicted != served.raw.argmax(1)), 0)


def uncertainty(likeness: Tensor, reference: Reference) -> float:
    """How far the log-odds may still be from the truth: the scale of `interval.accuracy`'s prior."""
    errors = reference.count * reference.accuracy * (1 - reference.accuracy)
    of_shift = 0.3 + 0.25 * shifted(likeness)
    return (1 / (1 + errors) + of_shift**2) ** 0.5


def scale_for(top: Tensor, classes: int, accuracy: float) -> float:
    """The factor on logits that makes their mean confidence `accuracy`, given the top log-probabilities."""
    gaps = torch.cat([top[:, 1:].float(), tail(top, classes)], 1) - top[:, :1].float()
    counts = torch.ones(gaps.shape[1])
    counts[-1] = classes - top.shape[1]
    confidence = (1 / (1 + (SCALES[:, None, None] * gaps).exp() @ counts)).mean(1)
    upper = int(torch.searchsorted(confidence, accuracy).clamp(1, len(SCALES) - 1))
    part = (accuracy - confidence[upper - 1]) / (confidence[upper] - confidence[upper - 1]).clamp_min(1e-9)
    return float(SCALES[upper - 1].lerp(SCALES[upper], part.clamp(0, 1)))
