"""Labelled images as 8-bit tensors, and how they become a model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ofu.errors import OfuError, check_number
from ofu.limits import MAX_SIDE, check_limit
from ofu.nn.normalise import Normalisation


@dataclass(frozen=True)
class Geometry:
    """The shape that every image is brought to. With no `size`, the data's own is used."""

    size: tuple[int, int] | None = None
    channels: int = 3
    crop: float = 1.0
    resize: str = "fit"
    """`fit` crops and scales in one step. `center` scales the shorter side to size / crop and then cuts out
    the middle, as torchvision and timm do; `center_floor` rounds the margins down, as Hugging Face does.
    `squash` scales both sides, so it does not keep the image's shape."""
    interpolation: str = "bilinear"
    fast_decode: bool = field(default=True, compare=False)
    """Whether a JPEG far larger than `size` is decoded at a reduced size, which changes pixels slightly."""

    @classmethod
    def of(cls, size: int | Sequence[int] | None, channels: int = 3, crop: float = 1.0) -> "Geometry":
        """Check a user's values. `size` is one side, or height and width."""
        if channels not in (1, 3):
            raise OfuError(f"channels must be 1 or 3, not {channels!r}.")
        check_number("crop", crop, 0, 1, above=True)
        if size is None:
            return cls(None, channels, crop)
        sides = list(size) if isinstance(size, Sequence) else [size, size]
        if len(sides) != 2:
            raise OfuError(f"size must be a number or [height,width], not {size!r}.")
        for side in sides:
            check_number("size", side, 1, whole=True)
            check_limit("The image side", side, MAX_SIDE)
        return cls((sides[0], sides[1]), channels, crop)


@dataclass(frozen=True)
class ImageSet:
    """Some rows of `pixels`, which may be mapped from disk and shared with other sets."""

    pixels: Tensor
    rows: Tensor
    labels: Tensor
    names: list[str]
    origin: str
    """Changes whenever `pixels` do."""

    @classmethod
    def whole(cls, pixels: Tensor, labels: Tensor, names: list[str], origin: str) -> "ImageSet":
        return cls(pixels, torch.arange(len(pixels)), labels.long(), names, origin)

    def __len__(self) -> int:
        return len(self.rows)

    def images(self, index: Tensor) -> Tensor:
        return self.pixels[self.rows[index].to(self.pixels.device, non_blocking=True)]

    def subset(self, mask: Tensor) -> "ImageSet":
        names = [name for name, keep in zip(self.names, mask.tolist(), strict=True) if keep]
        return replace(self, rows=self.rows[mask], labels=self.labels[mask], names=names)

    def near(self, device: torch.device) -> "ImageSet":
        """On a GPU when the set takes under a quarter of its free memory; otherwise batches are streamed."""
        if (
            device.type != "cuda"
            or len(self) * self.pixels[0].numel() > torch.cuda.mem_get_info(device)[0] / 4
        ):
            return self
        return replace(self, pixels=self.pixels[self.rows].to(device), rows=torch.arange(len(self)))

    def marginal(self, classes: int) -> Tensor:
        return self.labels.bincount(minlength=classes).double() / len(self)

    def normalisation(self) -> Normalisation:
        """Each channel's mean and deviation, from a spread of about ten million pixels."""
        count = min(len(self), max(1, 10**7 // self.pixels[0, 0].numel()))
        x = self.images(torch.linspace(0, len(self) - 1, count).long()) / 255
        std, mean = torch.std_mean(x, (0, 2, 3))
        return Normalisation(mean.tolist(), std.clamp_min(1 / 255).tolist())
