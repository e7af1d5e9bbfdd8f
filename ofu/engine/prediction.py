"""A batch's way through a method's `forward` and `refine`, around any rows that are not finite."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ofu.core.records import Screened
from ofu.engine.adapter import Adapter
from ofu.engine.context import Context
from ofu.engine.precision import NO_GRADIENT
from ofu.engine.step import Step
from ofu.errors import OfuError
from ofu.inputs.rows import Mask, finite_rows, spread
from ofu.inputs.screening import explained, holds_scores
from ofu.inputs.source import moved
from ofu.nn.modes import mixes_rows
from ofu.nn.network import Forward, Output
from ofu.nn.scores import finite_masks


class Prediction(NamedTuple):
    """`logits` and `raw` have a row for every input, which is NaN where that was set aside."""

    logits: Tensor
    raw: Tensor
    step: Step | None
    skipped: int | Tensor = 0
    failed: bool = False
    """Whether finite inputs gave no finite output at all."""
    rows: Tensor | None = None
    """(B,) bool: the inputs that `step` holds, if it does not have a row for each."""
    inputs: Tensor | None = None
    frozen: Tensor | None = None
    """The frozen model's logits, if they are known."""
    frozen_features: Tensor | None = None
    """The frozen model's features, if `frozen` comes from a pass of its own."""
    withheld: Tensor | None = None
    """The adapted logits, if the frozen model has answered in their place."""


class Predictor:
    """It changes no state, so several threads may call it at once."""

    def __init__(self, context: Context, adapters: Sequence[Adapter]) -> None:
        self.context, self.adapters = context, adapters
        self._needs_graph = any(adapter.needs_graph for adapter in adapters)
        self._trains = self._needs_graph or any(
            adapter.changes_weights or adapter.learns for adapter in adapters
        )
        self._splits = all(adapter.pooling == "split" for adapter in adapters)
        self._splits &= not mixes_rows(context.network.model)

    def __call__(self, x: Tensor, known: Output | None, keep_graph: bool) -> Prediction:
        """`known` is the network's output on `x`, if the caller has it already."""
        context, readout = self.context, self.context.network.readout
        x = x.cpu() if context.device.type == "cpu" else x
        x = x.clone() if x.is_inference() else x
        if readout.masked and holds_scores(context.network.model, x):
            x = finite_masks(x)
        prediction = self._predict(x, known, keep_graph)
        step, raw = prediction.step, prediction.raw
        altered = step is not None and any(adapter.has_altered(step) for adapter in self.adapters)
        return prediction._replace(
            logits=readout.with_infinities(prediction.logits, raw),
            inputs=x,
            frozen=None if altered else raw,
        )

    def with_frozen(self, prediction: Prediction) -> Prediction:
        """With the frozen model's logits, which cost a pass if the network has been altered."""
        step, rows = prediction.step, prediction.rows
        if prediction.frozen is not None or step is None:
            return prediction
        features, logits = (
            part if rows is None else spread(part, rows) for part in self.context.frozen(step.inputs)
        )
        return prediction._replace(frozen=logits, frozen_features=features)

    def handed_back(self, prediction: Prediction) -> Prediction:
        """The frozen model answers. A row that the method has set aside stays so."""
        prediction = self.with_frozen(prediction)
        assert prediction.frozen is not None
        logits = prediction.frozen.where(~prediction.logits[:, :1].isnan(), torch.nan)
        logits = self.context.network.readout.with_infinities(logits, prediction.frozen)
        return prediction._replace(logits=logits, withheld=prediction.logits)

    def _final(self, step: Step) -> Tensor:
        """The adapters never see what the monitor makes of their logits, so it cannot feed back into them."""
        if (screened := step.records.get(Screened)) is not None and screened.changed:
            return step.logits
        return self.context.monitor.refine(step.features.detach(), step.logits)

    def _predict(self, x: Tensor, known: Output | None, keep_graph: bool) -> Prediction:
        setup, device = self.context.setup, self.context.device
        if not len(x):
            return self._predict_some(x, torch.zeros(0, dtype=torch.bool), keep_graph)
        if setup.finite_check(x.device) is True and (usable := finite_rows(x)) is not None:
            return self._predict_some(x, usable, keep_graph)
        x, check = moved(x, device), setup.finite_check(device)
        if check == "mask":
            mask = Mask(x)
            step = self._refine(mask.inputs, mask.output(known or self._forward(mask.inputs, keep_graph)))
            return Prediction(mask(self._final(step)), mask(step.raw.detach()), step, (~mask.usable).sum())
        output = known or self._forward(x, keep_graph)
        if check and (usable := finite_rows(output.logits)) is not None:
            return self._predict_some(x, usable, keep_graph)._replace(failed=not bool(usable.any()))
        step = self._refine(x, output)
        return Prediction(self._final(step), step.raw.detach(), step)

    def _predict_some(self, x: Tensor, usable: Tensor, keep_graph: bool) -> Prediction:
        if not usable.any():
            nothing = torch.full((len(x), self.context.classes), torch.nan, device=self.context.device)
            return Prediction(nothing, nothing, None, len(x), rows=usable)
        some = self._predict(x[usable], None, keep_graph)
        return some._replace(
            logits=spread(some.logits, usable),
            raw=spread(some.raw, usable),
            skipped=some.skipped + int((~usable).sum()),
            rows=usable if some.rows is None else usable.masked_scatter(usable, some.rows.to(usable.device)),
        )

    def _forward(self, x: Tensor, keep_graph: bool) -> Output:
        context = self.context
        forward: Forward = context.run if self._trains else context.infer
        if self._splits:
            forward = context.pool.split(forward)
        for adapter in self.adapters:
            forward = functools.partial(adapter.forward, proceed=forward)
        graph = keep_graph and self._needs_graph
        with torch.set_grad_enabled(graph), explained(x):
            output = forward(x)
        if output.logits.shape != (expected := (len(x), context.classes)):
            raise OfuError(f"The model gave scores of shape {tuple(output.logits.shape)}, not {expected}.")
        if graph and not context.clock and not output.logits.requires_grad:
            raise OfuError(NO_GRADIENT)
        return output

    def _refine(self, x: Tensor, output: Output) -> Step:
        step = Step(x, output.features, output.logits, output.logits.detach())
        for adapter in self.adapters:
            if (logits := adapter.refine(step)) is not step.logits:
                if not isinstance(logits, Tensor) or logits.shape != step.logits.shape:
                    raise OfuError(f"{type(adapter).__name__}.refine must return logits of shape (B, K).")
                step = Step(x, step.features, step.raw, logits.detach().float(), step.records)
        return step
