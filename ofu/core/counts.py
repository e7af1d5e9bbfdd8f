"""How many images of each class there have been, corrected for the answers' errors.

For the images that were given each answer, the shares of their true classes have a Dirichlet distribution.
Its prior is their mean probabilities, brought down to the estimated accuracy. Labels add to that.
Images that are of none of the classes are not counted, so the shares can add up to less than 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.core.interval import Z90, worth
from ofu.core.records import Estimate
from ofu.core.rows import NONE, OTHER, Rows
from ofu.core.sampling import effective, inclusion

HARD = 0.5
"""Counting the answers ignores their errors, and summing hedged probabilities inflates the rare classes.
Before any label, the counts lie this far from the second toward the first."""


class ClassRecord(NamedTuple):
    """One class over a period. `recall` and `precision` are None where they would be shares of nothing."""

    name: str
    count: Estimate  # type: ignore[assignment]
    share: Estimate
    recall: Estimate | None
    precision: Estimate | None
    predicted: int
    """The number of images that were given this answer."""


def _share(value: Tensor, variance: Tensor) -> Tensor:
    """(N, 3): a share with Wilson's interval, which stays between 0 and 1."""
    value = value.clamp(0, 1)
    ratio = (Z90**2 * variance / (value * (1 - value)).clamp_min(1e-9)).clamp_max(1e6)
    centre = (value + ratio / 2) / (1 + ratio)
    margin = (ratio * value * (1 - value) + ratio.square() / 4).sqrt() / (1 + ratio)
    return torch.stack([value, (centre - margin).clamp(0, 1), (centre + margin).clamp(0, 1)], 1)


def _raked(shares: Tensor, sizes: Tensor, counts: Tensor) -> Tensor:
    """Each answer's `shares` of the classes, scaled to add up to `counts` (iterative proportional fitting).

    An estimate of accuracy says how many answers are wrong, and not in whose favour. Unscaled, a low one
    would move images from the common classes to the rare ones.
    """
    for _ in range(50):
        shares = shares * counts / (sizes @ shares).clamp_min(1e-12)
        shares = shares / shares.sum(1, keepdim=True)
    return shares


def _other_share(group: Tensor, votes: Tensor, is_other: Tensor) -> tuple[Tensor, Tensor]:
    """(G, 1): the share of each group that is of no class, and its variance. Only the sample can show it."""
    cast, found = group.bincount(votes)[:, None], group.bincount(votes * is_other)[:, None]
    share = (found + found.sum() / (cast.sum() + 1)) / (cast + 1)
    return share, share * (1 - share) / (cast + 2)


class Tally(NamedTuple):
    """For each class, over some images. A spread is a standard deviation."""

    counts: Tensor
    spread: Tensor
    hits: Tensor
    """The images of the class that were answered rightly."""
    hit_spread: Tensor
    predicted: Tensor
    labelled: Tensor


def tally(rows: Rows, classes: int, unaided: Estimate) -> Tally:
    """Of rows from one epoch. `unaided` is their accuracy as it is estimated without their labels."""
    answer, label, sample = rows["prediction"].long(), rows["label"].long(), rows["sample"]
    answers, group = answer.unique(return_inverse=True)
    own, sizes, total = (torch.arange(len(answers)), answers), group.bincount().float(), len(label)

    def table(chosen: Tensor, columns: Tensor, weights: Tensor | float) -> Tensor:
        values = weights * torch.ones(columns[chosen].shape)
        places = group[chosen].view(-1, *[1] * (columns.ndim - 1)).expand_as(values), columns[chosen].long()
        return torch.zeros(len(answers), classes).index_put_(places, values, accumulate=True)

    probabilities = rows["answer_top"].float().exp()
    summed = table(torch.ones_like(sample), rows["answer_classes"], probabilities)
    mistaken = F.normalize(summed + 0.5 / classes, 1, 1)
    predicted, expected, precision = (
        answer.bincount(minlength=classes).float(),
        sizes @ mistaken,
        mistaken[own],
    )
    mistaken[own] = 0
    gap = torch.tensor(unaided.value).logit(1e-3) - (precision @ sizes / total).logit(1e-3)
    precision = (precision.logit(1e-4) + gap).sigmoid()
    prior = F.normalize(mistaken, 1, 1) * (1 - precision[:, None])
    likeliest = rows["answer_classes"][:, 0].long().bincount(minlength=classes).float()
    prior = _raked(prior.index_put_(own, precision), sizes, expected.lerp(likeliest, HARD))

    votes, named = torch.zeros(total), label >= 0
    votes[sample] = effective(1 / inclusion(rows, sample)[sample])
    other, other_variance = _other_share(group, votes, label == OTHER)
    sample = sample & named
    voted = table(sample, label, votes[sample])
    # The estimate of accuracy is worth so many labels in all, and each answer has its share of them.
    belief = prior * (1 + worth(unaided) * sizes / total)[:, None] + voted
    # A control variate: the probabilities show how the sample happens to differ from the other images.
    sampled = table(sample, rows["answer_classes"], (probabilities * votes[:, None])[sample])
    adjusted = belief + summed * (voted.sum(1) / sizes)[:, None] - sampled
    strength, shares = belief.sum(1, keepdim=True), F.normalize(adjusted.maximum(belief / 4), 1, 1)

    # Labels outside the sample may be the very mistakes that the shares expect, which must not count twice.
    known, picked = table(named, label, 1.0), table(named & ~sample, label, 1.0)
    unlabelled = group.bincount((label == NONE).float())[:, None]
    unknown = unlabelled * (1 - other)
    unsampled = unknown + picked.sum(1, keepdim=True)
    left = F.normalize((unsampled * shares - picked).clamp_min(0), 1, 1)
    means = known + unknown * left
    # Nor do they narrow the interval, except as they leave few images in doubt.
    variances = unsampled * shares * (1 - shares) * (unsampled + strength) / (1 + strength)
    variances = variances.minimum(unknown.square() / 4) + (unlabelled * left).square() * other_variance
    hits, hit_variance = (
        torch.zeros(classes).index_put_((answers,), part[own]) for part in (means, variances)
    )
    return Tally(means.sum(0), variances.sum(0).sqrt(), hits, hit_variance.sqrt(), predicted, known.sum(0))


def by_class(tallies: Sequence[Tally], names: Sequence[str]) -> list[ClassRecord]:
    """Over several epochs. Their errors may well lean the same way, so the spreads add up."""
    counts, spread, hits, hit_spread, predicted, labelled = (
        torch.stack(column).sum(0) for column in zip(*tallies, strict=True)
    )
    total, variance, hit_variance = float(predicted.sum()), spread.square(), hit_spread.square()
    least = labelled[:, None] / total
    share = _share(counts / total, variance / total**2).clamp(least, least + 1 - labelled.sum() / total)
    misses, whole = counts - hits, counts.clamp_min(1e-6)
    recall = _share(
        hits / whole,
        (misses.square() * hit_variance + hits.square() * (variance - hit_variance).relu()) / whole**4,
    )
    precision = _share(hits / predicted.clamp_min(1), hit_variance / predicted.clamp_min(1).square())
    columns = zip(names, *(part.tolist() for part in (share, recall, precision, predicted)), strict=True)
    return [
        ClassRecord(
            name,
            Estimate(*(total * end for end in part)),
            Estimate(*part),
            Estimate(*found) if total * part[0] >= 0.5 else None,
            Estimate(*right) if given else None,
            int(given),
        )
        for name, part, found, right, given in columns
    ]
