"""Decoding image files on other threads, while the model works on earlier ones."""

import os
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from torch import Tensor

from ofu.data.images import decode_image
from ofu.data.sets import Geometry
from ofu.errors import OfuError

MOST_WORKERS = 8
SMALL_FILE = 8_000
"""Bytes. Handing a smaller file to another thread takes longer than decoding it."""


class Item(NamedTuple):
    """One image of a stream."""

    key: str
    """What the stream remembers it by."""
    sample: str
    file: str
    label: int = -1
    stream: str = ""
    time: str = ""


class Frame(NamedTuple):
    item: Item
    stamp: list[int]
    pixels: Tensor | OfuError


def stamp_of(file: str) -> list[int]:
    """A file's size and time of change, or nothing if it is not there."""
    try:
        status = os.stat(file)  # noqa: PTH116, since making a Path takes longer than the call.
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def default_workers() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(MOST_WORKERS, cores or 1)


def decoded(
    items: Iterable[Item], geometry: Geometry, workers: int, ahead: int
) -> Generator[Frame, None, None]:
    """Each item's frame, in order. Up to `ahead` later ones are decoded meanwhile."""
    pool = ThreadPoolExecutor(max(1, workers), "ofu-decode")
    queue: deque[Item | Future[Frame]] = deque()

    def first() -> Frame:
        entry = queue.popleft()
        return entry.result() if isinstance(entry, Future) else _decode(entry, geometry)

    try:
        for item in items:
            large = workers and stamp_of(item.file) > [SMALL_FILE]
            queue.append(pool.submit(_decode, item, geometry) if large else item)
            if len(queue) > ahead:
                yield first()
        while queue:
            yield first()
    finally:
        pool.shutdown(cancel_futures=True)


def _decode(item: Item, geometry: Geometry) -> Frame:
    stamp = stamp_of(item.file)
    try:
        pixels = decode_image(item.file, geometry)
    except OfuError as error:
        return Frame(item, stamp, error)
    if stamp_of(item.file) not in (stamp, []):
        return Frame(item, stamp, OfuError(f"{item.file} changed while it was being read."))
    return Frame(item, stamp, pixels)
