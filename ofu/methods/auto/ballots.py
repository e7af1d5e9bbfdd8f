"""What each correction predicted during a trial, so that late labels can say which one to trust."""

from typing import NamedTuple

import torch
from torch import Tensor

from ofu.methods.auto.corrections import Kind
from ofu.monitor import Lesson

KEPT = 512


class Ballots(NamedTuple):
    table: Tensor
    """(N, 1 + kinds): an image's running number, then its class under each kind that ran, and else −1."""
    credit: list[int]
    """For each kind, how many more labels it got right than the frozen model did on the same images."""

    @classmethod
    def empty(cls, device: torch.device) -> "Ballots":
        return cls(torch.zeros(0, 1 + len(Kind), dtype=torch.long, device=device), [0] * len(Kind))

    def cast(self, positions: list[int], logits: dict[int, Tensor]) -> "Ballots":
        rows = self.table.new_full((len(positions), self.table.shape[1]), -1)
        rows[:, 0] = rows.new_tensor(positions)
        for kind, own in logits.items():
            rows[:, 1 + kind] = own.argmax(1)
        return self._replace(table=torch.cat([self.table, rows])[-KEPT:])

    def counted(self, lesson: Lesson) -> "Ballots":
        """With these labels credited. Each image counts once."""
        positions, labels = (part.to(self.table.device) for part in (lesson.positions, lesson.labels))
        matches = self.table[:, :1] == positions
        rows, places = matches.nonzero().T
        votes = self.table[rows, 1:]
        right = (votes == labels[places, None]).long()
        gains = ((right - right[:, Kind.NONE, None]) * (votes >= 0)).sum(0).tolist()
        return Ballots(self.table[~matches.any(1)], [a + b for a, b in zip(self.credit, gains, strict=True)])
