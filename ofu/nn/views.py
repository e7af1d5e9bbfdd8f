"""The augmentation of CoTTA, RoTTA, ROID and TRIBE."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

LUMA = torch.tensor([0.299, 0.587, 0.114])


def teacher_view(pixels: Tensor, draw: torch.Generator, mild: bool = False) -> Tensor:
    """Colour, gamma, an affine map, blur, a flip and noise, on images in [0, 1].

    All but the noise is drawn once for the batch, whose statistics would otherwise mix different changes.
    ROID's `mild` view has no blur or noise, and fills its borders by reflection.
    """

    def between(low: float, high: float) -> float:
        return low + (high - low) * float(torch.rand((), generator=draw))

    x = (pixels.float().clamp(0, 1) * between(0.6, 1.4)).clamp_(0, 1)
    x = torch.lerp(x.mean((1, 2, 3), keepdim=True), x, between(0.7, 1.3)).clamp_(0, 1)
    if x.shape[1] == 3:
        colours = _colour_matrix(between(0.5, 1.5), between(-0.06, 0.06))
        x = torch.einsum("dc,bchw->bdhw", colours.to(x.device, non_blocking=True), x).clamp_(0, 1)
    x = x.pow(between(0.7, 1.3))

    height, width = x.shape[2:]
    angle, zoom = math.radians(between(-15, 15)), between(0.9, 1.1)
    cos, sin, mirror = math.cos(angle) / zoom, math.sin(angle) / zoom, math.copysign(1, between(-1, 1))
    # The grid's coordinates span 2 along each side, so these shifts reach an eighth of a side.
    transform = torch.tensor(
        [
            [mirror * cos, -sin * height / width, between(-0.25, 0.25)],
            [mirror * sin * width / height, cos, between(-0.25, 0.25)],
        ]
    ).to(x.device, non_blocking=True)
    grid = F.affine_grid(transform[None], [1, 1, height, width], align_corners=False)
    borders = "reflection" if mild else "border"
    x = F.grid_sample(x, grid.expand(len(x), -1, -1, -1), padding_mode=borders, align_corners=False)

    if not mild:
        x = _blur(x, between(0.001, 0.5))
        x.add_(torch.randn(x.shape, device=x.device, generator=on_device(draw, x.device)), alpha=0.005)
    # Written into the input's memory layout, which the model may be faster in.
    return torch.empty_like(pixels, dtype=x.dtype).copy_(x.clamp_(0, 1))


def on_device(draw: torch.Generator, device: torch.device) -> torch.Generator:
    """A generator seeded from `draw`, for draws too large to send from the CPU."""
    return torch.Generator(device).manual_seed(int(torch.randint(2**62, (), generator=draw)))


def _colour_matrix(saturation: float, hue: float) -> Tensor:
    """Scale each colour's distance from its grey, then rotate it about the grey axis by `hue` turns."""
    cross = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    angle = 2 * math.pi * hue
    rotation = torch.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
    return rotation @ torch.lerp(LUMA.expand(3, 3), torch.eye(3), saturation)


def _blur(x: Tensor, sigma: float) -> Tensor:
    """A Gaussian of three taps: at σ ≤ 0.5 the next would weigh under 0.0003."""
    tap = math.exp(-0.5 / sigma**2)
    share = 2 * tap / (1 + 2 * tap)
    if share < 1e-4:
        return x
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")
    x = torch.lerp(x[:, :, 1:-1], (x[:, :, :-2] + x[:, :, 2:]) / 2, share)
    return torch.lerp(x[..., 1:-1], (x[..., :-2] + x[..., 2:]) / 2, share)
