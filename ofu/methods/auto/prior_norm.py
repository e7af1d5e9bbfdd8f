"""Prior-matched normalisation: undo a shift of the images without undoing a shift of the classes."""

import logging
import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ofu.engine.adapter import Adapter
from ofu.engine.step import Step
from ofu.errors import NotNow, check_number
from ofu.inputs.source import balanced
from ofu.methods.auto.drift import Window
from ofu.methods.auto.image_watch import ImageWatch, Look, study_inputs
from ofu.methods.auto.layer_match import LayerMatch, study_layers
from ofu.methods.auto.moments import Belief
from ofu.methods.auto.spectrum import synthesise
from ofu.nn.network import Forward, Network, Output

log = logging.getLogger(__name__)


class PriorMatchedNorm(Adapter):
    """Maps the stream's statistics onto those that source images would show under the stream's class mix.

    The statistics are the images' spectrum (`spectrum`) and each layer's channel moments (`layers`), over the
    last `window` images or since the images last changed. The mix is that of the classes predicted in that
    window. While the images look like some mix of the source classes, the network runs untouched. Just after
    a change, a batch takes up to `passes` forward passes, each with the mix that the last one found. Once the
    window has filled, only one batch in `refresh` is measured. With `predict_first`, a batch is predicted
    under the correction that earlier batches gave.
    """

    needs = ("val",)
    alters_model = True
    stateful = ("seen", "shift", "size", "mix", "forecast", "power", "design", "moments")

    PULL = 0.15
    """The share of the source's mix in the one assumed. It lets go of a class that only the shift favours."""
    DOUBT = 0.01
    """The squared distance between the mix of predicted classes and the true one, however long the window."""
    FORECAST_IMAGES = 32
    RELEASE = 0.8
    """Correction starts at a shift of 1 and stops under this, so that it does not flicker."""

    def __init__(
        self,
        window: int = 512,
        passes: int = 3,
        refresh: int = 4,
        spectrum: bool = True,
        layers: bool = True,
        predict_first: bool = False,
    ) -> None:
        check_number("window", window, 1, 1_000_000, whole=True)
        check_number("passes", passes, 1, 100, whole=True)
        check_number("refresh", refresh, 1, whole=True)
        self.refresh, self.predict_first = refresh, predict_first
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
        self.moments = zeros(4, 0 if self.layers is None else sum(self.layers.widths))
        """The window's two moments at each layer's channels, then the gain and offset that correct them."""
        self.design: list[Tensor] = []
        """The filter's gains and levels, if there is one."""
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
        """Whether a correction is at work, deep enough to remove most of a shift's bias toward classes."""
        return self.size > 0 and self.layers is not None and len(self.layers.names) > 1

    def forward(self, x: Tensor, proceed: Forward) -> Output:
        self._next = {}
        if not self.predict_first:
            return self._follow(x, proceed)
        self._proceed = proceed
        if not self.size:
            return proceed(x)
        if (wild := self.watch.wild(x)).any():
            return _around(x, wild, proceed, lambda tame: self.forward(tame, proceed))
        return self._held(x, self.watch.look(x), proceed)

    def _follow(self, x: Tensor, proceed: Forward) -> Output:
        """The output once the batch has joined the window. The state that results waits in `_next`."""
        limit = max(self.window, 4 * len(x))
        look, wild = self.watch.look(x), self.watch.wild(x)
        seen, change = self.seen.advance(look.coordinates, self.watch.frame, limit)
        # The step's one wait for the device: these decide how many passes it takes, and of what kind.
        shift, changed, any_wild = torch.stack([seen.shift(self.watch.frame), change, wild.any()]).tolist()
        if any_wild:
            return _around(x, wild, proceed, lambda tame: self._follow(tame, proceed))
        kept, after = 0 if changed else self.size, {}
        if shift <= (self.RELEASE if kept else 1) or not (self.filters or self.layers):
            output, after = proceed(x), {"size": 0}
        elif self.context.clock % min(self.refresh, 1 + kept // max(64, 4 * len(x))):
            output = self._held(x, look, proceed)
        else:
            output, after = self._measured(x, look, min(kept + len(x), limit), proceed)
        forecast = self.forecast.lerp(self._mix_of(output), -math.expm1(-len(x) / self.FORECAST_IMAGES))
        self._next = after | {"seen": seen, "shift": shift, "forecast": forecast}
        return output

    def _mix_of(self, output: Output) -> Tensor:
        # Hard labels before reweighting: whatever the prior has sharpened would feed itself and run away.
        labels = output.logits.argmax(1)
        return torch.zeros_like(self.mix).index_add_(0, labels, self.mix.new_ones(len(labels))) / len(labels)

    def _filtered(self, x: Tensor, look: Look, design: list[Tensor]) -> Tensor:
        if not design or look.spectra is None or not x.is_floating_point():
            return x
        return torch.empty_like(x).copy_(synthesise(look.spectra, design[0], design[1], self.watch.axes))

    def _held(self, x: Tensor, look: Look, proceed: Forward) -> Output:
        """The output under the correction as it stands."""
        model = self.context.network.model
        with self.layers.applied(model, self.moments[2:]) if self.layers else nullcontext():
            return proceed(self._filtered(x, look, self.design))

    def _belief(self, mix: Tensor, size: int, unseen: float) -> Belief:
        """`unseen` is the window's share of images that have not been through the network yet."""
        pulled = mix.lerp(self.context.source_prior.float(), self.PULL)
        sampling = 1 / size + (pulled.square() / self.counts).sum()
        return Belief(pulled, sampling, self.DOUBT + 1 / size + unseen**2 + (pulled - mix).square().sum())

    def _measured(self, x: Tensor, look: Look, size: int, proceed: Forward) -> tuple[Output, dict[str, Any]]:
        weight = len(x) / size
        after: dict[str, Any] = {"size": size, "design": []}
        spectra = look.spectra if self.filters and x.is_floating_point() else None
        if spectra is not None:
            after["power"] = self.power.lerp(self.watch.measure(spectra), weight)
        batch_mix = self.forecast if weight < 1 or len(x) < 8 else self.context.source_prior.float()
        for done in range(self.passes if weight > 0.6 else min(2, self.passes) if weight > 0.3 else 1):
            belief = self._belief(self.mix.lerp(batch_mix, weight), size, 0 if done else weight)
            if spectra is not None:
                after["design"] = self.watch.design(after["power"], belief, x[0, 0].numel())
            inputs = self._filtered(x, look, after["design"])
            if self.layers is None:
                output = proceed(inputs)
            else:
                model = self.context.network.model
                with self.layers.measuring(model, self.moments[:2], weight, belief) as sites:
                    output = proceed(inputs)
                after["moments"] = torch.cat(sites, 1)
            batch_mix = self._mix_of(output)
        return output, after | {"mix": self.mix.lerp(batch_mix, weight)}

    def observe(self, step: Step) -> None:
        if self.predict_first:
            self._follow(step.inputs, self._proceed)
        for name, value in self._next.items():
            setattr(self, name, value)
        self._next = {}

    def signals(self) -> dict[str, Tensor | float]:
        return {"image_shift": self.shift, "correction_window": self.size}

    def export(self, network: Network) -> None:
        if not self.size:
            return
        if self.design:
            raise NotNow(
                "Cannot export: the images have shifted, and no weights can hold the filter that corrects "
                "them. Start a new run with spectrum=false, which corrects the layers alone."
            )
        if self.layers:
            self.layers.fold(network.model, self.moments[2:])


def _around(x: Tensor, wild: Tensor, plain: Forward, corrected: Forward) -> Output:
    """Wild inputs get the plain network's output, and leave no trace."""
    output = plain(x)
    if wild.all():
        return output
    tame = corrected(x[~wild])
    return Output(*(whole.index_put((~wild,), part) for whole, part in zip(output, tame, strict=True)))
