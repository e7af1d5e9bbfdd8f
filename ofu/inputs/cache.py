"""The cache only saves time, so a run goes on without one that cannot be written."""

import functools
import logging
import tempfile
from pathlib import Path

log = logging.getLogger(__name__)


def can_write(folder: Path) -> bool:
    """Make a folder of the cache, and say whether files can be written to it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        _mention(folder.parent, error.strerror)
        return False
    return True


@functools.cache
def _mention(cache: Path, reason: str | None) -> None:
    log.warning("Going on without a cache: cannot write to %s (%s). OFU_CACHE moves it.", cache, reason)
