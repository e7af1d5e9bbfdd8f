"""A server's settings, and its way to refuse a request."""

from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from ofu.errors import OfuError, check_number, check_switch
from ofu.limits import MAX_FILE_PIXELS

MAX_NAME = 200
"""Characters in the name of a stream, or in an id that the client chooses."""
MAX_LABELS = 10_000
MAX_REVIEW = 1_000
"""Labels in one request, and ids in one answer."""


@dataclass(frozen=True)
class Settings:
    """Each field is a key of `ofu-serve`, and is described in its help."""

    max_body_bytes: int = 20_000_000
    max_pixels: int = 50_000_000
    max_streams: int = 500
    max_queue: int = 64
    upload_seconds: float = 30
    checkpoint_seconds: float = 30
    checkpoint_every: int | None = None
    idle_seconds: float | None = None
    carry_over: bool = False
    thumbnails: bool = True

    def __post_init__(self) -> None:
        for name in ("max_body_bytes", "max_streams", "max_queue"):
            check_number(name, getattr(self, name), 1, whole=True)
        check_number("max_pixels", self.max_pixels, 1, MAX_FILE_PIXELS, whole=True)
        check_number("upload_seconds", self.upload_seconds, above=True)
        check_number("checkpoint_seconds", self.checkpoint_seconds)
        if self.checkpoint_every is not None:
            check_number("checkpoint_every", self.checkpoint_every, 1, whole=True)
        if self.idle_seconds is not None:
            check_number("idle_seconds", self.idle_seconds)
        for name in ("carry_over", "thumbnails"):
            check_switch(name, getattr(self, name))


class Refusal(OfuError):
    """An error with the HTTP status that answers it."""

    def __init__(self, status: HTTPStatus, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
