"""The part of prior-matched normalisation that looks at the inputs: it notices a shift, and filters it out."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ofu.engine.context import Context
from ofu.maths import spectrum
from ofu.maths.drift import Frame, describe_rows, fit_frame
from ofu.maths.moments import ByClass, Tally
from ofu.maths.spectrum import FINE, Spectra

WILD = 10
"""An input with a value this many times any in the source data would swamp every average."""


class Look(NamedTuple):
    """One batch, as the watch sees it."""

    coordinates: Tensor
    spectra: Spectra | None


def _largest(x: Tensor) -> Tensor:
    return x.flatten(1).float().abs().amax(1)


def _spectral(spectra: Spectra) -> Tensor:
    return torch.cat([spectra.level, spectra.pooled(FINE).flatten(1)], 1)


def _describe(level: Tensor, outline: Tensor, floor: Tensor) -> Tensor:
    return torch.cat([level, (outline + floor).log()], 1)


def study_inputs(context: Context, index: Tensor) -> dict[str, Any]:
    """What an `ImageWatch` needs to know about these examples of `val`."""
    spread_out = index[:: max(1, len(index) // 128)]
    sample = torch.cat([x for x, _ in context.batches("val", spread_out)])
    axes = spectrum.colour_axes(sample) if spectrum.is_image(sample) else None
    width = min(32, sample[0].numel())
    tally, pieces = Tally(context.classes), []
    for x, y in context.batches("val", index):
        if axes is None:
            pieces.append((y, _largest(x), describe_rows(x, width)))
        else:
            spectra = spectrum.analyse(x, axes)
            tally.add(_spectral(spectra), y)
            pieces.append((y, _largest(x), spectra.level, spectra.outline()))
    labels, largest, *parts = (torch.cat(column) for column in zip(*pieces, strict=True))
    found: dict[str, Any] = {"largest": largest.max(), "axes": axes, "width": width}
    if axes is not None:
        # Grey images in three channels have no power but rounding error along two axes.
        typical = parts[1].median(0).values
        found["floor"] = 0.02 * typical + 1e-7 * parts[1].mean() + 1e-20
        found["spectra"] = tally.result()
        parts = [_describe(parts[0], parts[1], found["floor"])]
    return found | {"frame": fit_frame(parts[0], labels, context.classes)}


class ImageWatch:
    """Describes an image by its mean colour and its log power in coarse bands; other inputs by local means."""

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

    @staticmethod
    def measure(spectra: Spectra) -> Tensor:
        """The batch's mean colour and mean power in the filter's bands, as one vector."""
        mean = Spectra(spectra.level.mean(0, True), spectra.coefficients, spectra.power.mean(0, True))
        return _spectral(mean)[0]

    def filtered(
        self, spectra: Spectra, found: Tensor, mix: Tensor, sampling: Tensor, doubt: float
    ) -> Tensor:
        """The batch, under the filter that takes the window's `found` toward the source's for this mix."""
        assert self.spectra is not None
        channels, bands = len(self.axes), len(FINE) - 1
        wanted, noise = mix @ self.spectra.means, self.spectra.noise(sampling, doubt)
        floor = self.source["floor"].min()
        typical = self.spectra.means[:, channels:].mean(0) + floor
        powers = found[channels:] + floor, wanted[channels:] + floor, noise[channels:] / typical.square()
        gains = spectrum.log_gains(*(part.view(channels, bands, bands) for part in powers)).exp()
        residual = (wanted - found)[:channels]
        share = (1 - noise[:channels] / residual.square().clamp_min(1e-20)).clamp_min(0)
        level = (spectra.level - found[:channels]) * gains[:, 0, 0] + found[:channels] + share * residual
        return spectrum.synthesise(spectra, gains, level, self.axes)
