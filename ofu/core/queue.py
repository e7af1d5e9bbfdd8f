"""The images that are kept for their labels, however old they grow."""

from typing import Any

import torch
from torch import Tensor

from ofu.core.rows import NONE, OTHER, Rows, join, take
from ofu.inputs.ids import Id

EXAMPLES = 400
"""The latest labelled images that teach."""
AWAITED = 1000
"""This many of the latest images that `review` gave can be labelled however long ago that was."""


class Queue:
    """The images that wait for a label, and the latest that have one, with their features."""

    def __init__(self) -> None:
        self.rows: Rows = {}
        self.ids: list[Id] = []

    def add(self, rows: Rows, ids: list[Id]) -> None:
        self.rows, self.ids = join(self.rows, rows), self.ids + ids

    def values(self, key: str, column: str, only: str | None = None) -> dict[int, Any]:
        """For each value of the column `key`, that of `column` in the last row which has it."""
        if not self.ids:
            return {}
        rows = slice(None) if only is None else self.rows[only]
        return dict(zip(self.rows[key][rows].tolist(), self.rows[column][rows].tolist(), strict=True))

    def write(self, positions: Tensor, columns: Rows) -> None:
        """Change the rows of those images that are here. `positions` must be in order."""
        if self.ids:
            places = torch.searchsorted(positions, self.rows["position"]).clamp_max(len(positions) - 1)
            found = positions[places] == self.rows["position"]
            for name, values in columns.items():
                self.rows[name][found] = values[places[found]]

    def waiting(self) -> list[Id]:
        waits = self._waiting().tolist() if self.ids else []
        return [name for name, flag in zip(self.ids, waits, strict=True) if flag]

    def due(self, positions: Tensor) -> Tensor:
        """Which of these images `review` gave after the last of its images that has come back."""
        if not self.ids:
            return torch.zeros_like(positions, dtype=torch.bool)
        answered = (self.rows["reviewed"] & (self.rows["label"] != NONE)).flip(0).cumsum(0).flip(0)
        return torch.isin(positions, self.rows["position"][self._waiting() & (answered == 0)])

    def _waiting(self) -> Tensor:
        return (self.rows["label"] == NONE) & self.rows["reviewed"]

    def examples(self, since: int, labelled: bool = True) -> Rows:
        """The latest rows from a position on, in the stream's order, or nothing."""
        if not self.ids:
            return {}
        wanted = (self.rows["label"] >= (0 if labelled else OTHER)) & (self.rows["position"] >= since)
        index = wanted.nonzero()[:, 0]
        return (
            take(self.rows, index[self.rows["position"][index].argsort()][-EXAMPLES:]) if len(index) else {}
        )

    def trim(self, oldest: int) -> None:
        """Drop old examples, and those waiting from before `oldest` that many others have followed."""
        if not self.ids:
            return
        waiting, position = self._waiting(), self.rows["position"]
        keep = (waiting & (position >= oldest)) | _latest(waiting, position, AWAITED)
        for labelled in self.rows["label"] >= 0, self.rows["label"] == OTHER:
            keep |= _latest(labelled, position, EXAMPLES)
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
