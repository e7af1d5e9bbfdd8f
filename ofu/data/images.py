"""Finding image files, and decoding them upright to 8-bit tensors."""

import os
import re
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ofu.errors import OfuError
from ofu.limits import MAX_FILE_PIXELS, check_limit

SUFFIXES = (
    ".avif",
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
)
_NUMBERS = re.compile(r"(\d+)")


def is_clutter(name: str) -> bool:
    """Whether a file or folder was left by an operating system or an editor."""
    return name.startswith(".") or name in {"__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini"}


def canonical(name: str) -> str:
    """One spelling for accented names, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)


def natural_key(name: str) -> tuple[list[int | str], str]:
    """Sorts `frame2` before `frame10`."""
    parts: list[Any] = _NUMBERS.split(canonical(name).casefold())
    parts[1::2] = map(int, parts[1::2])
    return parts, name


def list_images(folder: str | Path) -> list[str]:
    return list(filter(is_image, list_files(folder)))


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def list_files(folder: str | Path) -> list[str]:
    """The relative path of every file at or below `folder`, clutter aside, in natural order of names."""
    if not Path(folder).is_dir():
        raise OfuError(f"{folder} does not exist, or is not a folder.")
    return list(_files_below(Path(folder), "", ()))


def _files_below(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Strings, since making a Path of each name would take longer than all the rest."""
    if (real := folder.resolve()) in above:  # A link back to an enclosing folder.
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: natural_key(entry.name)):
        if is_clutter(entry.name):
            continue
        if entry.is_dir():
            yield from _files_below(folder / entry.name, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name


def read_image(
    path: str | Path, channels: int = 3, size: tuple[int, int] | None = None, crop: float = 1.0
) -> Tensor:
    """Decode a file to uint8 (channels, height, width). See `fit` for `size` and `crop`."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            check_limit(f"The pixel count of {path}", file.width * file.height, MAX_FILE_PIXELS)
            image = ImageOps.exif_transpose(file)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise OfuError(f"Cannot read the image {path}: {error}") from error
    if image.mode == "F":
        raise OfuError(f"{path} has floating-point pixels of unknown range. Save it with 8 or 16 bits.")
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16-bit grey at 255.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return fit(image, channels, size, crop)


def fit(image: Image.Image, channels: int, size: tuple[int, int] | None, crop: float = 1.0) -> Tensor:
    """Scale the central `crop` share of the image to cover `size` (height, width), and trim the rest."""
    image = image.convert("L" if channels == 1 else "RGB")
    if size is not None:
        image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR, bleed=(1 - crop) / 2)
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
