"""Accuracy and its interval, from each image's estimated chance of being right and from late labels.

The chances may all be too high or too low, by one unknown shift of their log-odds. Labels tell what that
shift is. Each is weighted by the number of unlabelled images that it stands for, so the images that `review`
prefers count for less, and the choice does not bias the result.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.monitor.memory import NONE, Rows

SHIFTS = torch.linspace(-1.9, 1.9, 77).mul(1.5).sinh()
"""The shifts considered, which are close together near zero."""
CELLS = torch.gradient(SHIFTS)[0]
Z90 = 1.645
DRIFT = 0.3
"""How far the shift is expected to move, from older labels to the window."""
HEDGE = 0.3
OLDER_LABELS = 500
"""Labels from before the window are used until there are this many in all."""
LEVELS = torch.linspace(-6, 6, 49)
"""Images are grouped by their log-odds, so that the work does not grow with their number."""
LOG_RIGHT, LOG_WRONG = (F.logsigmoid(sign * (LEVELS + SHIFTS[:, None])) for sign in (1, -1))
RIGHT = LOG_RIGHT.exp()
BLUR = (-0.5 * ((SHIFTS[:, None] - SHIFTS) / DRIFT) ** 2 + CELLS.log()[:, None]).softmax(0)


class Estimate(NamedTuple):
    """A fraction, with a 90% interval."""

    value: float
    low: float
    high: float


def accuracy(window: Rows, older: Rows, uncertainty: float) -> Estimate:
    """The share of `window` that was predicted rightly.

    Both tables have the columns `chance`, `prediction`, `label`, `priority` and `reviewed`. `older` is empty,
    or holds images from before the window, some of them labelled. `uncertainty` is the scale of the shift
    before any label is seen.
    """
    window, older = _hedged(window), _hedged(older)
    belief = _normalised(CELLS * (1 + (SHIFTS / uncertainty) ** 2 / 4) ** -2.5)  # Student's t.
    if older:
        earlier = BLUR @ _updated(belief, older, known=True)
        belief = 0.3 * belief + 0.7 * earlier  # The stream may have changed since.
    labelled = window["label"] != NONE
    if labelled.any() and not labelled.all():
        belief = _updated(belief, window, known=False)
    right, total = int((window["label"] == window["prediction"]).sum()), len(labelled)
    counts = _grouped(window["chance"][~labelled], torch.ones(()))
    expected = RIGHT @ counts
    noise = float(belief @ ((RIGHT * (1 - RIGHT)) @ counts)) * repetition(window["chance"])
    # The median, since a mean over a wide belief would lean towards one half.
    below_shift = belief.cumsum(0) - belief / 2
    low, value, high = (interpolate(share, below_shift, expected) for share in (0.05, 0.5, 0.95))
    # The doubt about the shift, and the luck of the unlabelled images, add in squares.
    below, above = (((end - value) ** 2 + Z90**2 * noise) ** 0.5 for end in (low, high))
    ends = value, max(0, value - below), min(int((~labelled).sum()), value + above)
    return Estimate(*(min(1, (right + end) / total) for end in ends))


def repetition(values: Tensor) -> float:
    """How many images in a row count as one, judged by how much each value follows the one before."""
    centred = values - values.mean()
    correlation = float(centred[1:] @ centred[:-1] / centred.square().sum().clamp_min(1e-12))
    correlation = min(max(correlation, 0), 0.98)
    return (1 + correlation) / (1 - correlation)


def inclusion(rows: Rows) -> Tensor:
    """Each image's probability of having a label.

    `review` draws without replacement, in proportion to `priority`, which includes an image with probability
    1 − exp(−t · priority) for some t (Rosén, 1997). Labels that nobody asked for are taken to be random.
    """
    labelled, priority = rows["label"] != NONE, rows["priority"]
    asked = int((labelled & rows["reviewed"]).sum())
    missed, t = torch.ones_like(priority), 0.0
    for _ in range(6 if asked else 0):  # Newton's method, which rises to the root.
        t += (asked - float((1 - missed).sum())) / max(float(missed @ priority), 1e-9)
        missed = (-t * priority).exp()
    offered = (int(labelled.sum()) - asked) / max(1, len(labelled) - asked)
    return (1 - (1 - offered) * missed).clamp(1e-6, 1)


def _hedged(rows: Rows) -> Rows:
    """Chances moved part of the way to their mean, since the surest predictions are sometimes wrong too."""
    return rows | {"chance": rows["chance"].lerp(rows["chance"].mean(), HEDGE)} if rows else rows


def _updated(belief: Tensor, rows: Rows, known: bool) -> Tensor:
    """Bayes' rule with a weighted likelihood, tempered to the information that unequal weights leave.

    A label stands for the unlabelled images like its own, and with `known` for that image too.
    """
    labelled = rows["label"] != NONE
    weights = (1 / inclusion(rows)[labelled] - (0 if known else 1)).clamp_min(1e-3)
    chance, right = rows["chance"][labelled], (rows["label"] == rows["prediction"])[labelled]
    likelihood = LOG_RIGHT @ _grouped(chance, weights * right) + LOG_WRONG @ _grouped(
        chance, weights * ~right
    )
    fitted = RIGHT[(belief.log() + likelihood * weights.sum() / weights.square().sum()).argmax()]
    variance = fitted * (1 - fitted)
    temper = variance @ _grouped(chance, weights) / (variance @ _grouped(chance, weights.square()))
    return (belief.log() + temper * likelihood).softmax(0)


def _grouped(chance: Tensor, weights: Tensor) -> Tensor:
    """The weight at each of `LEVELS`. An image between two levels is shared between them."""
    place = (chance.logit(0.0025) - LEVELS[0]) / (LEVELS[1] - LEVELS[0])
    lower, part = place.long(), place.frac()
    totals = torch.zeros(len(LEVELS)).index_add_(0, lower, weights * (1 - part))
    return totals.index_add_(0, lower + 1, weights * part)


def _normalised(weights: Tensor) -> Tensor:
    return weights / weights.sum()


def interpolate(x: float, rising: Tensor, values: Tensor) -> float:
    """The value at `x`, between those at the points `rising`, or at the nearer end."""
    return float(np.interp(x, rising.numpy(), values.numpy()))
