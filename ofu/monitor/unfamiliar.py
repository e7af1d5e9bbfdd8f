"""Which images are like no source class."""

import torch
from torch import Tensor

from ofu.monitor.reference import Reference

CONTEXT = 64
"""An image is compared with this many of the latest, its own batch included."""
DEVIATIONS = 2.5


def outliers(raw: Tensor, usable: Tensor, earlier: Tensor, reference: Reference) -> tuple[Tensor, Tensor]:
    """The rows whose largest logit is unusually small, and what to pass as `earlier` for the next batch.

    A shift lowers the logits of a whole stream, so a row must stand out from its stream as well as from the
    validation data. Nothing here waits for the device.
    """
    strength = raw.amax(1).where(usable, reference.strength)
    latest = torch.cat([earlier, strength])[-max(CONTEXT, len(raw)) :]
    usual = latest.sort().values[len(latest) // 2].clamp_max(reference.strength)
    return strength < usual - DEVIATIONS * reference.spread, latest[-CONTEXT:]
