"""How much more accurate the adapted answers are than the frozen model's."""

from typing import NamedTuple

from torch import Tensor

from ofu.core.interval import Z90
from ofu.core.records import Estimate, Served
from ofu.core.reference import Reference
from ofu.core.rows import NONE, Rows
from ofu.core.sampling import effective, inclusion
from ofu.maths.repetition import repetition

LIKE_SOURCE = 0.95
"""Images whose mean likeness is above this look to the frozen model like its own."""


class Comparison(NamedTuple):
    disagreement: float
    gain: Estimate
    """The share of images that only the method got right, less the share that only the frozen model did."""


def frozen_lead(served: Served, reference: Reference) -> Tensor:
    """(B,): by how much the frozen model is likelier to be right, or 0 where its opinion does not count.

    It counts if the batch looks to it like source data, since it is calibrated there. It does not count
    against a change that left the network's own prediction alone, as reweighting does. No GPU is waited for.
    """
    assert served.frozen is not None and served.frozen_features is not None
    probabilities = (served.frozen / reference.temperature).softmax(1)
    confidence, predicted = probabilities.max(1)
    likeness = reference.likeness(served.frozen_features, served.frozen).nanmean()
    at_home = (likeness > LIKE_SOURCE) & (confidence.nanmean() > reference.accuracy - 0.1)
    lead = confidence - probabilities.gather(1, served.adapted.argmax(1, keepdim=True))[:, 0]
    return lead.where(at_home & (predicted != served.raw.argmax(1)), 0)


def outcomes(rows: Rows) -> Tensor:
    """1 where a label shows that only the method was right, −1 where only the frozen model was, else 0."""
    won, lost = (rows["label"] == rows[name] for name in ("adapted", "frozen"))
    return (won.long() - lost.long()) * ((rows["label"] != NONE) & (rows["frozen"] != NONE))


def compare(rows: Rows, trust: float) -> Comparison:
    """From images on which the frozen model was run, each standing for those skipped before it.

    Where the two differ, the gain that the probabilities lead one to expect counts as `trust` labels.
    """
    weights, differs = rows["frozen_weight"].float(), rows["frozen"] != rows["adapted"]
    unseen = 1 - len(weights) / float(weights.sum())
    weights, found, labelled = weights / weights.sum(), outcomes(rows).float(), rows["label"] != NONE
    expected, telling = rows["expected_gain"].float(), rows["sample"] & differs
    open_share = float(weights[differs & ~labelled].sum())
    if led := int((has_lead := differs & (rows["frozen_lead"] > 0)).sum()):
        # Each of these is as good as a label, though it says nothing of the other disputes.
        expected, share = (-rows["frozen_lead"].float()).where(has_lead, expected), led / int(differs.sum())
        trust = 1 / (share / (max(trust, led) + 2) + (1 - share) / (trust + 2)) - 2
    # One win and one loss stand for knowing nothing.
    votes = effective(1 / inclusion(rows, rows["sample"])[telling])
    believed, cast = (
        float(weights @ (expected * (differs & ~labelled))) / max(open_share, 1e-9),
        float(votes.sum()),
    )
    if cast:  # Probabilities that the labels contradict lose their say.
        trust /= max(1, (float(votes @ found[telling]) / cast - believed) ** 2 / (1 / cast + 1 / (trust + 2)))
    count = 2 + trust + cast
    mean = (trust * believed + float(votes @ found[telling])) / count
    variance = (2 + trust + float(votes @ found[telling].square())) / count - mean**2
    gains = found.where(labelled, mean * differs)
    gain = float(weights @ gains)
    luck = float(weights[differs & ~labelled].square().sum()) * variance
    # Even with no dispute among the images that were compared, there may be some among the others.
    sampling = float(weights.square() @ ((gains - gain).square() + 1 / len(gains))) * repetition(gains)
    margin = Z90 * (open_share**2 * variance / (count + 1) + luck + unseen * sampling) ** 0.5
    settled, most = float(weights @ found), open_share + Z90 * (unseen * sampling) ** 0.5
    ends = max(gain - margin, settled - most, -1), min(gain + margin, settled + most, 1)
    return Comparison(min(1, float(weights[differs].sum())), Estimate(gain, *ends))
