"""What a stream yields, and what every stream offers the loop."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Only `images` reaches a method."""

    step: int
    images: Tensor
    """uint8 (B, C, H, W)."""
    samples: list[str]
    labels: Tensor
    """−1 where unknown."""
    prior: Tensor | None = None
    """The marginal that the labels were drawn from."""
    corruption: str = "none"
    reset: bool = False
    """Whether the protocol starts the method anew before this batch."""
    unreadable: dict[str, list[int]] = field(default_factory=dict)
    """Files passed over on the way to this batch, with their sizes and times."""


class Stream:
    """Batches from step `position` on. Iterating changes no state, since Lightning reads ahead."""

    labelled: bool
    position = 0

    def __iter__(self) -> Iterator[Batch]:
        raise NotImplementedError

    def remaining(self) -> int:
        """Batches to come, at most."""
        raise NotImplementedError

    def done(self, batch: Batch) -> None:
        self.position = batch.step + (len(batch.images) > 0)

    def unreadable(self) -> list[str]:
        return []

    def state_dict(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
