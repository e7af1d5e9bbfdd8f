"""A stream's bounded memory of its past images. It lives on the CPU."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.seeding import generator

WINDOW = 1000
"""Accuracy is given over this many scored images."""
RECENT = 1024
"""The features of this many images are kept, so that they can be reviewed and their labels can teach."""
WIDTH = 512
"""Wider features are folded to this many values."""
AXES = 32
"""Labelled images are compared with others along this many principal axes."""
TOP = 16
"""Of an image's logits, this many of the largest are kept."""
NONE = -1
"""In a column of classes or positions, where there is none."""

Rows = dict[str, Tensor]
"""A table: columns of equal length."""


def take(rows: Rows, index: Tensor | slice) -> Rows:
    return {name: column[index] for name, column in rows.items()}


def join(first: Rows, second: Rows) -> Rows:
    return {name: torch.cat([first[name], column]) for name, column in second.items()} if first else second


class Ring:
    """Columns for the latest `capacity` images of a stream, addressed by the images' running numbers."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.end = capacity, 0
        self.columns: Rows = {}

    @property
    def start(self) -> int:
        return max(0, self.end - self.capacity)

    def append(self, count: int, rows: Rows) -> None:
        """Add `count` images. A column that is not given keeps stale values in their rows."""
        self.end += count
        kept = min(count, self.capacity)
        first = (self.end - kept) % self.capacity
        if first + count > self.capacity:
            self.write(torch.arange(self.end - kept, self.end), take(rows, slice(count - kept, None)))
            return
        for name, values in rows.items():
            self._column(name, values)[first : first + count] = values

    def write(self, positions: Tensor, rows: Rows) -> None:
        slots = positions % self.capacity
        for name, values in rows.items():
            self._column(name, values)[slots] = values

    def _column(self, name: str, like: Tensor) -> Tensor:
        if name not in self.columns:
            self.columns[name] = like.new_zeros(self.capacity, *like.shape[1:])
        return self.columns[name]

    def read(self, positions: Tensor, *names: str) -> Rows:
        slots = positions % self.capacity
        return {name: self.columns[name].index_select(0, slots) for name in names or self.columns}

    def column(self, name: str) -> Tensor:
        """From the oldest image to the newest."""
        values = self.columns[name]
        return (
            values[: self.end] if self.end <= self.capacity else values.roll(-(self.end % self.capacity), 0)
        )

    def where(self, *names: str) -> Tensor:
        """The positions at which any of these columns is true, in order."""
        if not self.columns:
            return torch.arange(0)
        return functools.reduce(torch.logical_or, map(self.column, names)).nonzero()[:, 0] + self.start

    def state(self) -> dict[str, Any]:
        """Without the rows that have never been filled."""
        return {"end": self.end, "columns": {name: c[: self.end] for name, c in self.columns.items()}}

    def load_state(self, state: dict[str, Any]) -> None:
        """The saved ring may have had another capacity. Images that it no longer held are all zeros."""
        self.end, self.columns = state["end"], {}
        for name, column in state["columns"].items():
            positions = torch.arange(max(self.start, self.end - len(column)), self.end)
            self.write(positions, {name: column[positions % len(column)]})


def fold(features: Tensor, signs: Tensor | None) -> Tensor:
    """A count sketch: values are added up in `WIDTH` bins with random signs, which keeps inner products."""
    if signs is None:
        return features
    padded = F.pad(features * signs, (0, -features.shape[1] % WIDTH))
    return padded.unflatten(1, (-1, WIDTH)).sum(1)


def signs_for(width: int) -> Tensor | None:
    """The signs that `fold` needs for features of this width."""
    return None if width <= WIDTH else torch.randint(2, (width,), generator=generator("fold")) * 2.0 - 1


def pack(features: Tensor) -> Rows:
    """Features in one byte a value, with a scale for each row."""
    size = features.abs().amax(1, keepdim=True).clamp_min(1e-20) / 127
    return {"features": (features / size).round().char(), "size": size}


def unpack(rows: Rows) -> Tensor:
    return rows["features"] * rows["size"]


def directions(features: Tensor, centre: Tensor, axes: Tensor | None = None) -> Tensor:
    """Unit vectors from `centre`, along any `axes`, whose inner products say how alike two images are."""
    return F.normalize(features - centre if axes is None else (features - centre) @ axes, dim=1)


def principal_axes(features: Tensor) -> Tensor:
    """(D, at most `AXES`): the directions of most variance, each as long as the root of its deviation.

    Classes differ along a few such directions. Over all of many features, noise makes any two images look
    unlike. They are found by subspace iteration (Halko et al., https://arxiv.org/abs/0909.4061).
    """
    centred = features - features.mean(0)
    centred = centred / centred.abs().max().clamp_min(1e-20)
    width = centred.shape[1]
    basis = torch.randn(width, min(AXES, width), generator=generator("axes"))
    for _ in range(2):
        basis = torch.linalg.qr(centred.T @ (centred @ basis)).Q
    projected = centred @ basis
    variances, turn = torch.linalg.eigh(projected.T @ projected / len(centred))
    # The floor keeps an axis along which these images happen not to vary.
    return basis @ turn * (variances + 1e-4 * variances.max() + 1e-12) ** 0.25


def shorten(logits: Tensor) -> Rows:
    """The `TOP` largest log-probabilities and their classes, largest first."""
    top, classes = logits.log_softmax(1).topk(min(TOP, logits.shape[1]), 1)
    return {"top": top.clamp_min(-60).half(), "classes": classes.short()}


def tail(top: Tensor, classes: int) -> Tensor:
    """(N, 1): the log-probability of each class that `shorten` left out, if they share the rest evenly."""
    left = (1 - top.float().exp().sum(1, keepdim=True)).clamp_min(1e-4) / max(1, classes - top.shape[1])
    return left.log().minimum(top[:, -1:].float())


def lengthen(rows: Rows, classes: int) -> Tensor:
    """(N, K) log-probabilities from what `shorten` kept."""
    return (
        tail(rows["top"], classes).repeat(1, classes).scatter(1, rows["classes"].long(), rows["top"].float())
    )
