"""Contrast, elastic warping, pixelation and JPEG."""

from collections.abc import Callable
from io import BytesIO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Generator, Tensor

from ofu.data.corruptions import pixels

ANCHOR = 10 / pixels.SIDE
"""How far the three points that define the affine map lie from the centre, as a share of the shorter side."""


def contrast(x: Tensor, generator: Generator, factor: float) -> Tensor:
    return torch.lerp(x.mean((2, 3), keepdim=True), x, factor)


def elastic_transform(x: Tensor, generator: Generator, alpha: float, sigma: float, jitter: float) -> Tensor:
    """A random affine map, then a smooth random displacement. Lengths are shares of the shorter side."""
    count, _, height, width = x.shape
    side = min(height, width)
    size = torch.tensor([width, height])
    positions = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"), -1)

    # The map that takes three jittered points back to their anchors says where each output pixel looks.
    anchors = ANCHOR * torch.tensor([[1, 1], [1, -1], [-1, -1]]).expand(count, 3, 2)
    jittered = F.pad(anchors + pixels.uniform(-jitter, jitter, (count, 3, 2), generator), (0, 1), value=1)
    inverse = torch.linalg.solve(jittered, anchors)
    centred = F.pad((positions - size // 2) / side, (0, 1), value=1)
    source = (centred.flatten(0, 1) @ inverse).view(count, height, width, 2) * side + size // 2
    # The two settings of align_corners mirror about the edge pixel's centre and its outer side, as the
    # benchmark's two resamplings do.
    grid = 2 * source / (size - 1).clamp_min(1) - 1
    x = F.grid_sample(x, grid, padding_mode="reflection", align_corners=True)

    coarse = pixels.coarse_size(height, width)
    sigma *= min(coarse)
    field = pixels.uniform(-alpha * side, alpha * side, (count, 2, *coarse), generator)
    field = pixels.gaussian_blur(field, sigma, int(3 * sigma + 0.5), "symmetric")
    source = positions + pixels.stretch(field, height, width).permute(0, 2, 3, 1)
    return F.grid_sample(x, (2 * source + 1) / size - 1, padding_mode="reflection", align_corners=False)


def pixelate(x: Tensor, generator: Generator, scale: float) -> Tensor:
    height, width = x.shape[2:]
    rows, columns = (max(1, int(length * scale)) for length in pixels.coarse_size(height, width))
    box = Image.Resampling.BOX
    return _through_pillow(x, lambda image: image.resize((columns, rows), box).resize((width, height), box))


def jpeg_compression(x: Tensor, generator: Generator, quality: int) -> Tensor:
    def round_trip(image: Image.Image) -> Image.Image:
        file = BytesIO()
        image.save(file, "JPEG", quality=quality)
        return Image.open(file, formats=["JPEG"])

    return _through_pillow(x, round_trip)


def _through_pillow(x: Tensor, change: Callable[[Image.Image], Image.Image]) -> Tensor:
    arrays = pixels.to_bytes(x).permute(0, 2, 3, 1).contiguous()
    changed = np.stack([np.asarray(change(Image.fromarray(array))) for array in arrays.squeeze(3).numpy()])
    return torch.from_numpy(changed).view(arrays.shape).permute(0, 3, 1, 2) / 255
