"""Accuracy and its interval, from the answers' confidence and from late labels.

The confidences may all be too high or too low, by one unknown shift of their log-odds. A `Forecast` says what
to expect of that shift, and labels tell what it is. Each is weighted by the number of unlabelled images that
it stands for, so the images that `review` prefers count for less, and the choice does not bias the result.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.core.records import Estimate
from ofu.core.rows import NONE, OTHER, Rows, take
from ofu.core.sampling import MIXED, effective, inclusion
from ofu.maths.repetition import repetition

Z90 = 1.645
SHIFTS = torch.linspace(-1.9, 1.9, 115, dtype=torch.float32).mul(1.5).sinh()
"""The shifts considered, which are close together near zero."""
LEVELS = torch.linspace(-6, 6, 49, dtype=torch.float32)
"""Images are grouped by their log-odds, so that the work does not grow with their number."""
LOG_RIGHT, LOG_WRONG = (F.logsigmoid(sign * (LEVELS + SHIFTS[:, None])) for sign in (1, -1))
RIGHT = LOG_RIGHT.exp()
HEDGE = 0.3
"""Confidences are moved this far toward their mean, since the surest answers are sometimes wrong too."""
LEAST_SLOPE = 0.015
"""However sure the answers are, each unit of doubt about the shift leaves this much about the accuracy."""
MOVED = 0.3
"""The chance that labels from before the window no longer apply, though no change was seen."""


class Forecast(NamedTuple):
    """The log-odds of the accuracy less those of the mean confidence, as Student's t with 4 degrees."""

    offset: float = 0.0
    spread: float = 2.0

    def widened(self, confidence: float, lost: float, one_sided: bool = False) -> "Forecast":
        """Allowing that this much of the accuracy is `lost`, and unless `one_sided` that as much is won."""
        fall = float(torch.tensor([max(confidence - lost, 0.01), confidence]).logit(0.003).diff().relu())
        offset, margin = (self.offset - fall / 2, fall / 2) if one_sided else (self.offset, fall)
        return Forecast(offset, math.hypot(self.spread, margin / Z90))

    def log_density(self, gap: Tensor) -> Tensor:
        return -2.5 * (((gap - self.offset) / self.spread).square() / 4).log1p()


def accuracy(window: Rows, older: Rows, forecast: Forecast) -> Estimate:
    """The share of one epoch's `window` that was answered rightly. `older` has that epoch's earlier images.

    The columns are `chance`, `prediction`, `label`, `sample`, `priority` and `reviewed`.

    Images of none of the classes are all wrong. The forecast knows of none, so their share is found apart.
    """
    older = older and take(older, older["label"] != OTHER)
    if not (other := window["label"] == OTHER).any():
        return _within_classes(window, older, forecast)
    if other.all():
        return Estimate(0, 0, 0)
    within, sample = _within_classes(take(window, ~other), older, forecast), window["sample"]
    votes = effective(1 / inclusion(window, sample)[sample])
    cast, unlabelled = float(votes.sum()), float((window["label"] == NONE).float().mean())
    share = float(votes @ other[sample].float()) / (cast + 1)
    rest = 1 - float(other.float().mean()) - unlabelled * share
    margin = within.value * unlabelled * Z90 * math.sqrt(share * (1 - share) / (cast + 1))
    value = rest * within.value
    below, above = (math.hypot(rest * end - value, margin) for end in (within.low, within.high))
    return Estimate(value, max(0, value - below), min(1, value + above))


def _within_classes(window: Rows, older: Rows, forecast: Forecast) -> Estimate:
    """A label outside the sample settles its own image.

    Such labels may be all the mistakes that there are, or say nothing of the rest, or be typical of it, and
    the interval covers each of these.
    """
    labelled, right, sample = (
        window["label"] != NONE,
        window["label"] == window["prediction"],
        window["sample"],
    )
    estimate = _from_sample(window, older, forecast, sample, sample)
    if not (picked := labelled & ~sample).any():
        return estimate
    readings = [estimate, _from_sample(window, older, forecast, sample, labelled)]
    if MIXED <= right[picked].float().mean() <= 1 - MIXED:
        readings.append(_from_sample(window, older, forecast, labelled, labelled))
    least, most = float(right.sum()) / len(right), float((right | ~labelled).sum()) / len(right)
    ends = estimate.value, min(each.low for each in readings), max(each.high for each in readings)
    value, low, high = (min(max(end, least), most) for end in ends)
    # The truth may be one of these very bounds, and rounding must not put it outside.
    return Estimate(value, low * (1 - 1e-6), min(1, high * (1 + 1e-6)))


def _from_sample(window: Rows, older: Rows, forecast: Forecast, sample: Tensor, settled: Tensor) -> Estimate:
    chance = _hedged(window["chance"])
    curve = (RIGHT @ _grouped(chance, 1.0) / len(chance)).double().logit(1e-9)
    density = forecast.log_density(curve - chance.mean().logit(0.003)).exp() * torch.gradient(curve)[0]
    belief = (density / density.sum()).float()
    if older and older["sample"].any():
        belief = _updated(belief, older, older["sample"], 0).lerp(belief, MOVED)
    if sample.any() and not sample.all():
        belief = _updated(belief, window, sample, 1)
    right, counts = (
        int((window["label"] == window["prediction"])[settled].sum()),
        _grouped(chance[~settled], 1.0),
    )
    noise = float(belief @ ((RIGHT * (1 - RIGHT)) @ counts)) * repetition(chance)
    noise += (LEAST_SLOPE * float(counts.sum())) ** 2 * float(belief @ (SHIFTS - belief @ SHIFTS).square())
    # The median, since a mean over a wide belief would lean towards one half.
    low, value, high = np.interp([0.05, 0.5, 0.95], (belief.cumsum(0) - belief / 2), RIGHT @ counts).tolist()
    # The doubt about the shift, and the luck of the unlabelled images, add in squares.
    below, above = (math.hypot(end - value, Z90 * noise**0.5) for end in (low, high))
    ends = value, max(0, value - below), min(int((~settled).sum()), value + above)
    return Estimate(*(min(1, (right + end) / len(chance)) for end in ends))


def combined(estimates: Sequence[Estimate], sizes: Sequence[int]) -> Estimate:
    """Over several epochs. Their errors may well lean the same way, so the ends are averaged too."""
    return Estimate(*np.average(estimates, 0, sizes).tolist())


def worth(estimate: Estimate) -> float:
    """The number of random labels that would give an interval as narrow."""
    middle = (estimate.low + estimate.high) / 2
    return max(0, middle * (1 - middle) * (2 * Z90 / max(estimate.high - estimate.low, 1e-3)) ** 2 - 2)


def labels_needed(estimate: Estimate, width: float) -> int:
    """About how many more labels from `review` would narrow the interval to this width."""
    if estimate.high - estimate.low <= width:
        return 0
    worst = min(max(0.5, estimate.low), estimate.high)
    return max(1, math.ceil(worst * (1 - worst) * (2 * Z90 / width) ** 2 - worth(estimate)))


def _hedged(confidence: Tensor) -> Tensor:
    return confidence.lerp(confidence.mean(), HEDGE)


def _updated(belief: Tensor, rows: Rows, sample: Tensor, own: int) -> Tensor:
    """Bayes' rule with a weighted likelihood, tempered to the information that unequal weights leave.

    A label stands for the images like its own, less `own` if its image is counted apart.
    """
    weights = (1 / inclusion(rows, sample)[sample] - own).clamp_min(1e-3)
    chance, right = _hedged(rows["chance"])[sample], (rows["label"] == rows["prediction"])[sample]
    likelihood = LOG_RIGHT @ _grouped(chance, weights * right) + LOG_WRONG @ _grouped(
        chance, weights * ~right
    )
    fitted = RIGHT[(belief.log() + likelihood * weights.sum() / weights.square().sum()).argmax()]
    variance = fitted * (1 - fitted)
    hits, misses = (_grouped(chance, weights.square() * part) for part in (right, ~right))
    # The errors may lie among the heavy labels, where the confidences expect none.
    noise = max(variance @ (hits + misses), (1 - fitted).square() @ hits + fitted.square() @ misses)
    temper = variance @ _grouped(chance, weights) / noise
    return (belief.log() + temper * likelihood).softmax(0)


def _grouped(chance: Tensor, weights: Tensor | float) -> Tensor:
    """The weight at each of `LEVELS`. An image between two levels is shared between them."""
    place = (chance.logit(0.0025) - float(LEVELS[0])) / float(LEVELS[1] - LEVELS[0])
    lower, part = place.long(), place.frac()
    totals = torch.zeros(len(LEVELS)).index_add_(0, lower, weights * (1 - part))
    return totals.index_add_(0, lower + 1, weights * part)
