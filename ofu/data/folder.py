"""Class folders, decoded once into a memory-mapped cache."""

import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from ofu.data.images import canonical, is_clutter, list_images, read_image
from ofu.data.sets import Geometry, ImageSet
from ofu.errors import OfuError
from ofu.limits import MAX_CLASSES, check_limit
from ofu.storage import cache_folder, replacing

LARGEST_DEFAULT_SIDE = 224


def subfolders(root: Path) -> dict[str, Path]:
    """By name, in code-point order: the class order of torchvision's ImageFolder."""
    if not root.is_dir():
        raise OfuError(f"{root} does not exist, or is not a folder.")
    found = {canonical(p.name): p for p in root.iterdir() if p.is_dir() and not is_clutter(p.name)}
    return dict(sorted(found.items()))


def class_names(root: Path) -> list[str]:
    names = list(subfolders(root))
    if len(names) < 2:
        raise OfuError(f"{root} must hold a folder for each class, and at least two; it holds {len(names)}.")
    check_limit(f"The number of classes in {root}", len(names), MAX_CLASSES)
    return names


def usual_size(root: Path) -> tuple[int, int]:
    """The commonest size among a spread of the images, scaled down if it is large."""
    files = list_images(root)
    sizes: Counter[tuple[int, ...]] = Counter()
    for file in files[:: len(files) // 32 + 1]:
        with suppress(OfuError):  # Whoever reads the file in earnest reports it.
            sizes[read_image(root / file).shape[1:]] += 1
    if not sizes:
        raise OfuError(f"{root} holds no readable images.")
    height, width = sizes.most_common(1)[0][0]
    scale = min(1, LARGEST_DEFAULT_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def read_folder(root: Path, classes: Sequence[str], geometry: Geometry) -> ImageSet:
    """Read `root/<class>/...`. Labels are positions in `classes`, matched by name."""
    position = {name: k for k, name in enumerate(classes)}
    files: list[str] = []
    labels: list[int] = []
    for name, folder in subfolders(root).items():
        found = list_images(folder)
        if found and name not in position:
            raise OfuError(f"{folder} is not one of the model's classes ({', '.join(classes[:20])}).")
        prefix = f"{folder.name}/"
        files += [prefix + file for file in found]
        labels += [position[name] for _ in found]
    if not files:
        raise OfuError(f"{root} holds no images in class folders.")
    names = list(map(canonical, files))
    cached = _decoded(root, files, geometry)
    return ImageSet.whole(
        torch.from_numpy(np.load(cached, mmap_mode="c")), torch.tensor(labels), names, cached.stem
    )


def _decoded(root: Path, files: list[str], geometry: Geometry) -> Path:
    """The cache of the files' pixels, made anew if a file was added, removed or changed."""
    source = _short_hash((root.resolve(), geometry))
    statuses = map(os.stat, (f"{root}/{file}" for file in files))
    contents = _short_hash((files, [(status.st_size, status.st_mtime_ns) for status in statuses]))
    path = cache_folder() / "images" / f"{source}-{contents}.npy"
    if not path.exists():
        for outdated in path.parent.glob(f"{source}-*.npy"):
            outdated.unlink(missing_ok=True)
        with replacing(path) as scratch:
            _decode([root / file for file in files], geometry, scratch)
    return path


def _decode(files: list[Path], geometry: Geometry, target: Path) -> None:
    assert geometry.size is not None
    shape = (len(files), geometry.channels, *geometry.size)
    if np.prod(shape) > shutil.disk_usage(target.parent).free:
        raise OfuError(
            f"The decoded images need {np.prod(shape) / 2**30:.1f} GiB, more than is free in "
            f"{target.parent}. Lower the image size, or point OFU_CACHE at a larger disk."
        )
    pixels = np.lib.format.open_memmap(target, "w+", np.uint8, shape)

    def decode(start: int) -> None:
        for i in range(start, min(start + 256, len(files))):
            pixels[i] = read_image(files[i], geometry.channels, geometry.size, geometry.crop).numpy()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(decode, range(0, len(files), 256)))
    pixels.flush()


def _short_hash(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=10).hexdigest()
