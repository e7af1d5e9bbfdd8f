"""Augmentations of whole batches, on the batch's device. Draws come from a CPU generator."""

import torch
import torch.nn.functional as F
from torch import Tensor


def uniform(low: float, high: float, like: Tensor, draw: torch.Generator) -> Tensor:
    """One value an image, shaped to broadcast over it."""
    values = torch.empty(len(like), 1, 1, 1).uniform_(low, high, generator=draw)
    return values.to(like.device, non_blocking=True)


def shift_and_flip(images: Tensor, draw: torch.Generator, shift: float, flip: bool) -> Tensor:
    """Move each image by up to `shift` of its side, with mirrored borders, and mirror half of them."""
    count, _, height, width = images.shape
    rows, columns = (_shifted(side, count, round(shift * side), draw) for side in (height, width))
    if flip:
        columns = torch.where(torch.rand(count, 1, generator=draw) < 0.5, columns.flip(1), columns)
    source = (torch.arange(count)[:, None, None] * height + rows[:, :, None]) * width + columns[:, None, :]
    pixels = images.permute(0, 2, 3, 1).flatten(0, 2)
    moved = pixels.index_select(0, source.flatten().to(images.device, non_blocking=True))
    return moved.view(count, height, width, -1).permute(0, 3, 1, 2)


def _shifted(side: int, count: int, reach: int, draw: torch.Generator) -> Tensor:
    index = (torch.arange(side) + torch.randint(-reach, reach + 1, (count, 1), generator=draw)).abs()
    return (side - 1 - (side - 1 - index).abs()).clamp_min(0)


def contrastive_view(pixels: Tensor, draw: torch.Generator) -> Tensor:
    """A random crop, flip and colour change of images in [0, 1]."""
    scale = uniform(0.3, 1, pixels, draw).sqrt().flatten()
    mirror = uniform(-1, 1, pixels, draw).sign().flatten()
    dx, dy = (uniform(-1, 1, pixels, draw).flatten() * (1 - scale) for _ in range(2))
    zero = torch.zeros_like(scale)
    transform = torch.stack([scale * mirror, zero, dx, zero, scale, dy], 1).view(-1, 2, 3)
    grid = F.affine_grid(transform, list(pixels.shape), align_corners=False)
    x = F.grid_sample(pixels.float(), grid.float(), padding_mode="border", align_corners=False)
    x = x * uniform(0.6, 1.4, x, draw)
    x = torch.lerp(x.mean((1, 2, 3), keepdim=True), x, uniform(0.6, 1.4, x, draw))
    saturation = uniform(0.6, 1.4, x, draw) * (uniform(0, 1, x, draw) > 0.2)
    return torch.lerp(x.mean(1, keepdim=True), x, saturation).clamp(0, 1)
