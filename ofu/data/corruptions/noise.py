"""Noise, drawn for each value of each pixel whatever the image's size."""

import torch
from torch import Generator, Tensor


def gaussian_noise(x: Tensor, generator: Generator, sigma: float) -> Tensor:
    return x.add(torch.randn(x.shape, generator=generator), alpha=sigma)


def shot_noise(x: Tensor, generator: Generator, photons: float) -> Tensor:
    return torch.poisson(x * photons, generator) / photons


def impulse_noise(x: Tensor, generator: Generator, fraction: float) -> Tensor:
    draw = torch.rand(x.shape, generator=generator)
    return x.masked_fill(draw < fraction, 1).masked_fill_(draw < fraction / 2, 0)
