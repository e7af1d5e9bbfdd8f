"""Defocus, glass, motion and zoom blur."""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from ofu.data.corruptions import pixels

ZOOM_STEP = 0.01


def defocus_blur(x: Tensor, generator: Generator, radius: float, sigma: float) -> Tensor:
    """Filter by a disk that is smoothed by a 3×3 Gaussian."""
    reach = int(radius) + 1
    offsets = torch.arange(-reach, reach + 1)
    disk = offsets[:, None] ** 2 + offsets**2 <= radius**2
    kernel = pixels.gaussian_blur((disk / disk.sum())[None, None], sigma, 1, "repeat")[0]
    # Stretching the finished kernel keeps the severities in order. Scaling its radius would not, because the
    # first three disks are one pixel whatever their radius says.
    spread = _spread(offsets, pixels.length_scale(*x.shape[2:]))
    kernel = torch.einsum("ai,nij,bj->nab", spread, kernel, spread)
    centre = len(spread) // 2
    return pixels.correlate(x, kernel, centre, centre, "mirror")


def _spread(offsets: Tensor, scale: float) -> Tensor:
    """The share of each cell, `scale` pixels wide and centred at `offsets`, that falls in each pixel."""
    reach = math.ceil(len(offsets) * scale / 2 - 0.5)
    edges = torch.arange(-reach, reach + 2) - 0.5
    return (edges[:, None] / scale - offsets).clamp(-0.5, 0.5).diff(dim=0)


def glass_blur(x: Tensor, generator: Generator, sigma: float, reach: int, passes: int) -> Tensor:
    """Blur, replace each pixel by a random neighbour `passes` times, and blur again."""
    count, _, height, width = x.shape
    scale = pixels.length_scale(height, width)
    rows, columns = pixels.coarse_size(height, width)
    cells = torch.arange(rows * columns)
    source = cells.expand(count, -1)
    for _ in range(passes):
        source = source.gather(1, _sweep(count, rows, columns, reach, generator))
    if scale > 1:
        source = _stretch_moves(source.view(count, rows, columns), height, width)
    radius = int(4 * sigma * scale + 0.5)
    blurred = pixels.to_bytes(pixels.gaussian_blur(x, sigma * scale, radius, "repeat")).flatten(2)
    moved = blurred.gather(2, source[:, None].expand_as(blurred)).view(x.shape)
    return pixels.gaussian_blur(moved / 255, sigma * scale, radius, "repeat")


def _sweep(count: int, rows: int, columns: int, reach: int, generator: Generator) -> Tensor:
    """Where each pixel's value comes from, after the benchmark's sweep from the last pixel to the first.

    The benchmark means to swap neighbours, but swaps NumPy views and so copies the neighbour.
    """
    cells = torch.arange(rows * columns)
    neighbour = cells.repeat(count, 1)
    swept = neighbour.view(count, rows, columns)
    swept = swept[:, reach + 1 : rows - reach + 1, reach + 1 : columns - reach + 1]
    down, right = torch.randint(-reach, reach, (2, *swept.shape), generator=generator)
    swept += down * columns + right
    # A later neighbour has been overwritten already, so follow it to the pixel that copied an original.
    link = torch.maximum(neighbour, cells)
    while not torch.equal(further := link.gather(1, link), link):
        link = further
    return neighbour.gather(1, link)


def _stretch_moves(source: Tensor, height: int, width: int) -> Tensor:
    """Turn flat source positions of coarse cells into those of pixels: each cell moves in one piece."""
    rows, columns = source.shape[1:]
    down = (source // columns - torch.arange(rows)[:, None]) * (height / rows)
    right = (source % columns - torch.arange(columns)) * (width / columns)
    moves = F.interpolate(torch.stack([down, right], 1).round(), (height, width), mode="nearest-exact").long()
    row = (moves[:, 0] + torch.arange(height)[:, None]).clamp_(0, height - 1)
    column = (moves[:, 1] + torch.arange(width)).clamp_(0, width - 1)
    return (row * width + column).flatten(1)


def motion_blur(x: Tensor, generator: Generator, radius: float, sigma: float) -> Tensor:
    scale = pixels.length_scale(*x.shape[2:])
    return pixels.streak(x, radius * scale, sigma * scale, pixels.uniform(-45, 45, (len(x),), generator))


def zoom_blur(x: Tensor, generator: Generator, largest: float) -> Tensor:
    """Average the image with its zooms by 1.00, 1.01, ... up to `largest`."""
    count = round((largest - 1) / ZOOM_STEP) + 1
    # As the channels of one image, stored last, all the planes share each pixel's interpolation weights.
    planes = x.flatten(0, 1)[None].contiguous(memory_format=torch.channels_last)
    total = planes.clone()
    for step in range(count):
        total += pixels.zoom(planes, 1 + step * ZOOM_STEP)
    return total.div_(count + 1).reshape(x.shape)
