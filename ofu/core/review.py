"""Choosing the images that are most worth labelling."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EVEN_SHARE = 0.5
"""This share of each draw is spread evenly. Labels say nothing about images that could not be chosen."""
POOL = 256
"""A review chooses among the images since the last one, and at least this many."""
SHARPNESS = 3.5
"""How fast similarity falls with the cosine between two images' features."""


def similarity(first: Tensor, second: Tensor) -> Tensor:
    """The Gaussian kernel between two sets of unit vectors."""
    return (SHARPNESS * (first @ second.T - 1)).exp()


class Draw(NamedTuple):
    chosen: Tensor
    """In the order drawn."""
    priorities: Tensor
    """Each image's chance at the last draw that it took part in, over an even chance."""


def draw(
    margins: Tensor,
    disputed: Tensor,
    disputed_share: float,
    features: Tensor,
    known: Tensor,
    count: int,
    generator: torch.Generator,
    free: Tensor | None = None,
) -> Draw:
    """Choose `count` of some images at random, with chances that are recorded.

    At least `disputed_share` of the chance goes to the `disputed` images, on which the method and the frozen
    model differ, and evenly, so that the referee needs no weights. The rest prefers images whose two
    likeliest classes are close, with many others like them, and with none like them among the `known`.
    Those that are `free` may be drawn too, and do not count.
    """
    units, known = (F.normalize(part - features.mean(0), dim=1) for part in (features, known))
    alike = similarity(units, units)
    worth = (1 - margins).clamp_min(0) ** 3 * alike.mean(1) + 1e-12
    covered = similarity(units, known).amax(1) if len(known) else torch.zeros(len(units))
    remaining, priorities, chosen = torch.ones(len(units), dtype=torch.bool), torch.ones(len(units)), []
    while count:
        value, differs = (worth * ((1 - covered).square() + 1e-4))[remaining], disputed[remaining]
        value = (1 - EVEN_SHARE) * value / value.mean() + EVEN_SHARE
        if differs.any():
            least = disputed_share / (1 - disputed_share) * value[~differs].sum()
            value[differs] = value[differs].sum().maximum(least) / differs.sum()
        priorities[remaining] = value / value.mean()
        chosen.append(int(torch.multinomial(priorities * remaining, 1, generator=generator)))
        remaining[chosen[-1]] = False
        count -= free is None or not free[chosen[-1]]
        covered = covered.maximum(alike[chosen[-1]])
    return Draw(torch.tensor(chosen), priorities)
