"""Prior-matched normalisation: undo a shift of the images without undoing a shift of the classes."""

import logging
import math
from typing import Any

import torch
from torch import Tensor

from ofu.callbacks.image_watch import ImageWatch, Look, study_inputs
from ofu.callbacks.layer_match import LayerMatch, study_layers
from ofu.engine.adapter import Adapter
from ofu.engine.source import balanced
from ofu.engine.step import Step
from ofu.errors import OfuError, check_number
from ofu.maths.drift import Window
from ofu.nn.network import Forward, Network, Output

log = logging.getLogger(__name__)


class PriorMatchedNorm(Adapter):
    """Maps the stream's statistics onto those that source images would show under the stream's class mix.

    The statistics are the images' spectrum (`spectrum`) and each layer's channel moments (`layers`), over the
    last `window` images or since the images last changed. The mix is that of the predicted classes in the same
    window. While the images look like some mix of the source classes, the network runs untouched. Just after
    a change, a batch takes up to `passes` forward passes, each with the mix that the last one found.
    """

    needs = ("val",)
    alters_model = True
    stateful = ("seen", "shift", "size", "mix", "forecast", "power", "moments")

    DOUBT = 0.03
    """The squared distance between the mix of predicted classes and the true one, however long the window."""
    FORECAST_IMAGES = 32
    RELEASE = 0.8
    """Correction starts at a shift of 1 and stops under this, so that it does not flicker."""

    def __init__(
        self, window: int = 512, passes: int = 3, spectrum: bool = True, layers: bool = True
    ) -> None:
        check_number("window", window, 1, 1_000_000, whole=True)
        check_number("passes", passes, 1, 100, whole=True)
        self.window, self.passes, self.use_spectrum, self.use_layers = window, passes, spectrum, layers

    def start(self) -> None:
        context = self.context
        source = context.remember(f"prior-matched statistics {self.use_layers}", self._study)
        self.watch, self.counts = ImageWatch(source["inputs"]), source["counts"]
        self.layers = None if source["layers"] is None else LayerMatch(source["layers"])
        self.filters = self.use_spectrum and self.watch.spectra is not None
        zeros = self.counts.new_zeros
        self.seen, self.shift = Window.empty(self.watch.frame), 0.0
        self.size = 0
        """Images behind `mix`, `power` and `moments`; 0 while nothing is being corrected."""
        self.mix, self.forecast = context.source_prior.float(), context.source_prior.float()
        self.power = zeros(0 if self.watch.spectra is None else len(self.watch.spectra.within))
        self.moments = zeros(2, 0 if self.layers is None else sum(self.layers.widths))
        self._next: dict[str, Any] = {}
        log.info(
            "Shifted inputs will be corrected at %d layers%s.",
            0 if self.layers is None else len(self.layers.names),
            " and in their spectrum" if self.filters else "",
        )

    def _study(self) -> dict[str, Any]:
        context = self.context
        labels = context.held_out().labels
        index = balanced(labels, max(2500, 10 * context.classes), context.draw("prior-matched statistics"))
        return {
            "counts": labels[index.to(labels.device)].bincount().float(),
            "inputs": study_inputs(context, index),
            "layers": study_layers(context, index) if self.use_layers else None,
        }

    @property
    def removes_bias(self) -> bool:
        """Whether the correction reaches deep enough to keep a shift of the images from favouring a class."""
        return self.layers is not None and len(self.layers.names) > 1

    def forward(self, x: Tensor, proceed: Forward) -> Output:
        self._next = {}
        limit = max(self.window, 4 * len(x))
        look, wild = self.watch.look(x), self.watch.wild(x)
        seen, change = self.seen.advance(look.coordinates, self.watch.frame, limit)
        # The step's one wait for the device: these decide how many passes it takes, and of what kind.
        shift, changed, any_wild = torch.stack([seen.shift(self.watch.frame), change, wild.any()]).tolist()
        if any_wild:
            return self._around(x, wild, proceed)
        kept = 0 if changed else self.size
        if shift > (self.RELEASE if kept else 1) and (self.filters or self.layers):
            output, after = self._corrected(x, look, min(kept + len(x), limit), proceed)
        else:
            output, after = proceed(x), {"size": 0}
        forecast = self.forecast.lerp(self._mix_of(output), -math.expm1(-len(x) / self.FORECAST_IMAGES))
        self._next = after | {"seen": seen, "shift": shift, "forecast": forecast}
        return output

    def _around(self, x: Tensor, wild: Tensor, proceed: Forward) -> Output:
        """Wild inputs get the plain network's output, and leave no trace."""
        output = proceed(x)
        if wild.all():
            return output
        tame = self.forward(x[~wild], proceed)
        return Output(*(whole.index_put((~wild,), part) for whole, part in zip(output, tame, strict=True)))

    def _mix_of(self, output: Output) -> Tensor:
        # Hard labels before reweighting: anything that the prior has sharpened would feed itself and run away.
        labels = output.logits.argmax(1)
        return torch.zeros_like(self.mix).index_add_(0, labels, self.mix.new_ones(len(labels))) / len(labels)

    def _uncertainty(self, mix: Tensor, size: int) -> tuple[Tensor, float]:
        """The arguments of `ByClass.noise`."""
        return 1 / size + (mix.square() / self.counts).sum(), self.DOUBT + 1 / size

    def _corrected(self, x: Tensor, look: Look, size: int, proceed: Forward) -> tuple[Output, dict[str, Any]]:
        weight = len(x) / size
        after: dict[str, Any] = {"size": size}
        spectra = look.spectra if self.filters and x.is_floating_point() else None
        if spectra is not None:
            after["power"] = self.power.lerp(self.watch.measure(spectra), weight)
        batch_mix = self.forecast if weight < 1 or len(x) < 8 else self.context.source_prior.float()
        for done in range(self.passes if weight > 0.6 else min(2, self.passes) if weight > 0.3 else 1):
            mix = self.mix.lerp(batch_mix, weight)
            sampling, doubt = self._uncertainty(mix, size)
            # Until the batch has been through once, its own mix is a guess.
            belief = mix, sampling, doubt + (0 if done else weight**2)
            inputs = x
            if spectra is not None:
                inputs = torch.empty_like(x).copy_(self.watch.filtered(spectra, after["power"], *belief))
            if self.layers is None:
                output = proceed(inputs)
            else:
                with self.layers.applied(
                    self.context.network.model, self.moments, weight, *belief
                ) as moments:
                    output = proceed(inputs)
                after["moments"] = torch.cat(moments, 1).detach()
            batch_mix = self._mix_of(output)
        return output, after | {"mix": self.mix.lerp(batch_mix, weight)}

    def observe(self, step: Step) -> None:
        for name, value in self._next.items():
            setattr(self, name, value)
        self._next = {}

    def signals(self) -> dict[str, Tensor | float]:
        return {"image_shift": self.shift, "correction_window": self.size}

    def export(self, network: Network) -> None:
        if not self.size:
            return
        if self.filters:
            raise OfuError(
                "Cannot export now: the images have shifted and are being filtered, which is no layer of the "
                "model. Adapt with spectrum=false to export at any time."
            )
        assert self.layers is not None
        if not self.layers.foldable(network.model):
            raise OfuError(
                "Cannot export: the correction goes into the convolutions' biases, and one has none."
            )
        self.layers.fold(network.model, self.moments, self.mix, *self._uncertainty(self.mix, self.size))
