"""The part of prior-matched normalisation that looks at the inputs: it notices a shift and filters it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ofu.engine.context import Context
from ofu.methods.auto import spectrum
from ofu.methods.auto.drift import Frame, describe_rows, fit_frame
from ofu.methods.auto.moments import Belief, ByClass, Tally, match
from ofu.methods.auto.spectrum import FINE, Spectra

WILD = 10
"""An input with a value this many times any in the source data would swamp every average."""


class Look(NamedTuple):
    """One batch, as the watch sees it."""

    coordinates: Tensor
    spectra: Spectra | None


def _largest(x: Tensor) -> Tensor:
    return x.flatten(1).float().abs().amax(1)


def _spectral(spectra: Spectra, centre: Tensor) -> Tensor:
    level = spectra.level - centre
    return torch.cat([level, level.square(), spectra.pooled(FINE).flatten(1)], 1)


def _describe(level: Tensor, outline: Tensor, floor: Tensor) -> Tensor:
    return torch.cat([level, (outline + floor).log()], 1)


def study_inputs(context: Context, index: Tensor) -> dict[str, Any]:
    """What an `ImageWatch` needs to know about these examples of `val`."""
    spread_out = index[:: max(1, len(index) // 128)]
    sample = torch.cat([x for x, _ in context.batches("val", spread_out)])
    axes = spectrum.colour_axes(sample) if spectrum.is_image(sample) else None
    centre = None if axes is None else spectrum.analyse(sample, axes).level.mean(0)
    width = min(32, sample[0].numel())
    tally = Tally(context.classes)
    pieces: list[tuple[Tensor, ...]] = []
    for x, y in context.batches("val", index):
        if axes is None or centre is None:
            pieces.append((y, _largest(x), describe_rows(x, width)))
        else:
            spectra = spectrum.analyse(x, axes)
            tally.add(_spectral(spectra, centre), y)
            pieces.append((y, _largest(x), spectra.level, spectra.outline()))
    labels, largest, *parts = (torch.cat(column) for column in zip(*pieces, strict=True))
    found: dict[str, Any] = {"largest": largest.max(), "axes": axes, "centre": centre, "width": width}
    if axes is not None:
        # Grey images in three channels have no power but rounding error along two axes.
        typical = parts[1].median(0).values
        found["floor"] = 0.02 * typical + 1e-7 * parts[1].mean() + 1e-20
        found["spectra"] = tally.result()
        parts = [_describe(parts[0], parts[1], found["floor"])]
    return found | {"frame": fit_frame(parts[0], labels, context.classes)}


class ImageWatch:
    """Describes an image by its mean colour and log power in coarse bands; other inputs by local means."""

    def __init__(self, source: dict[str, Any]) -> None:
        self.source, self.axes, self.frame = source, source["axes"], Frame(*source["frame"])
        self.spectra = None if self.axes is None else ByClass(*source["spectra"])

    def wild(self, x: Tensor) -> Tensor:
        return _largest(x) > WILD * self.source["largest"]

    def look(self, x: Tensor) -> Look:
        if self.axes is None:
            return Look(self.frame(describe_rows(x, self.source["width"])), None)
        spectra = spectrum.analyse(x, self.axes)
        return Look(self.frame(_describe(spectra.level, spectra.outline(), self.source["floor"])), spectra)

    def measure(self, spectra: Spectra) -> Tensor:
        """One vector: the moments of the batch's mean colours, and its mean power in the filter's bands."""
        return _spectral(spectra, self.source["centre"]).mean(0)

    def design(self, found: Tensor, belief: Belief, pixels: int) -> list[Tensor]:
        """The `gains` and `levels` of the filter that takes a window's `found` toward the source's."""
        assert self.spectra is not None
        channels, bands = len(self.axes), len(FINE) - 1
        split = 2 * channels
        wanted, noise = belief.mix @ self.spectra.means, self.spectra.noise(belief)
        floor = self.source["floor"].min()
        typical = self.spectra.means[:, split:].mean(0) + floor
        powers = found[split:] + floor, wanted[split:] + floor, noise[split:], typical
        gains = spectrum.log_gains(*(part.view(channels, bands, bands) for part in powers)).exp()
        floor = floor / pixels  # From the power of one coefficient to the variance of an image's mean.
        least = floor + self.spectra.within[:channels] * belief.sampling
        found, wanted, noise = (part[:split].view(2, -1) for part in (found, wanted, noise))
        gain, offset = match(found, wanted, noise + torch.stack([floor, floor.square()])[:, None], least)
        return [gains, torch.stack([gain, torch.addcmul(offset, self.source["centre"], 1 - gain)])]
