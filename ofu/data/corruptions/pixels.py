"""Image arithmetic that the corruptions share. Batches are floats in [0, 1] of shape (N, C, H, W)."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

SIDE = 32
"""The side of the images for which the constants were chosen."""

Border = Literal["repeat", "mirror", "symmetric"]
"""How `abc` goes on past its end: `abc|cc`, `abc|ba` or `abc|cb`."""


def to_bytes(x: Tensor) -> Tensor:
    """Clip and truncate, as the benchmark does. The margin keeps rounding error from costing a grey level."""
    return (x * 255).add_(0.01).clamp_(0, 255).to(torch.uint8)


def to_grey(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    return 0.299 * x[:, 0:1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:3]


def uniform(low: float, high: float, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)


def length_scale(height: int, width: int) -> float:
    """How many of the image's pixels stand for one of CIFAR's. Never under 1, or blurs would vanish."""
    return max(1.0, min(height, width) / SIDE)


def coarse_size(height: int, width: int) -> tuple[int, int]:
    """The image's size in CIFAR's pixels. Random patterns are drawn at this size and then stretched."""
    scale = length_scale(height, width)
    return round(height / scale), round(width / scale)


def stretch(pattern: Tensor, height: int, width: int) -> Tensor:
    if pattern.shape[2:] == (height, width):
        return pattern
    return F.interpolate(pattern, (height, width), mode="bilinear")


def zoom(x: Tensor, factor: float) -> Tensor:
    """Enlarge the centre bilinearly. Crop and result are rounded to whole pixels as in the benchmark."""
    height, width = x.shape[2:]
    rows, columns = math.ceil(height / factor), math.ceil(width / factor)
    size = round(rows * factor), round(columns * factor)
    enlarged = F.interpolate(_centre(x, rows, columns), size, mode="bilinear", align_corners=True)
    return _centre(enlarged, height, width)


def _centre(x: Tensor, height: int, width: int) -> Tensor:
    top, left = (x.shape[2] - height) // 2, (x.shape[3] - width) // 2
    return x[:, :, top : top + height, left : left + width]


def extend(x: Tensor, dim: int, before: int, after: int, border: Border) -> Tensor:
    """Pad one dimension. Unlike `F.pad`, this can mirror an image that is smaller than its padding."""
    size = x.shape[dim]
    index = torch.arange(-before, size + after)
    if border == "repeat" or size == 1:
        index = index.clamp(0, size - 1)
    elif border == "mirror":
        index = index % (2 * size - 2)
        index = torch.minimum(index, 2 * size - 2 - index)
    else:
        index = index % (2 * size)
        index = torch.minimum(index, 2 * size - 1 - index)
    shape = list(x.shape)
    shape[dim] = len(index)
    return x.gather(dim, index.view(-1, *[1] * (x.ndim - 1 - dim)).expand(shape))


def gaussian_weights(distance: Tensor, sigma: float) -> Tensor:
    weights = torch.exp(-0.5 * (distance / max(sigma, 1e-6)) ** 2)
    return weights / weights.sum()


def gaussian_blur(x: Tensor, sigma: float, radius: int, border: Border) -> Tensor:
    if radius == 0:
        return x
    weights = gaussian_weights(torch.arange(-radius, radius + 1), sigma).tolist()
    for dim in (2, 3):
        padded = extend(x, dim, radius, radius, border)
        x = torch.zeros_like(x)
        for start, weight in enumerate(weights):
            x.add_(padded.narrow(dim, start, x.shape[dim]), alpha=weight)
    return x


def correlate(x: Tensor, kernel: Tensor, top: int, left: int, border: Border) -> Tensor:
    """Filter by one kernel, or one an image, of shape (1 or N, h, w), whose origin is at (top, left).

    The Fourier transform keeps the cost flat as kernels grow with the image.
    """
    height, width = x.shape[2:]
    for dim, before in ((2, top), (3, left)):
        needed = x.shape[dim] + kernel.shape[dim - 1] - 1
        x = extend(x, dim, before, _fast_length(needed) - x.shape[dim] - before, border)
    size = x.shape[2:]
    spectrum = torch.fft.rfft2(x).mul_(torch.fft.rfft2(kernel[:, None], size).conj())
    return torch.fft.irfft2(spectrum, size)[:, :, :height, :width]


def _fast_length(length: int) -> int:
    """Round up to 4, 5, 6 or 7 times a power of two, which the Fourier transform splits well."""
    step = 1 << max(0, length.bit_length() - 3)
    return math.ceil(length / step) * step


def streak(x: Tensor, radius: float, sigma: float, degrees: Tensor) -> Tensor:
    """ImageMagick's motion blur, at one angle an image: half a Gaussian over 2·radius + 1 taps."""
    # Taps past 5σ weigh too little to move a grey level.
    distance = torch.arange(min(2 * math.ceil(radius), math.ceil(5 * sigma)) + 1)
    angle = degrees.deg2rad()[:, None]
    rows, columns = ((distance * step - 0.5).ceil().long() for step in (angle.sin(), angle.cos()))
    top, left = -int(rows.min()), -int(columns.min())
    kernel = torch.zeros(len(x), top + int(rows.max()) + 1, left + int(columns.max()) + 1)
    weights = gaussian_weights(distance, sigma).expand_as(rows)
    kernel.flatten(1).scatter_add_(1, (rows + top) * kernel.shape[2] + columns + left, weights)
    return correlate(x, kernel, top, left, "repeat")
