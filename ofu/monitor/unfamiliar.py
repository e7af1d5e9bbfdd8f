"""Which images are like no source class."""

import torch
from torch import Tensor

from ofu.monitor.reference import Reference

CONTEXT = 48
"""An image is compared with at least this many of the latest, its own batch included."""


def outliers(likeness: Tensor, earlier: Tensor, reference: Reference) -> tuple[Tensor, Tensor]:
    """The rows whose likeness is unusually low, and what to pass as `earlier` for the next batch.

    A shift makes all of a stream less like the source, and more varied in that. So the threshold, which is
    the validation data's, falls with the square of the stream's lower quartile. Nothing here waits for a GPU.
    """
    latest = torch.cat([earlier, likeness])[-max(CONTEXT, len(likeness)) :]
    quartile = latest.sort().values[len(latest) // 4].clamp_max(reference.quartile)
    return likeness < quartile.square() * (reference.rare / reference.quartile**2), latest[-CONTEXT:]
