"""A stream of real files, read in name order as they are needed."""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ofu.data.images import canonical, is_image, list_files, read_image
from ofu.data.sets import Geometry
from ofu.errors import OfuError
from ofu.seeding import generator
from ofu.streams.batch import Batch, Stream
from ofu.streams.simulated import Corruptions

log = logging.getLogger(__name__)


class FileStream(Stream):
    """The images at or below `root` that have not been seen yet.

    A file in a top-level folder named after a class has that label, for scoring only. A file that cannot be
    read is passed over, and tried again in a later run if it has changed: it may have been half written.
    """

    def __init__(
        self,
        root: Path,
        classes: Sequence[str],
        geometry: Geometry,
        corruptions: Corruptions,
        *,
        steps: int | None,
        batch_size: int,
        seed: int,
    ) -> None:
        if len(corruptions.names) > 1:
            raise OfuError("A folder of files takes one corruption at most.")
        self.root, self.geometry, self.corruptions = root, geometry, corruptions
        self.steps, self.batch_size, self.seed = steps, batch_size, seed
        self.label_of = {name: k for k, name in enumerate(classes)}
        found = list_files(root)
        self.files = list(filter(is_image, found))
        if others := [name for name in found if not is_image(name)]:
            log.warning("Ignored %d file(s) of no known image type, such as %s.", len(others), others[0])
        self.labelled = any(self._label(name) >= 0 for name in self.files)
        self.seen: dict[str, None] = {}
        self.broken: dict[str, list[int]] = {}

    def _label(self, name: str) -> int:
        folder, slash, _ = name.partition("/")
        return self.label_of.get(canonical(folder), -1) if slash else -1

    def _stamp(self, name: str) -> list[int]:
        try:
            status = (self.root / name).stat()
        except OSError:
            return []
        return [status.st_size, status.st_mtime_ns]

    def _waiting(self) -> list[str]:
        unseen = (name for name in self.files if canonical(name) not in self.seen)
        return [name for name in unseen if name not in self.broken or self.broken[name] != self._stamp(name)]

    def remaining(self) -> int:
        batches = math.ceil(len(self._waiting()) / self.batch_size)
        return batches if self.steps is None else max(0, min(batches, self.steps - self.position))

    def __iter__(self) -> Iterator[Batch]:
        waiting, geometry = iter(self._waiting()), self.geometry
        for step in range(self.position, self.position + self.remaining()):
            images: dict[str, Tensor] = {}
            unreadable = {}
            for name in waiting:
                stamp = self._stamp(name)
                try:
                    images[name] = read_image(
                        self.root / name, geometry.channels, geometry.size, geometry.crop
                    )
                except OfuError as error:
                    log.warning("Skipped: %s", error)
                    unreadable[name] = stamp
                if len(images) == self.batch_size:
                    break
            if images or unreadable:
                yield self._batch(step, images, unreadable)

    def _batch(self, step: int, images: dict[str, Tensor], unreadable: dict[str, list[int]]) -> Batch:
        (corruption,) = self.corruptions.names
        nothing = torch.empty(0, self.geometry.channels, *(self.geometry.size or ()), dtype=torch.uint8)
        pixels = torch.stack(list(images.values())) if images else nothing
        pixels = self.corruptions.apply(pixels, corruption, generator(self.seed, "batch", step))
        labels = torch.tensor([self._label(name) for name in images], dtype=torch.long)
        return Batch(step, pixels, list(images), labels, corruption=corruption, unreadable=unreadable)

    def done(self, batch: Batch) -> None:
        super().done(batch)
        self.broken |= batch.unreadable
        for name in batch.samples:
            self.seen[canonical(name)] = None
            self.broken.pop(name, None)

    def unreadable(self) -> list[str]:
        return list(self.broken)

    def state_dict(self) -> dict[str, Any]:
        # One string, since unpickling a list of a million is slow.
        return super().state_dict() | {"seen": "\0".join(self.seen), "broken": self.broken}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.seen, self.broken = dict.fromkeys(filter(None, state["seen"].split("\0"))), dict(state["broken"])
