"""Choosing images to label, and keeping those that were chosen or labelled."""

from typing import Any

import torch
from torch import Tensor

from ofu.monitor.ids import Id
from ofu.monitor.memory import NONE, WINDOW, Rows, join, take

EXAMPLES = 400
"""The latest labelled images that teach."""


def priority(probabilities: Tensor) -> Tensor:
    """How much an image is worth labelling: more, the closer its two likeliest classes are.

    It is never zero. Labels of images that could not be chosen would say nothing about them.
    """
    first, second = probabilities.topk(2, 1).values.unbind(1)
    return (1 - (first - second)) ** 2 + 0.02


def draw(priorities: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Up to `count` positions, without replacement and in proportion to `priorities`, in the order drawn."""
    arrivals = torch.empty_like(priorities).exponential_(generator=generator) / priorities
    return arrivals.argsort()[:count]


class Queue:
    """The images that wait for a label, and the latest that have one, with their features."""

    def __init__(self) -> None:
        self.rows: Rows = {}
        self.ids: list[Id] = []

    def add(self, rows: Rows, ids: list[Id]) -> None:
        self.rows, self.ids = join(self.rows, rows), self.ids + ids

    def places(self, column: str) -> dict[int, int]:
        """For each value of a column, the last row that has it."""
        return {value: row for row, value in enumerate(self.rows[column].tolist())} if self.ids else {}

    def set_labels(self, places: list[int], labels: list[int]) -> None:
        self.rows["label"][places] = torch.tensor(labels, dtype=self.rows["label"].dtype)

    def waiting(self) -> list[Id]:
        labels = self.rows["label"].tolist() if self.ids else []
        return [name for name, label in zip(self.ids, labels, strict=True) if label == NONE]

    def examples(self, space: int) -> Rows:
        """The labelled rows of one feature space, in the stream's order, or nothing."""
        if not self.ids:
            return {}
        index = ((self.rows["label"] != NONE) & (self.rows["space"] == space)).nonzero()[:, 0]
        return take(self.rows, index[self.rows["position"][index].argsort()]) if len(index) else {}

    def trim(self, oldest: int) -> None:
        """Drop old examples, and those waiting from before `oldest` that a thousand others have followed."""
        if not self.ids:
            return
        waiting, position = self.rows["label"] == NONE, self.rows["position"]
        keep = (waiting & (position >= oldest)) | _latest(waiting, position, WINDOW)
        keep |= _latest(~waiting, position, EXAMPLES)
        if not keep.all():
            self.rows = take(self.rows, keep)
            self.ids = [name for name, kept in zip(self.ids, keep.tolist(), strict=True) if kept]

    def state(self) -> dict[str, Any]:
        return {"rows": self.rows, "ids": self.ids}

    def load_state(self, state: dict[str, Any]) -> None:
        self.rows, self.ids = state["rows"], state["ids"]


def _latest(among: Tensor, position: Tensor, count: int) -> Tensor:
    if among.sum() <= count:
        return among
    return among & (position >= position[among].topk(count).values[-1])
