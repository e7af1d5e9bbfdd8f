"""Each image's chance of being right, without labels.

On images like the source's, a calibrated method's confidence is that chance, whatever the class mix. Under a
shift it is too high. One amount, the overconfidence, is then taken off the log-odds of all the latest images.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ofu.monitor.interval import interpolate, repetition
from ofu.monitor.memory import Rows, directions, lengthen, tail, unpack
from ofu.monitor.records import Served
from ofu.monitor.reference import Reference

FAMILIAR = 0.98
"""A mean likeness above this is not a shift."""
SHIFTED = 0.92
"""A mean likeness under this is one for certain."""
NEIGHBOURS = 5
LEAST_CLASSMATES = 2 * NEIGHBOURS
"""With fewer recent images predicted as its class, an image's neighbours would differ from it anyway."""
PER_DISORDER, PER_SKEW = 0.7, 0.5
"""Under a large shift, the errors that come with `disorder` beyond the method's doubt, and with `skew`."""
SKEW_PER_DOUBT = 2.0
"""Bias leaves a network unsure. A skew beyond this multiple of its doubt is the stream's own class mix."""
SMALL_SHIFT, LARGE_SHIFT = 0.9, 0.75
"""Between these mean likenesses, those errors come to count in full."""
PER_UNLIKENESS = {True: 0.15, False: 0.55}
"""The accuracy lost with the likeness, under a method that fits its confidence to the stream, or another."""
OFFSETS = torch.linspace(0, 8, 33)
SCALES = torch.linspace(-2.2, 0.8, 16).exp()


def shifted(likeness: Tensor) -> float:
    """From 0 for images that may well be the source's, to 1 for images that are clearly not."""
    noise = float(likeness.std(correction=0)) * (repetition(likeness) / len(likeness)) ** 0.5
    return min(1, max(0, (FAMILIAR - noise - float(likeness.mean())) / (FAMILIAR - SHIFTED)))


def overconfidence(rows: Rows, prior: Tensor, recent: Callable[[], Rows] | None) -> float:
    """In log-odds, from the columns `odds`, `own_confidence` and `likeness` of the latest images.

    A method that fits its confidence to the stream has made up for much of the lost likeness. Two kinds of
    error escape it: scattered ones, which show as `disorder`, and whole groups of images in a wrong class,
    which show as `skew` from the source's class mix `prior`. `recent` gives the rows that these need.
    """
    if not (shift := shifted(rows["likeness"])):
        return 0.0
    doubt, likeness, classes = (
        1 - float(rows["odds"].sigmoid().mean()),
        float(rows["likeness"].mean()),
        len(prior),
    )
    excess = PER_UNLIKENESS[recent is not None] * (1 - likeness)
    if recent is not None and likeness < SMALL_SHIFT:
        past, own_doubt = recent(), 1 - float(rows["own_confidence"].float().mean())
        error, judged = disorder(past, len(rows["odds"]), classes)
        predictions = lengthen(past, classes).exp()
        scattered = PER_DISORDER * judged * max(0, error * openness(predictions) - doubt)
        grouped = PER_SKEW * min(skew(predictions, prior), SKEW_PER_DOUBT * own_doubt)
        large = min(1, (SMALL_SHIFT - likeness) / (SMALL_SHIFT - LARGE_SHIFT))
        excess = max(excess, large * math.hypot(scattered, grouped))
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


def openness(predictions: Tensor, run: int = 32) -> float:
    """How often two images of one short run differ in class, over how often any two do.

    A method that follows a moving class mix rules out the rest of the network's confusions.
    """
    if len(predictions) < 2 * run:
        return 1.0
    mixes = predictions[len(predictions) % run :].unflatten(0, (-1, run)).mean(1)
    return float((1 - mixes.square().sum(1).mean()) / (1 - mixes.mean(0).square().sum()).clamp_min(1e-6))


def skew(predictions: Tensor, prior: Tensor) -> float:
    """The total variation between the method's mean prediction and `prior`, less what chance explains.

    If the class mix had not changed, at least this share of the predictions would be wrong (Lu et al.,
    https://arxiv.org/abs/2305.15640).
    """
    if not (count := len(predictions)):
        return 0.0
    gaps = predictions.mean(0) - prior
    return float((gaps.square() - prior / count).clamp_min(0).sqrt().sum()) / 2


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
