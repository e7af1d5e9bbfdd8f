"""The 15 common corruptions of Hendrycks and Dietterich (2019), at the constants of CIFAR-10-C."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ofu.data.corruptions.frost import read_photographs
from ofu.data.corruptions.pixels import to_bytes
from ofu.data.corruptions.table import CORRUPTIONS, choose_parameters
from ofu.errors import OfuError

__all__ = ["NAMES", "corrupt"]

NAMES: tuple[str, ...] = tuple(CORRUPTIONS)
"""The corruptions in the benchmark's standard order."""

_CHUNK_PIXELS = 2**17
"""A large batch is corrupted in parts of this size, which bounds the memory taken by intermediate results."""


def corrupt(
    images: Tensor,
    name: str,
    severity: int = 5,
    *,
    generator: torch.Generator,
    parameters: float | Sequence[float] | None = None,
    frost_folder: str | Path | None = None,
) -> Tensor:
    """Return a corrupted copy of uint8 `images` (N, C, H, W), grey or RGB, of any size.

    Every draw comes from `generator`, a CPU generator. `parameters` are raw values that replace the
    severity's row. Frost uses the photographs in `frost_folder`, or else a procedural texture; the other
    corruptions ignore the folder. An empty batch checks all the arguments and computes nothing.

    Examples:
        >>> images = torch.full((2, 3, 32, 32), 100, dtype=torch.uint8)
        >>> corrupt(images, "brightness", parameters=0.2, generator=torch.Generator()).unique()
        tensor([151], dtype=torch.uint8)
    """
    values = choose_parameters(name, severity, parameters)
    _check_images(images)
    apply = CORRUPTIONS[name].apply
    if name == "frost" and frost_folder is not None:
        folder = Path(frost_folder).expanduser()
        apply = partial(apply, photographs=read_photographs(folder, *images.shape[1:]))
    result = torch.empty(images.shape, dtype=torch.uint8, device=images.device)
    chunk = max(1, _CHUNK_PIXELS // (images.shape[2] * images.shape[3]))
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(images), chunk):
            x = images[start : start + chunk].cpu().contiguous() / 255
            result[start : start + chunk] = to_bytes(apply(x, generator, *values))
    return result


def _check_images(images: Tensor) -> None:
    shape = tuple(images.shape)
    if images.dtype != torch.uint8 or len(shape) != 4 or shape[1] not in (1, 3) or 0 in shape[2:]:
        raise OfuError(
            "Corruptions take a uint8 tensor of shape (N, C, H, W) with 1 or 3 channels, "
            f"not {images.dtype} of shape {shape}."
        )
