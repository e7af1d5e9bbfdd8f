"""Labels as people keep them, turned into class numbers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ofu.errors import OfuError
from ofu.inputs.classes import ClassIndex, whole_number
from ofu.nn.state import plain


def as_array(labels: Any) -> np.ndarray:
    """Labels from a tensor of any class, type or device, an array, a pandas column, or a list of such."""
    if isinstance(labels, Tensor):
        labels = plain(labels).cpu()
        return (labels.double() if labels.is_floating_point() else labels).numpy()
    if isinstance(labels, list | tuple) and labels and isinstance(labels[0], Tensor):
        return np.stack([as_array(label) for label in labels])
    array = np.asarray(labels)
    return np.array(array.tolist()) if array.dtype == object else array


def is_one_hot(rows: np.ndarray) -> bool:
    """Whether each row is a distribution with most of its weight on one class, as smoothed labels are too."""
    if rows.ndim != 2 or rows.shape[1] < 2 or rows.dtype.kind not in "biuf":
        return False
    return bool(((rows.min(1) >= 0) & (rows.max(1) > 0.5) & (abs(rows.sum(1) - 1) < 0.01)).all())


class Labels:
    """Reads class numbers, floats, booleans, one-hot rows and class names. `part` is for messages."""

    def __init__(self, part: str, classes: Sequence[str] | None) -> None:
        self.part, self.classes = part, classes

    def __call__(self, labels: Any) -> Tensor:
        try:
            y = as_array(labels)
        except (TypeError, ValueError, RuntimeError):
            y = np.array(None)
        if y.ndim == 0 or y.dtype.kind not in "biufUS":
            raise OfuError(
                f"{self.part} must give images and class numbers or names: "
                "an (x, y) pair, Dataset or DataLoader."
            )
        if y.ndim == 2 and y.shape[1] == 1:
            y = y[:, 0]
        elif is_one_hot(y):
            y = y.argmax(1)
        if y.ndim == 1 and y.dtype.kind in "US":
            names = np.char.decode(y, errors="replace") if y.dtype.kind == "S" else y
            return torch.tensor([self._number(name) for name in names.tolist()], dtype=torch.long)
        if y.ndim != 1 or (y.dtype.kind == "f" and not (np.isfinite(y) & (y == y.round())).all()):
            raise OfuError(
                f"{self.part}'s labels must give one class for each image: "
                "whole class numbers, class names or one-hot rows."
            )
        return torch.from_numpy(y.astype(np.int64))

    @cached_property
    def _index(self) -> ClassIndex:
        return ClassIndex([str(name) for name in (() if self.classes is None else self.classes)])

    def _number(self, name: str) -> int:
        if self.classes is not None:
            return self._index.number(name, self.part)
        if (number := whole_number(name)) is None:
            raise OfuError(
                f"{self.part}'s labels are names, such as {name!r}. "
                "Give classes=, the names in the order of the model's outputs."
            )
        return number
