"""Each image's chance of being right, without labels.

On images like the source's, a calibrated method's confidence is that chance, whatever the class mix. Under a
shift it is too high. One amount, the overconfidence, is then taken off the log-odds of all the latest images.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ofu.monitor.interval import interpolate, repetition
from ofu.monitor.memory import Rows, directions, tail, unpack
from ofu.monitor.records import Served
from ofu.monitor.reference import Reference

FAMILIAR = 0.98
"""A mean likeness above this is not a shift."""
SHIFTED = 0.92
"""A mean likeness under this is one for certain."""
NEIGHBOURS = 5
LEAST_CLASSMATES = 2 * NEIGHBOURS
"""With fewer recent images predicted as its class, an image's neighbours would differ from it anyway."""
PER_DISORDER = 0.8
PER_BOLDNESS = 3.0
PER_UNLIKENESS = {True: 0.15, False: 0.55}
"""The accuracy lost with the likeness, under a method that fits its confidence to the stream, or another."""
OFFSETS = torch.linspace(0, 8, 33)
SCALES = torch.linspace(-2.2, 0.8, 16).exp()


def shifted(likeness: Tensor) -> float:
    """From 0 for images that may well be the source's, to 1 for images that are clearly not."""
    noise = float(likeness.std(correction=0)) * (repetition(likeness) / len(likeness)) ** 0.5
    return min(1, max(0, (FAMILIAR - noise - float(likeness.mean())) / (FAMILIAR - SHIFTED)))


def overconfidence(rows: Rows, classes: int, recent: Callable[[], Rows] | None) -> float:
    """In log-odds, from the columns `odds`, `own_confidence` and `likeness` of the latest images.

    A method that fits its confidence to the stream has made up for much of the lost likeness. It is checked
    against the network's own answers instead, for which `recent` gives the rows that `disorder` needs.
    """
    if not (shift := shifted(rows["likeness"])):
        return 0.0
    doubt = 1 - float(rows["odds"].sigmoid().mean())
    excess = PER_UNLIKENESS[recent is not None] * (1 - float(rows["likeness"].mean()))
    if recent is not None:
        error, judged = disorder(recent(), len(rows["odds"]), classes)
        own_doubt = 1 - float(rows["own_confidence"].float().mean())
        boldness = own_doubt * max(0, own_doubt - doubt)
        excess = max(excess, PER_DISORDER * judged * (error - doubt) + min(0.15, PER_BOLDNESS * boldness))
    lowered = 1 - (rows["odds"] - OFFSETS[:, None]).sigmoid().mean(1)
    return interpolate(min(doubt + shift * excess, 1 - 1 / classes), lowered, OFFSETS)


def disorder(recent: Rows, count: int, classes: int) -> tuple[float, float]:
    """An estimate of the network's error on the last `count` rows, and the share of them that it rests on.

    It is how often the network puts an image and its nearest neighbours in different classes, over how often
    it would by chance. `recent` has packed features, and the network's own prediction as `own`.
    """
    own = recent["own"].long()
    sizes = own.bincount(minlength=classes)[own]
    rows = torch.arange(len(own))[-count:]
    if not len(rows := rows[sizes[rows] > LEAST_CLASSMATES]):
        return 0.0, 0.0
    features = unpack(recent)
    units = directions(features, features.mean(0))
    nearest = (units[rows] @ units.T).scatter_(1, rows[:, None], -2).topk(NEIGHBOURS, 1).indices
    by_chance = max(0.3, 1 - float(sizes[rows].float().mean()) / len(own))
    return float((own[nearest] != own[rows, None]).float().mean()) / by_chance, len(rows) / min(
        count, len(own)
    )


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
    of_shift = 0.35 + 0.3 * shifted(likeness)
    return (1 / (1 + errors) + of_shift**2) ** 0.5


def scale_for(top: Tensor, classes: int, accuracy: float) -> float:
    """The factor on logits that makes their mean confidence `accuracy`, given the top log-probabilities."""
    gaps = torch.cat([top[:, 1:].float(), tail(top, classes)], 1) - top[:, :1].float()
    counts = torch.ones(gaps.shape[1])
    counts[-1] = classes - top.shape[1]
    confidence = (1 / (1 + (SCALES[:, None, None] * gaps).exp() @ counts)).mean(1)
    return interpolate(accuracy, confidence, SCALES)
