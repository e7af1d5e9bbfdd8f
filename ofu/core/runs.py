"""What the rows around each one say of its class, where that changes too fast for a tracker of the mix."""

import functools

import torch
from torch import Tensor

from ofu.core.graph import within_classes

SPANS = (2, 12)
"""A row's vote falls by a factor of e over this many rows."""
REACH = 48
"""Rows that are further apart do not vote."""
PART = 256


@functools.lru_cache(64)
def _kernel(rows: int, before: int, after: int) -> Tensor:
    """(spans, rows, before + rows + after), each row scaled to leave room for one vote of the lasting mix."""
    distances = (torch.arange(rows)[:, None] - torch.arange(-before, rows + after)).abs()
    kernel = (-distances / torch.tensor(SPANS)[:, None, None]).exp() * (distances > 0) * (distances <= REACH)
    return kernel / (kernel.sum(2, keepdim=True) + 1)


def excess(votes: Tensor, count: int, lasting: Tensor) -> Tensor:
    """(spans, count, K): for the last `count` rows, the others' votes over the `lasting` mix."""
    surprise, parts = votes / lasting - 1, []
    for start in range(len(votes) - count, len(votes), PART):
        first, stop, last = (
            max(0, start - REACH),
            min(start + PART, len(votes)),
            min(start + PART + REACH, len(votes)),
        )
        parts.append(_kernel(stop - start, start - first, last - stop) @ surprise[first:last])
    return 1 + (parts[0] if len(parts) == 1 else torch.cat(parts, 1))


def log_ratios(ratios: Tensor) -> Tensor:
    """Of the result of `excess`."""
    return (ratios + 0.02).log()


def focus(recent: Tensor, lasting: Tensor) -> Tensor:
    """(N, 1), from 0 to 1: whether the `recent` votes are at least half as uneven as the `lasting` ones.

    If they are not, a run has ended and none has begun. The votes would then speak against its class, only
    because it has been common.
    """
    even = 1 / len(lasting)
    usual = max(float(lasting @ lasting) - even, 1e-6)
    return ((recent - even).square().sum(1, keepdim=True) * (2 / usual)).clamp_max(1)


def scale(classes: int) -> float:
    """The logits that all the votes together are worth, in a term that is linear in them.

    Unlike a logarithm, such a term cannot overturn a sure answer. Shares are smaller among more classes, but
    a few voters cannot tell many apart.
    """
    return float(min(classes, SPANS[-1]) ** 0.5)


def lasting_mix(probabilities: Tensor) -> Tensor:
    return probabilities.mean(0) + 0.02 / probabilities.shape[1]


def foresight(probabilities: Tensor) -> list[float]:
    """For each span, the mean log-likelihood that the latest rows gain from the votes around them."""
    latest = probabilities[-PART:]
    gains = (latest * excess(latest, len(latest), lasting_mix(probabilities))).sum(2)
    return gains.clamp_min(1e-3).log().mean(1).tolist()


def autocorrelation(values: Tensor) -> float:
    """Of each row with the one before, over all columns together."""
    centred = values - values.mean(0)
    return float((centred[1:] * centred[:-1]).sum() / (centred.square().sum() + 1e-12))


def persistence(features: Tensor, scores: Tensor) -> float:
    """How much more a row's scores resemble the last row's than the rest of its features do.

    The scores hold the class and some noise, and the rest mostly noise. So this is positive where the class
    outlasts the noise, as in runs, and negative where the noise outlasts the class, as when a sensor drifts.
    """
    scores = scores - scores.mean(1, keepdim=True)
    scores, features = (part.double() - part.mean(0) for part in (scores, features))
    products = scores.T @ scores
    ridge = (1e-6 * products.trace() + 1e-12) * torch.eye(len(products))
    explained = scores @ torch.linalg.solve_ex(products + ridge, scores.T @ features).result
    return autocorrelation(scores) - autocorrelation(features - explained)


def dependence(scores: Tensor) -> float:
    """The correlation of a row's scores with those of the row before, where both are given one class.

    Runs of one class alone leave it at 0. Above that, neighbours err alike, as the frames of one scene or the
    readings of one day do.
    """
    scores, predicted = scores - scores.mean(1, keepdim=True), scores.argmax(1)
    residuals = within_classes(scores, predicted)
    same = predicted[1:] == predicted[:-1]
    before, after = residuals[:-1][same], residuals[1:][same]
    # A few such pairs say little, so the result leans on 0 by as much as four rows.
    spread = (before.square().sum() + after.square().sum()) / 2 + 4 * residuals.square().sum() / len(scores)
    return float((before * after).sum() / (spread + 1e-12))
