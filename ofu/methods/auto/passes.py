"""The passes of one batch through the network, none of which is made twice."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from ofu.methods.auto.corrections import Corrector, ImageCorrection
from ofu.methods.auto.frames import Frames, rows_of
from ofu.methods.auto.spectrum import Spectra
from ofu.nn.network import Forward, Output

Made = tuple[ImageCorrection | None, Output]
"""A correction or none, and the output for a whole batch under it."""

_offered: ContextVar[Made | None] = ContextVar("offered pass", default=None)


@contextmanager
def offering(made: Made) -> Iterator[None]:
    """Let the step in this block use a pass that was made beforehand, if it turns out to need that one."""
    token = _offered.set(made)
    try:
        yield
    finally:
        _offered.reset(token)


def offered() -> Made | None:
    return _offered.get()


def joined(parts: list[Output]) -> Output:
    return Output(*(torch.cat(column) for column in zip(*parts, strict=True)))


class Passes:
    def __init__(self, corrector: Corrector, x: Tensor, frames: Frames, proceed: Forward) -> None:
        self.corrector, self.x, self.frames, self.proceed = corrector, x, frames, proceed
        self.fresh = rows_of(x, frames.fresh)
        self.spectra: Spectra | None = None
        """Those of the fresh rows, once they are known."""
        self._made = [made] if (made := offered()) else []

    def whole(self, correction: ImageCorrection) -> Output:
        """Every row's output under a held correction."""
        if (output := self._known(correction)) is None:
            spectra = self.spectra if self.fresh is self.x else None
            output = self.corrector.held(correction, self.x, spectra, self.proceed)
            self._made.append((correction, output))
        return output

    def held(self, correction: ImageCorrection, rows: list[int]) -> Output:
        """The output for some rows under a held correction."""
        if len(rows) == len(self.x):
            return self.whole(correction)
        if (output := self._known(correction)) is not None:
            return Output(*(part[rows] for part in output))
        spectra = self.spectra if rows is self.frames.fresh else None
        return self.corrector.held(correction, self.x[rows], spectra, self.proceed)

    def answer(self, correction: ImageCorrection, fresh: Output | None) -> Output:
        """Every row's output, given the `fresh` ones' if that is known. The frozen model answers junk."""
        frames = self.frames
        if fresh is not None and self.fresh is self.x:
            return fresh
        if (correction.is_idle or not frames.junk) and (fresh is None or self._known(correction)):
            return self.whole(correction)
        parts = [] if fresh is None else [(frames.fresh, fresh)]
        if rest := frames.repeats if fresh is not None else sorted(frames.fresh + frames.repeats):
            parts.append((rest, self.held(correction, rest)))
        if frames.junk:
            parts.append((frames.junk, self.proceed(self.x[frames.junk])))
        order = torch.tensor([row for rows, _ in parts for row in rows]).argsort().tolist()
        return Output(*(column[order] for column in joined([part for _, part in parts])))

    def _known(self, correction: ImageCorrection) -> Output | None:
        return next((output for made, output in self._made if correction.acts_like(made)), None)
