"""One run at a time in a folder."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ofu.errors import OfuError


class FolderInUse(OfuError):
    """Another process, or another thread, holds the folder's lock."""


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, which the system frees if the process dies.

    A run that writes nothing leaves nothing behind, not even the folder.
    """
    if folder.is_file():
        raise OfuError(f"{folder} is a file. Give a folder for out.")
    created = list(itertools.takewhile(lambda path: not path.exists(), (folder, *folder.parents)))
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise FolderInUse(f"{folder} is in use by another run. Wait for it to end, or set out=.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # While it is still held: later, the file might be another run's lock.
            Path(lock.lock_file).unlink()
        lock.release()
        with suppress(OSError):
            for path in created:
                path.rmdir()
