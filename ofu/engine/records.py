"""What a prediction works out about a batch and hands to its update."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

R = TypeVar("R")


class Records:
    """At most one record of each type. They belong to one prediction, so other predictions cannot mix in."""

    def __init__(self) -> None:
        self._by_type: dict[type, Any] = {}

    def put(self, record: object) -> None:
        self._by_type[type(record)] = record

    def get(self, kind: type[R]) -> R | None:
        return self._by_type.get(kind)


_current: ContextVar[Records] = ContextVar("records")


def current_records() -> Records:
    """The records of the prediction that this thread is making. Outside one, what is put here is dropped."""
    return _current.get(None) or Records()


@contextmanager
def recording() -> Iterator[Records]:
    token = _current.set(records := Records())
    try:
        yield records
    finally:
        _current.reset(token)
