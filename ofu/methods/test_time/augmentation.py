"""Random views of a stream batch, for the methods that compare an image with an augmented copy."""

import warnings

import torch
from torch import Tensor

from ofu.engine.context import Context
from ofu.errors import OfuError, OfuWarning
from ofu.nn.views import teacher_view


def check_images(x: Tensor, method: str, remedy: str) -> None:
    """Refuse a batch that cannot be augmented. Call it while predicting, before any state has changed."""
    if x.ndim != 4:
        raise OfuError(
            f"{method} augments images (B, C, H, W), not the shape {tuple(x.shape)}. Set {remedy}."
        )


def augmented(context: Context, x: Tensor, draw: torch.Generator, mild: bool = False) -> Tensor:
    """One view of a batch of model inputs. Its pixels are clipped, so the normalisation is undone first."""
    pixels = context.normalisation.undo(x)
    if (pixels - 0.5).abs().max() > 1:
        message = "This method augments images in [0, 1], and these lie far outside. Give mean= and std=."
        warnings.warn(message, OfuWarning, stacklevel=2)
    return context.normalisation(teacher_view(pixels, draw, mild))
