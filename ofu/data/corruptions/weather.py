"""Snow, fog and brightness. Frost has a file of its own."""

import torch
from torch import Generator, Tensor

from ofu.data.corruptions import pixels


def snow(
    x: Tensor,
    generator: Generator,
    mean: float,
    deviation: float,
    zoom: float,
    cut: float,
    radius: float,
    sigma: float,
    keep: float,
) -> Tensor:
    """Whiten the image, and add the streaked peaks of a Gaussian field, once upright and once upside down."""
    count, _, height, width = x.shape
    field = torch.randn(count, 1, *pixels.coarse_size(height, width), generator=generator)
    field = pixels.zoom(mean + deviation * field, zoom)
    flakes = pixels.to_bytes(field * (field >= cut)) / 255
    flakes = pixels.streak(flakes, radius, sigma, pixels.uniform(-135, -45, (count,), generator))
    flakes = pixels.to_bytes(flakes) / 255
    whitened = torch.maximum(x, 1.5 * pixels.to_grey(x) + 0.5).lerp_(x, keep)
    return whitened + pixels.stretch(flakes + flakes.flip(2, 3), height, width)


def fog(x: Tensor, generator: Generator, amount: float, decay: float) -> Tensor:
    """(x + a·P)·M / (M + a), for a fractal P in [0, 1] and the image's maximum M."""
    cloud = pixels.stretch(_diamond_square(len(x), decay, generator), *x.shape[2:])
    peak = x.amax((1, 2, 3), keepdim=True)
    return x.add(cloud, alpha=amount).mul_(peak / (peak + amount).clamp_min(1e-6))


def _diamond_square(count: int, decay: float, generator: Generator) -> Tensor:
    """Wrap-around fractals of CIFAR's size in [0, 1], whose noise falls by decay² at each level."""
    grid = torch.zeros(count, 1, 1)
    amplitude = 1.0
    while (side := grid.shape[1]) < pixels.SIDE:
        noise = pixels.uniform(-amplitude, amplitude, (3, *grid.shape), generator)
        down, across = grid + grid.roll(-1, 1), grid + grid.roll(-1, 2)
        centres = (down + down.roll(-1, 2)) / 4 + noise[0]
        finer = torch.empty(count, 2 * side, 2 * side)
        finer[:, 0::2, 0::2] = grid
        finer[:, 1::2, 1::2] = centres
        finer[:, 0::2, 1::2] = (across + centres + centres.roll(1, 1)) / 4 + noise[1]
        finer[:, 1::2, 0::2] = (down + centres + centres.roll(1, 2)) / 4 + noise[2]
        grid = finer
        amplitude /= decay**2
    grid -= grid.amin((1, 2), keepdim=True)
    return (grid / grid.amax((1, 2), keepdim=True))[:, None]


def brightness(x: Tensor, generator: Generator, amount: float) -> Tensor:
    """Add to HSV's value, the largest channel. Hue and saturation fix the other channels' ratios to it."""
    # The offset gives black, which has no hue, the ratios of grey.
    x = x + 1e-12
    value = x.amax(1, keepdim=True)
    return x / value * (value + amount).clamp_(max=1)
