"""A video file as a stream of frames."""

import itertools
import logging
import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from torch import Tensor

from ofu.data.images import decode_image
from ofu.errors import OfuError, first_line
from ofu.limits import MAX_FILE_PIXELS, check_limit
from ofu.streams.batch import Batch
from ofu.streams.decoding import Item
from ofu.streams.recorded import RecordedStream

log = logging.getLogger(__name__)
SUFFIXES = (
    *(".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mjpg", ".mkv"),
    *(".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv", ".y4m"),
)
Place = tuple[int, int | None]
"""A frame's number, from 0, and its timestamp."""


class VideoStream(RecordedStream):
    """Frames 0, `every`, 2 × `every`, ... of the file's first video track, named like `gate.mp4#120`.

    The last frame played is remembered for each file name, so one run may go on with another video.
    """

    columns = ("time",)

    def __init__(self, *arguments: Any, every: int | None = None, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.every = every or 1
        self.reached: dict[str, Place] = {}
        with self._opened() as (_, track):
            self.frames = track.frames
            check_limit(f"The pixel count of {self.path}", track.width * track.height, MAX_FILE_PIXELS)

    def list_items(self) -> list[Item]:
        return []

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        try:
            import av
        except ImportError as error:
            raise OfuError("Reading a video needs PyAV. Run: pip install 'ofu[video]'") from error
        try:
            # FFmpeg could take a relative name, such as `rtsp:1.mp4`, for an address.
            with av.open(str(self.path.absolute()), "r", metadata_errors="ignore") as container:
                if not container.streams.video:
                    raise OfuError(f"{self.path} has no video track.")
                yield container, container.streams.video[0]
        except av.FFmpegError as error:
            raise OfuError(f"Cannot read the video {self.path}: {error.strerror}.") from error

    def _pictures(self, start: int | None) -> Iterator[Any]:
        """Every frame that can be decoded, from the key frame before the timestamp `start`."""
        with self._opened() as (container, track):
            import av

            if start is not None:
                container.seek(start, stream=track)
            for packet in container.demux(track):
                try:
                    yield from packet.decode()
                except av.InvalidDataError as error:
                    if self.path.name not in self.broken:
                        log.warning("Skipped a damaged part of %s: %s", self.path, first_line(error))
                    self.broken[self.path.name] = []

    def _numbered(self) -> Iterator[tuple[int, Any]]:
        """The frames after the last one played. Where seeking misses it, they are counted from the start."""
        last, timestamp = self.reached.get(self.path.name, (-1, None))
        indexed = self.frames or self.path.suffix.lower() in (".mkv", ".webm")
        if timestamp is not None and indexed:  # In a broadcast format, timestamps may start again.
            pictures = self._pictures(timestamp)
            met = next((p for p in pictures if p.pts is None or p.pts >= timestamp), None)
            if met is not None and met.pts == timestamp:
                return enumerate(pictures, last + 1)
        return itertools.islice(enumerate(self._pictures(None)), last + 1, None)

    def _taken(self) -> Generator[tuple[Item, Tensor, Place], None, None]:
        for number, picture in self._numbered():
            if number % self.every == 0:
                image = picture.to_image()
                if picture.rotation:  # A phone stores its frames as the sensor saw them.
                    image = image.rotate(picture.rotation, expand=True)
                seconds = "" if picture.time is None else f"{picture.time:.3f}"
                item = Item(self.path.name, f"{self.path.name}#{number}", str(self.path), time=seconds)
                yield item, decode_image(image, self.geometry), (number, picture.pts)

    def remaining(self) -> int | None:
        """None, since a file's count of its frames may be short."""
        return None

    def estimated(self) -> int | None:
        last, _ = self.reached.get(self.path.name, (-1, None))
        wanted = math.ceil(self.frames / self.every) - math.ceil((last + 1) / self.every)
        return self.capped(math.ceil(max(0, wanted) / self.batch_size)) if self.frames else None

    def __iter__(self) -> Iterator[Batch]:
        with closing(self._taken()) as frames, ThreadPoolExecutor(1, "ofu-decode") as pool:
            step, coming = self.position, pool.submit(list, itertools.islice(frames, self.batch_size))
            while not self.finished(step) and (taken := coming.result()):
                coming = pool.submit(list, itertools.islice(frames, self.batch_size))
                yield self.batch(step, taken, {})
                step += 1

    def done(self, batch: Batch) -> None:
        self.position = batch.step + 1
        self.reached |= batch.marks

    def check_readable(self) -> None:
        if next(self._pictures(None), None) is None:
            raise OfuError(f"No frame of {self.path} can be read.")

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"reached": dict(self.reached)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.reached = dict(state.get("reached", {}))
