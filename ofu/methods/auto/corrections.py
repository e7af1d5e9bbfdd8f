"""The ways to correct shifted images, and a pass through the network under each."""

from contextlib import nullcontext
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ofu.methods.auto.image_watch import ImageWatch
from ofu.methods.auto.layer_match import LayerMatch
from ofu.methods.auto.moments import Belief
from ofu.methods.auto.spectrum import Spectra, synthesise
from ofu.nn.network import Forward, Output


class Kind(IntEnum):
    """The values of the signal `correction`."""

    NONE = 0
    LAYERS = 1
    FILTER_AND_LAYERS = 2
    FILTER = 3


FILTERING, MATCHING = (Kind.FILTER, Kind.FILTER_AND_LAYERS), (Kind.LAYERS, Kind.FILTER_AND_LAYERS)


class Correction(NamedTuple):
    """One kind of correction, as the stream has shaped it so far."""

    kind: int
    size: int
    """The images that it rests on."""
    mix: Tensor
    """The classes predicted for them."""
    forecast: Tensor
    """The classes predicted for the latest few."""
    power: Tensor
    design: list[Tensor]
    """The filter's gains and levels, if there is one."""
    moments: Tensor
    """The window's two moments at each layer's channels, then the gain and offset that correct them."""


class Corrector:
    """Runs the network under a `Correction`, and works out the next one. It has no state of its own."""

    PULL = 0.15
    """The share of the source's mix in the one assumed. It lets go of a class that only the shift favours."""
    DOUBT = 0.01
    """The squared distance between the mix of predicted classes and the true one, however long the window."""
    FORECAST_IMAGES = 32

    def __init__(
        self, watch: ImageWatch, layers: LayerMatch | None, counts: Tensor, prior: Tensor, passes: int
    ) -> None:
        self.watch, self.layers, self.passes = watch, layers, passes
        self.counts, self.prior = counts.clamp_min(1), prior.float()

    def begin(self, kind: int, forecast: Tensor | None = None) -> Correction:
        spectra, zeros = self.watch.spectra, self.prior.new_zeros
        power = zeros(len(spectra.within) if spectra is not None and kind in FILTERING else 0)
        moments = zeros(4, sum(self.layers.widths) if self.layers and kind in MATCHING else 0)
        return Correction(
            int(kind), 0, self.prior, self.prior if forecast is None else forecast, power, [], moments
        )

    def held(self, now: Correction, x: Tensor, spectra: Spectra | None, proceed: Forward) -> Output:
        """The output under the correction as it stands."""
        if not now.size or now.kind == Kind.NONE:
            return proceed(x)
        if now.design and spectra is None:
            spectra = self.watch.look(x).spectra
        with self.layers.applied(now.moments[2:]) if self.layers and now.kind in MATCHING else nullcontext():
            return proceed(self._filtered(x, spectra, now.design))

    def measured(
        self, now: Correction, x: Tensor, spectra: Spectra | None, limit: int, proceed: Forward
    ) -> tuple[Output, Correction]:
        """The output once the batch has joined a window of at most `limit` images, and that correction."""
        size = min(now.size + len(x), limit)
        weight, after = len(x) / size, now._replace(size=size, design=[])
        filters = spectra is not None and now.kind in FILTERING and x.is_floating_point()
        if spectra is not None and filters:
            after = after._replace(power=now.power.lerp(self.watch.measure(spectra), weight))
        batch_mix = now.forecast if weight < 1 or len(x) < 8 else self.prior
        for done in range(self.passes if weight > 0.6 else min(2, self.passes) if weight > 0.3 else 1):
            belief = self._belief(now.mix.lerp(batch_mix, weight), size, 0 if done else weight)
            if filters:
                after = after._replace(design=self.watch.design(after.power, belief, x[0, 0].numel()))
            inputs = self._filtered(x, spectra, after.design)
            if self.layers and now.kind in MATCHING:
                with self.layers.measuring(now.moments[:2], weight, belief) as sites:
                    output = proceed(inputs)
                after = after._replace(moments=torch.cat(sites, 1))
            else:
                output = proceed(inputs)
            batch_mix = self._mix_of(output)
        return output, after._replace(mix=now.mix.lerp(batch_mix, weight))

    def with_forecast(self, now: Correction, output: Output) -> Correction:
        """The correction, told which classes the latest images were given."""
        weight = 1 - (1 - 1 / self.FORECAST_IMAGES) ** len(output.logits)
        return now._replace(forecast=now.forecast.lerp(self._mix_of(output), weight))

    def _mix_of(self, output: Output) -> Tensor:
        # Hard labels before reweighting: whatever the prior has sharpened would feed itself and run away.
        labels = output.logits.argmax(1)
        return torch.zeros_like(self.prior).index_add_(0, labels, self.prior.new_ones(len(labels))) / len(
            labels
        )

    def _filtered(self, x: Tensor, spectra: Spectra | None, design: list[Tensor]) -> Tensor:
        if not design or spectra is None or not x.is_floating_point():
            return x
        return torch.empty_like(x).copy_(synthesise(spectra, design[0], design[1], self.watch.axes))

    def _belief(self, mix: Tensor, size: int, unseen: float) -> Belief:
        """`unseen` is the window's share of images that have not been through the network yet."""
        pulled = mix.lerp(self.prior, self.PULL)
        sampling = 1 / size + (pulled.square() / self.counts).sum()
        return Belief(pulled, sampling, self.DOUBT + 1 / size + unseen**2 + (pulled - mix).square().sum())
