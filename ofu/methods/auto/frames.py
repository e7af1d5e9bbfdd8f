"""Which rows of a batch are evidence about the stream: not junk, and not a scene that has been counted."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ofu.core.reference import OUT_OF_RANGE
from ofu.engine.context import Context
from ofu.inputs import junk, repeats

SAME_SCENE = 0.55, 0.85
"""The bounds of the similarity above which two frames show one scene. Within them, `val` decides."""


class Frames(NamedTuple):
    """A batch's rows, by their positions."""

    fresh: list[int]
    """New scenes. Only these enter any statistic."""
    repeats: list[int]
    junk: list[int]
    """Blank, static or out of range. The frozen model answers them."""
    out_of_range: int = 0


def rows_of(values: Tensor, rows: list[int]) -> Tensor:
    """`values[rows]`, at no cost when that is all of them."""
    return values if len(rows) == len(values) else values[rows]


def largest_values(x: Tensor) -> Tensor:
    return x.float().abs().amax(tuple(range(1, x.ndim)))


def _thumbnails(x: Tensor) -> tuple[Tensor, Tensor]:
    """Grey pictures on the CPU, for the test of repeats and for that of junk."""
    fine = junk.thumbnails(x, repeats.SIDE).cpu()
    return fine, junk.thumbnails(fine[:, None], junk.SIDE)


def study_frames(context: Context) -> dict[str, Any] | None:
    """What tells junk and repeats from the pictures in `val`; None if its inputs are not images."""
    kinds, prints = [], []
    for x, _ in context.batches("val", context.sample("val", 256).sort().values):
        if not junk.is_image(x):
            return None
        fine, coarse = _thumbnails(x)
        # The test is eased here: pictures that are nearly static would pass for it under a little noise.
        kinds.append(junk.blank_and_static(coarse, 2 * junk.LEAST_CORRELATION))
        prints.append(repeats.fingerprints(fine))
    every = torch.cat(prints)
    similarities = (every @ every.T).fill_diagonal_(0).flatten().sort().values
    return {
        "junk": torch.cat(kinds, 1).float().mean(1) < 0.02,
        "same scene": float(similarities[int(0.999 * len(similarities))].clamp(*SAME_SCENE)),
    }


class FrameSorter:
    """With no `source` from `study_frames`, it only sets aside the inputs that are out of range."""

    def __init__(self, source: dict[str, Any] | None, largest: Tensor | float) -> None:
        self.same_scene: float | None = None if source is None else source["same scene"]
        self.kinds: list[bool] = [] if source is None else source["junk"].tolist()
        """Whether blank frames are junk, and whether static is."""
        self.limit = OUT_OF_RANGE * float(largest)

    @classmethod
    def without_val(cls) -> "FrameSorter":
        """It knows no range, and takes only the closest matches for repeats."""
        return cls({"junk": torch.ones(2, dtype=torch.bool), "same scene": SAME_SCENE[1]}, torch.inf)

    def __call__(self, x: Tensor, keyframes: list[Tensor]) -> tuple[Frames, list[Tensor]]:
        """The batch's rows, and the keyframes after it: a list of no tensor, or of one on the CPU."""
        rows, strays = range(len(x)), self._out_of_range(x)
        if self.same_scene is None or not junk.is_image(x):
            good = [row for row in rows if row not in strays]
            return Frames(good, [], sorted(strays), len(strays)), keyframes
        grey, coarse = _thumbnails(x)
        with np.errstate(all="ignore"):  # Huge values overflow, and unchecked ones may be infinite.
            found = itertools.compress(junk.junk_kinds(coarse.numpy()), self.kinds)
            bad = strays.union(*(kind.nonzero()[0].tolist() for kind in found))
            if not (good := [row for row in rows if row not in bad]):
                return Frames([], [], sorted(bad), len(strays)), keyframes
            prints = repeats.fingerprints(rows_of(grey, good))
        known = keyframes[0] if keyframes else prints[:0]
        again = repeats.find_repeats(prints, known, self.same_scene)
        new = [place for place, repeat in enumerate(again) if not repeat]
        fresh, repeated = [good[place] for place in new], list(itertools.compress(good, again))
        keyframes = [torch.cat([known, rows_of(prints, new)])[-repeats.KEYFRAMES :]]
        return Frames(fresh, repeated, sorted(bad), len(strays)), keyframes

    def _out_of_range(self, x: Tensor) -> set[int]:
        """The batch's extremes are quicker to find than each row's, and nearly always settle it."""
        least, most = x.float().aminmax()
        if least.item() >= -self.limit and most.item() <= self.limit:
            return set()
        return set((largest_values(x) > self.limit).nonzero()[:, 0].tolist())
