"""The lock on a stream: changes take turns, and predictions run side by side."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class ReadWriteLock:
    """Many readers or one writer, who may enter again. A waiting writer holds new readers back."""

    def __init__(self) -> None:
        self._writer = threading.RLock()
        self._readers_changed = threading.Condition(threading.Lock())
        self._readers = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    @contextmanager
    def reading(self) -> Iterator[None]:
        with self._writer, self._readers_changed:
            self._readers += 1
        try:
            yield
        finally:
            with self._readers_changed:
                self._readers -= 1
                self._readers_changed.notify_all()

    def __enter__(self) -> None:
        """Become the writer."""
        self._writer.acquire()
        try:
            if self._readers:
                with self._readers_changed:
                    self._readers_changed.wait_for(lambda: not self._readers)
        except BaseException:
            self._writer.release()
            raise

    def __exit__(self, *_: object) -> None:
        self._writer.release()
