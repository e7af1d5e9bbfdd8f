"""Tables, videos and watched folders, without a model. Each image's shade says which one it is."""

import io
import os
import threading
import time

import av
import numpy as np
import pytest
import torch
from PIL import Image

from ofu import OfuError
from ofu.data.sets import Geometry
from ofu.streams import decoding, watch
from ofu.streams.files import FileStream, TableStream
from ofu.streams.simulated import Corruptions
from ofu.streams.video import VideoStream
from ofu.streams.watch import WatchedFolder


def png(shade, side=4):
    Image.new("L", (side, side), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def opened(kind, path, state=None, batch_size=2, **options):
    stream = kind(
        path, "ab", Geometry((4, 4), 1), Corruptions(), steps=None, batch_size=batch_size, seed=0, **options
    )
    if state:
        torch.save(state, file := io.BytesIO())
        stream.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return stream


def shades(batch):
    return batch.images[:, 0, 0, 0].tolist()


def played(stream, batches=None):
    found = []
    for batch in list(stream)[:batches]:
        stream.done(batch)
        found += zip(batch.samples, shades(batch), strict=True)
    return found


def table(folder, text):
    for shade in range(10):
        (folder / f"{shade}.png").write_bytes(png(shade))
    (folder / "t.csv").write_text(text)
    return folder / "t.csv"


def test_a_table_plays_in_row_order_and_may_repeat_a_path_or_grow(tmp_path):
    path = table(tmp_path, "path,label\n3.png,b\n1.png,\ngone.png,a\n3.png,a\n0.png,b\n")
    stream = opened(TableStream, path)
    assert [batch.labels.tolist() for batch in stream] == [[1, -1], [0, 1]]
    assert played(stream, 1) == [("3.png", 3), ("1.png", 1)]
    path.write_text(path.read_text() + "1.png,a\n")
    stream = opened(TableStream, path, stream.state_dict())
    assert [shade for _, shade in played(stream)] == [3, 0, 1]
    assert stream.unreadable() == ["gone.png"]


def test_separate_streams_get_the_batches_that_each_would_have_alone(tmp_path):
    rows = ["0.png,x", "1.png,y", "gone.png,x", "2.png,y", "3.png,z", "4.png,x", "5.png,y", "6.png,x"]
    stream = opened(TableStream, table(tmp_path, "\n".join(["path,stream", *rows])), separate=True)
    batches = sorted((batch.stream, shades(batch)) for batch in stream)
    assert batches == [("x", [0, 4]), ("x", [6]), ("y", [1, 2]), ("y", [5]), ("z", [3])]
    assert [batch.step for batch in stream] == list(range(5))
    with pytest.raises(OfuError, match="needs a stream column"):
        opened(TableStream, table(tmp_path, "path\n0.png"), separate=True)


def test_one_name_in_two_spellings_is_two_images(tmp_path):
    for shade, name in enumerate(["caf\u00e9.png", "cafe\u0301.png"]):
        (tmp_path / name).write_bytes(png(shade))
    first = played(stream := opened(FileStream, tmp_path, batch_size=1), 1)
    assert sorted(
        shade for _, shade in first + played(opened(FileStream, tmp_path, stream.state_dict()))
    ) == [0, 1]


def test_the_next_batch_is_decoded_while_the_model_has_this_one(tmp_path, monkeypatch):
    table(tmp_path, "")
    decode, second_batch = decoding.decode_image, threading.Event()

    def watched(file, geometry):
        if file.endswith("3.png"):
            second_batch.set()
        return decode(file, geometry)

    monkeypatch.setattr(decoding, "SMALL_FILE", 0)
    monkeypatch.setattr(decoding, "decode_image", watched)
    batches = iter(opened(FileStream, tmp_path, workers=2))
    first = next(batches)
    assert second_batch.wait(20)
    assert [shade for batch in (first, *batches) for shade in shades(batch)] == list(range(10))


def film(path, frames=40, codec="mpeg4", rotation=0):
    """Frame n has the shade 6 n in its left half, and white in its right."""
    with av.open(str(path), "w") as container:
        track = container.add_stream(codec, rate=10, options={"g": "7", "bf": "2", "qmax": "2"})
        track.width, track.height, track.pix_fmt = 32, 32, "yuv420p"
        if rotation:
            track.set_display_rotation(rotation)
        for n in range(frames):
            pixels = np.full((32, 32, 3), 255, np.uint8)
            pixels[:, :16] = 6 * n
            container.mux(track.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(track.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp4", "mpeg4"), ("a.avi", "mpeg4"), ("a.mkv", "mpeg4"), ("a.ts", "mpeg2video")]
)
@pytest.mark.parametrize("every", [1, 3])
def test_a_video_resumes_at_any_frame(name, codec, every, tmp_path):
    path, state, found = film(tmp_path / name, codec=codec), None, []
    while more := played(stream := opened(VideoStream, path, state, every=every), 2):
        found, state = found + more, stream.state_dict()
    assert [sample for sample, _ in found] == [f"{name}#{n}" for n in range(0, 40, every)]
    assert [shade for _, shade in found] == pytest.approx(range(0, 240, 6 * every), abs=2.9)
    assert found == played(opened(VideoStream, path, every=every))


def test_a_phones_video_is_turned_upright(tmp_path):
    (batch,) = opened(VideoStream, film(tmp_path / "a.mov", 2, rotation=90))
    # A quarter turn anticlockwise brings the white right half to the top.
    assert batch.images[0, 0, 0].min() > 240 and batch.images[0, 0, 3].max() < 15
    assert batch.columns == {"time": ["0.000", "0.100"]}


@pytest.mark.parametrize("length", [0, 100, 1500])
def test_a_half_copied_video_is_refused(length, tmp_path):
    path = film(tmp_path / "a.mp4")
    os.truncate(path, length)
    with pytest.raises(OfuError, match=r"a\.mp4"):
        opened(VideoStream, path).check_readable()


class Follower:
    """Plays a watched folder for as long as a test asks."""

    def __init__(self, folder, state=None, **options):
        self.stream = opened(WatchedFolder, folder, state, **{"wait": 0, **options})
        self.batches = iter(self.stream)

    def take(self, count=0, seconds=0.25):
        """What comes until there are `count` images, or in `seconds` if none is expected."""
        found, end = [], time.monotonic() + (20 if count else seconds)
        while time.monotonic() < end and not (count and len(found) >= count):
            self.stream.done(batch := next(self.batches))
            found += zip(batch.samples, shades(batch), strict=True)
        return found


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(watch, "SETTLE", 0.02)


@pytest.mark.slow
def test_half_written_and_rewritten_files(tmp_path, hasty):
    follower, file = Follower(tmp_path), tmp_path / "latest.png"
    file.write_bytes(png(1)[:45])
    assert follower.take() == []
    file.write_bytes(png(1)[:-6])  # All of its pixels, without the end mark.
    assert follower.take(1) == [("latest.png", 1)]
    file.write_bytes(png(1))
    assert follower.take() == []
    file.write_bytes(png(2))
    assert follower.take(1) == [("latest.png#2", 2)]
    file.unlink()
    assert follower.take() == []
    (tmp_path / ".part").write_bytes(png(3))
    (tmp_path / ".part").rename(file)
    assert follower.take(1) == [("latest.png#3", 3)]
    assert follower.stream.unreadable() == []

    state = follower.stream.state_dict()
    file.write_bytes(png(4))
    assert Follower(tmp_path, state).take(1) == [("latest.png#4", 4)]


def test_a_lone_image_waits_for_its_batch_only_so_long(tmp_path, hasty):
    follower = Follower(tmp_path, batch_size=64, wait=0.5)
    (tmp_path / "1.png").write_bytes(png(1))
    began = time.monotonic()
    assert follower.take(1) == [("1.png", 1)]
    assert 0.5 <= time.monotonic() - began < 5


def test_only_the_files_in_the_folder_are_remembered(tmp_path, hasty, monkeypatch):
    (inside := tmp_path / "in").mkdir()
    (day := tmp_path / "day").mkdir()
    table(day, "")
    (day / "bad.png").touch()
    follower = Follower(inside)
    follower.take(seconds=0.01)
    day.rename(inside / "day")
    assert [shade for _, shade in follower.take(10)] == list(range(10))
    for file in [*(inside / "day").glob("[1-9].png"), inside / "day/bad.png"]:
        file.unlink()
    follower.take()
    state = follower.stream.state_dict()
    assert (state["seen"], len(state["versions"]), state["broken"]) == ("day/0.png", 1, {})
    monkeypatch.setattr(watch, "GRACE", 0)
    (inside / "other").mkdir()
    follower.take()
    assert list(follower.stream.seen) == ["day/0.png"]


def test_a_watch_and_a_plain_run_go_on_from_each_other(tmp_path, hasty):
    table(tmp_path, "")
    played(plain := opened(FileStream, tmp_path), 3)
    follower = Follower(tmp_path, plain.state_dict())
    assert [shade for _, shade in follower.take(4)] == [6, 7, 8, 9]
    assert played(opened(FileStream, tmp_path, follower.stream.state_dict())) == []


def test_after_a_kill_only_what_is_still_there_is_played_again(tmp_path, hasty):
    for name, changed in (("kept.png", 100), ("same.png", 100), ("newer.png", 300)):
        (tmp_path / name).write_bytes(png(0))
        os.utime(tmp_path / name, (changed, changed))
    follower = Follower(tmp_path)
    rows = ["kept.png", "deleted.png", "same.png", "same.png#2", "newer.png"]
    assert follower.stream.lost(rows, written_at=200) == {"deleted.png", "same.png", "newer.png"}
    assert [name for name, _ in follower.take(3)] == ["kept.png", "newer.png#2", "same.png#2"]
