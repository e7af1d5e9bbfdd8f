"""Which labels pass for a random sample, whatever the habits of reviewers, and what each stands for."""

import torch
from torch import Tensor

from ofu.core.rows import NONE, Rows

CENSUS, LONG_CENSUS = 32, 256
"""So many images in a row that all have a label were not picked by their answers, if some answers are right
and some wrong; and so many in any case."""
MIXED = 0.1
"""Labels of which a smaller share agree with the answers, or disagree, were picked for doing so."""
STRETCH, BY_CHANCE = 10, 0.001
"""The reviewed images that are compared with each other, and the level of the test for skipping by class."""
SUSPECT = 0.025
"""The level of the test for skipping hard images. It is lax, since a false alarm only widens an interval."""
UNLIKELY = 0.01
"""Labels were picked by class if a random sample would so seldom lack the classes that they lack."""


def in_sample(rows: Rows, due: Tensor) -> Tensor:
    """Which of a stretch of images have a label that was not chosen by whether the answer was right.

    Those are the ones that the caller vouched for, those of a census, and those that `review` asked for,
    unless the reviewers have picked among them. Those that are still `due` have not been skipped.
    """
    labelled, right = rows["label"] != NONE, rows["label"] == rows["prediction"]
    asked = labelled & rows["reviewed"]
    if asked.any():
        shown = _shown(rows, due)
        asked = asked & (not _were_picked(rows["label"][shown], rows["prediction"][shown]))
    runs = (~labelled).cumsum(0)
    length, hits = (runs.bincount(values.float())[runs] for values in (labelled, right))
    census = (length >= LONG_CENSUS) | ((length >= CENSUS) & (hits > 0) & (hits < length))
    return asked | (labelled & (rows["vouched"] | census))


def _shown(rows: Rows, due: Tensor) -> Tensor:
    """Which images `review` gave, and reviewers have either labelled or passed over."""
    answered = rows["reviewed"] & (rows["label"] != NONE)
    return rows["reviewed"] & ~due & (answered.flip(0).cumsum(0).flip(0) > 0)


def skipped_as_hard(rows: Rows, due: Tensor) -> Tensor:
    """The images that reviewers left out of their sample, if those had the less confident answers."""
    skipped = (shown := _shown(rows, due)) & (rows["label"] == NONE)
    if not skipped.any() or not rows["sample"][shown].any():
        return torch.zeros_like(skipped)
    # Ranks, since a few very doubtful images among many sure ones would decide alone.
    doubt = -rows["chance"][shown]
    ranks = torch.searchsorted(doubt.sort().values, doubt) / len(doubt)
    return skipped & (_chance_of_excess(skipped[shown], ranks) < SUSPECT)


def picked_by_class(rows: Rows) -> bool:
    """Whether the labels outside the sample outnumber it, and lack classes that are often the answer.

    The classes that a random sample lacks have about the share of those that it has once (Good, 1953).
    """
    labels = rows["label"][(rows["label"] >= 0) & ~rows["sample"]]
    if len(labels) <= rows["sample"].sum():
        return False
    lacking, once = (~torch.isin(rows["prediction"], labels)).float().mean(), (labels.bincount() == 1).sum()
    return bool(torch.special.gammaincc(once + 1.0, len(labels) * lacking) < UNLIKELY)


def _were_picked(labels: Tensor, answers: Tensor) -> bool:
    """Whether reviewers skipped images so as to only confirm, only correct, or only label some classes."""
    given = labels != NONE
    skipped, many, right = answers[~given], given.sum() / 4, (labels == answers)[given]
    if len(skipped) > 2 and right.all():
        return True
    classes = labels[given].unique()
    # However few were skipped, they may be all that there is of the other classes.
    if len(classes) == 1 and _chance_of_excess(~given, (answers != classes).float()) < BY_CHANCE:
        return True
    if len(skipped) <= many:
        return False
    one_class = len(classes) == 1 and (skipped != classes).sum() > many
    return bool(right.float().mean() < MIXED or one_class or _chance_of_lean(given, answers) < BY_CHANCE)


def _chance_of_excess(skipped: Tensor, values: Tensor) -> float:
    """The p-value of a test of whether skipped images have higher `values` than others of their stretch."""
    stretch = torch.arange(len(skipped)) // STRETCH
    sizes = stretch.bincount()
    first, second = (part - (stretch.bincount(part) / sizes)[stretch] for part in (skipped.float(), values))
    variance = stretch.bincount(first.square()) * stretch.bincount(second.square()) / (sizes - 1).clamp_min(1)
    return float(torch.special.ndtr(-(first @ second) / variance.sum().sqrt().clamp_min(1e-6)))


def _chance_of_lean(given: Tensor, answers: Tensor) -> float:
    """The p-value of a χ² test of whether some answers are skipped more often than others.

    Images are compared within short stretches, since a day without reviewers may also have other classes.
    """
    stretch, group = torch.arange(len(given)) // STRETCH, answers.unique(return_inverse=True)[1]
    rate = (stretch.bincount(given.float()) / stretch.bincount())[stretch]
    excess, variance = group.bincount(given.float() - rate), group.bincount(rate * (1 - rate))
    # The floor keeps a rare answer, for which the χ² distribution does not hold, from deciding alone.
    statistic, freedom = (excess.square() / (variance + 0.25)).sum(), max(1, int((variance > 0).sum()) - 1)
    return float(torch.special.gammaincc(torch.tensor(freedom / 2), statistic / 2))


def inclusion(rows: Rows, sample: Tensor) -> Tensor:
    """Each image's probability of being in the `sample`.

    `review` draws without replacement, in proportion to `priority`, which includes an image with probability
    1 − exp(−t · priority) for some t (Rosén, 1997). The rest of the sample is taken to be drawn evenly.
    """
    priority, asked = rows["priority"], int((sample & rows["reviewed"]).sum())
    missed, t = torch.ones_like(priority), 0.0
    for _ in range(6 if asked else 0):  # Newton's method, which rises to the root.
        t += (asked - float((1 - missed).sum())) / max(float(missed @ priority), 1e-9)
        missed = (-t * priority).exp()
    offered = (int(sample.sum()) - asked) / max(1, len(sample) - asked)
    return (1 - (1 - offered) * missed).clamp(1e-6, 1)


def effective(weights: Tensor) -> Tensor:
    """Weights rescaled to sum to the number of equal ones that would say as much (Kish)."""
    return weights * weights.sum() / weights.square().sum().clamp_min(1e-30)
