"""A method: its adapters, and what identifies it in a saved state."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ofu.engine.adapter import Adapter
from ofu.errors import OfuError


@dataclass
class Method:
    name: str
    adapters: list[Adapter]
    settings: dict[str, Any] = field(default_factory=dict)
    """The value of each option, as plain values."""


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
