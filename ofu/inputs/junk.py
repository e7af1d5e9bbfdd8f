"""Junk frames: the blank pictures and the static that a faulty camera sends."""

from typing import TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Array = TypeVar("Array", Tensor, np.ndarray)
"""NumPy's calls cost less for a few thumbnails, and torch can judge them without waiting for a GPU."""

SIDE = 16
LEAST_CORRELATION = 0.2
"""Between neighbouring cells of a 16 × 16 thumbnail. In static it is 0, give or take 0.05."""


def is_image(x: Tensor) -> bool:
    """Whether a batch is (N, C, H, W), with enough pixels to have a spectrum."""
    return x.ndim == 4 and x.shape[1] <= 16 and min(x.shape[2:]) >= 8


def thumbnails(x: Tensor, side: int) -> Tensor:
    """(N, h, w): the mean over the channels and over cells that do not overlap, some `side` each way."""
    first, *others = x.float().unbind(1)
    grey = sum(others, first) / x.shape[1] if others else first  # `mean` is slow over channels that are last.
    cell = [max(1, length // side) for length in x.shape[2:]]
    return grey if cell == [1, 1] else F.avg_pool2d(grey[:, None], cell)[:, 0]


def junk_kinds(grey: Array, least: float = LEAST_CORRELATION) -> tuple[Array, Array]:
    """Which thumbnails are of one shade, and which are white noise, as a dark sensor gives too."""
    _, height, width = grey.shape
    cells, axes = height * width, (1, 2)
    mean = grey.sum(axes) / cells
    variance = ((grey - mean[:, None, None]) ** 2).sum(axes) / (cells - 1)
    down = ((grey[:, 1:] - grey[:, :-1]) ** 2).sum(axes) / (2 * (cells - width))
    across = ((grey[:, :, 1:] - grey[:, :, :-1]) ** 2).sum(axes) / (2 * (cells - height))
    # Fine stripes correlate negatively across and positively along, which must not cancel.
    covariance = (abs(variance - down) + abs(variance - across)) / 2
    # A smaller picture has too few cells to tell a texture from noise.
    return variance <= 1e-10 * mean**2, (covariance < least * variance) & (min(height, width) >= SIDE)


def blank_and_static(grey: Tensor, least: float = LEAST_CORRELATION) -> Tensor:
    """(2, N): the `junk_kinds`, without waiting for the device."""
    return torch.stack(junk_kinds(grey, least))
