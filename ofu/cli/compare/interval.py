"""A confidence interval for the mean of a series whose neighbouring values are alike."""

import math
from statistics import NormalDist

import numpy as np

BLOCK_COUNTS = (40, 20, 10)


def half_width(values: np.ndarray, level: float) -> float:
    """Half the width of a two-sided interval, by the method of batch means.

    The series is cut into consecutive blocks, whose means are nearly independent once a block outlasts a
    scene, and Student's interval is taken over those means. How long a scene lasts is not known, so several
    block lengths are tried, single values among them, and the widest interval is kept.
    """
    if len(values) < 2:
        return math.inf
    counts = [len(values), *(count for count in BLOCK_COUNTS if count < len(values))]
    return max(_over_blocks(values, count, level) for count in counts)


def _over_blocks(values: np.ndarray, count: int, level: float) -> float:
    starts = np.arange(count) * len(values) // count
    sums = np.add.reduceat(values - values.mean(), starts)
    deviation = math.sqrt(count / (count - 1) * float(sums @ sums)) / len(values)
    return student_quantile((1 + level) / 2, count - 1) * deviation


def student_quantile(probability: float, degrees: int) -> float:
    """The quantile of Student's t, for a probability above a half, from its integrated density."""
    normal = NormalDist().inv_cdf(probability)
    if degrees > 1000:
        return normal * (1 + (normal**2 + 1) / (4 * degrees))
    # With t = √degrees · tan(θ), the density of θ is proportional to cos(θ)^(degrees − 1).
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(np.interp((2 * probability - 1) * mass[-1], mass, angles))
