"""A method: its adapters, and what identifies it in a saved state."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ofu.engine.adapter import Adapter
from ofu.engine.pool import POOLINGS
from ofu.errors import OfuError, first_line
from ofu.maths.estimator import Estimator
from ofu.nn.objectives import Objective

HOLDERS = (Estimator, Objective)


@dataclass
class Method:
    name: str
    adapters: list[Adapter]
    settings: dict[str, Any] = field(default_factory=dict)
    """The value of each option, as plain values."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """For a method that was given as objects, what they were made with."""
    read_only: list[Any] = field(default_factory=list)
    """Large options, such as an ensemble's models, which copies of the method share."""

    def copy(self) -> "Method":
        """The same method for another stream. This one must not have started."""
        try:
            return copy.deepcopy(self, {id(value): value for value in self.read_only})
        except (TypeError, RuntimeError) as error:
            raise OfuError(
                f"Each stream needs a copy of {self.name}, which fails: {first_line(error)}"
            ) from error

    def check_pooling(self) -> None:
        """Refuse a method that the ranks of a distributed run could not keep in step."""
        if names := [type(adapter).__name__ for adapter in self.adapters if adapter.pooling not in POOLINGS]:
            raise OfuError(
                f"The method {self.name} cannot be pooled over the devices of DDP, since {', '.join(names)} "
                'declares no `pooling`. Test and predict with Trainer(devices=1, strategy="auto").'
            )

    def claim(self) -> list[tuple[Any, object]]:
        """Mark the objects that hold this method's state as taken, for `check_claim`."""
        held = [value for a in self.adapters for value in vars(a).values() if isinstance(value, HOLDERS)]
        marks = [(part, object()) for part in {id(part): part for part in (*self.adapters, *held)}.values()]
        for part, mark in marks:
            vars(part)["_claimed"] = mark
        return marks

    @staticmethod
    def check_claim(marks: list[tuple[Any, object]]) -> None:
        """Two adapters at work on one estimator, say, would spoil each other's state without a sign."""
        for part, mark in marks:
            if vars(part)["_claimed"] is not mark:
                raise OfuError(
                    f"This {type(part).__name__} has since been given to another adapter. Make one for each."
                )


def check_same(saved: Mapping[str, Any], current: Mapping[str, Any]) -> None:
    """Refuse to resume, naming the first setting that differs. One that only a later release has is free."""
    for name, before in saved.items():
        if (now := current.get(name)) != before:
            raise OfuError(
                f"Cannot resume: the saved {name} is {_brief(before)}, but now it is {_brief(now)}."
            )


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 120 else f"{text[:117]}..."
