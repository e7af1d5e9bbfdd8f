"""Noticing from the features alone that a stream has changed, which begins a new epoch.

A change of the class mix must not count. So each row is described by how it differs from others that were
given the same class, and by its likeness to the source, which is 1 on source images of any class.
"""

import torch
from torch import Tensor

from ofu.core.graph import within_classes

RUN = 16
"""Rows are averaged in runs of this many, and a change is looked for between any two runs."""
LEAST_BEFORE, LEAST_AFTER = 6, 3
"""In runs."""
SIGNIFICANT = 25
"""The squared distance between the two sides' means, over what the runs' own variation would cause."""
MOVED = 0.3
"""A class has moved if that distance is this share of the variance within a class."""
UNLIKE, LIKE = 0.1, 0.03
"""A shift begins or ends where the mean likeness is so far from 1 on one side, and so near on the other."""


def _sides(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each cut: the means of (N, D) values before and after it, and how significant their distance is."""
    runs = values[len(values) % RUN :].unflatten(0, (-1, RUN)).mean(1)
    runs, count = runs - (mean := runs.mean(0)), len(runs)
    earlier = torch.arange(LEAST_BEFORE, count - LEAST_AFTER + 1)
    sums = runs.cumsum(0)[earlier - 1]
    explained = sums.square().sum(1) * count / (earlier * (count - earlier))
    noise = (runs.square().sum() - explained).clamp_min(1e-12) / (count - 2)
    # Where each run resembles the last, as in a slow wander, fewer of them count.
    steps = runs.diff(dim=0).square().sum(1).median() / 2
    significance = explained / noise * (steps / noise).clamp_max(1)
    return mean + sums / earlier[:, None], mean - sums / (count - earlier)[:, None], significance


def rows_since_change(features: Tensor, predicted: Tensor, likeness: Tensor) -> int:
    """How many of these rows, oldest first, came after a change. It is 0 if there was none."""
    if len(features) < RUN * (LEAST_BEFORE + LEAST_AFTER):
        return 0
    residuals = within_classes(features, predicted)
    before, after, by_features = _sides(residuals)
    by_features = by_features * ((before - after).square().sum(1) > MOVED * residuals.square().sum(1).mean())
    before, after, by_likeness = _sides(likeness[:, None] - 1)
    near, far = torch.cat([before, after], 1).abs().aminmax(dim=1)
    best, cut = by_features.maximum(by_likeness * ((near < LIKE) & (far > UNLIKE))).max(0)
    return RUN * (len(features) // RUN - LEAST_BEFORE - int(cut)) if best > SIGNIFICANT else 0
