"""Runs a method's adapters over a model, batch by batch. All three drivers call this."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ofu import storage
from ofu.engine import saving
from ofu.engine.adapter import Adapter
from ofu.engine.context import Context
from ofu.engine.method import Method
from ofu.engine.precision import NO_GRADIENT, Precision
from ofu.engine.records import recording
from ofu.engine.step import Step
from ofu.errors import OfuError, OfuWarning
from ofu.inputs.rows import Mask, finite_rows, spread
from ofu.inputs.screening import Survey, check_batch, check_trainable, explained, survey, to_layout
from ofu.inputs.setup import Setup
from ofu.inputs.source import Source, moved
from ofu.maths.simplex import total_variation
from ofu.nn.modes import modes_restored
from ofu.nn.network import Forward, Network, Output, is_compiled
from ofu.nn.state import copied, set_weights, weights_of

RECENT = 1000
"""The running mean of predictions starts to forget after this many images."""


class Prediction(NamedTuple):
    """A row for every input; NaN where it was set aside."""

    logits: Tensor
    raw: Tensor
    step: Step | None
    skipped: int | Tensor = 0
    failed: bool = False


class Engine:
    """Adapts `model` in place. It starts at the first chance: from source data, a saved state or a batch.

    With `channels_last`, the model is put in that layout if a trial gives the same logits there.
    """

    def __init__(
        self,
        model: nn.Module,
        method: Method,
        setup: Setup,
        precision: Precision,
        channels_last: bool = False,
    ) -> None:
        self.model, self.method, self.setup, self.precision = model, method, setup, precision
        self.adapters, self.channels_last = method.adapters, channels_last
        self.alters_model = any(adapter.alters_model for adapter in self.adapters)
        self._graph = any(adapter.needs_graph for adapter in self.adapters)
        self.source = Source(setup.val, setup.train, setup.examples, setup.classes)
        self.started = False
        self.initial: dict[str, Tensor] = {}
        """The source weights, if the method may change them."""
        self.skipped: int | Tensor = 0
        self.compiled, self._warned = is_compiled(model), False
        self._undo: ExitStack | None = None
        for adapter in self.adapters:
            adapter.check(model)
        if any(type(adapter).learn is not Adapter.learn for adapter in self.adapters):
            check_trainable(model)

    def __getstate__(self) -> dict[str, Any]:
        self.close()
        return self.__dict__

    @contextmanager
    def working(self) -> Iterator[None]:
        """Leave whatever mode the caller is in: tensors made in inference mode could never be trained."""
        with torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
            if torch.is_autocast_enabled(self.precision.device.type):
                stack.enter_context(torch.autocast(self.precision.device.type, enabled=False))
            if (dtype := torch.get_default_dtype()) != torch.float32:  # As in a "bf16-true" Trainer's step.
                stack.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(torch.float32)
            self.hold_eager(stack)
            yield

    def hold_eager(self, stack: ExitStack) -> None:
        """Compiled code would ignore the hooks that are added after its first run."""
        if self.compiled:
            stack.enter_context(torch.compiler.set_stance("force_eager"))

    def start_from_source(self) -> None:
        """Start now if the method uses source data; refuse if it needs some that is missing."""
        parts = list(dict.fromkeys(part for adapter in self.adapters for part in adapter.needs))
        for part in parts:
            self.source.require(part, f"The method {self.method.name}")
        if parts and not self.started:
            first, *_ = [self.survey_on(part) for part in parts]
            self.begin(first)

    def survey_on(self, part: str) -> Survey:
        with self.working():
            sample, _ = next(self.source.batches(part, self.precision.device, size=2))
            check_batch(sample, None)
            return survey(self.model, sample, self.setup, self.channels_last, " from the source data")

    def start(self, x: Tensor) -> None:
        """Start, unless that has been done, given a batch like the stream's. It may be empty."""
        if not self.started:
            check_batch(x, None)
            with self.working():
                sample = moved(x[:2].detach(), self.precision.device)
                self.begin(survey(self.model, sample, self.setup, self.channels_last))

    def begin(self, found: Survey) -> None:
        with self.working():
            self.survey = found
            if found.channels_last:
                to_layout(self.model, torch.channels_last)
            weights = weights_of(self.model)
            self.initial = copied(weights) if self.alters_model else {}
            network, digest = Network(self.model, found.head), storage.digest(weights)
            self.context = Context(
                network, found.classes, self.adapters, self.setup, self.source, self.precision, digest
            )
            self._start_adapters()
        self.started = True

    def _start_adapters(self) -> None:
        self.context.clock = self.skipped = self.seen = 0
        self._claim = self.method.claim()
        self.precision.reset()
        with modes_restored(self.model):
            self.model.eval().requires_grad_(False)
            for adapter in self.adapters:
                adapter.context = self.context
                adapter.start()
            self.mean_prediction = self.context.source_prior.clone()
        self.precision.reset()  # A new adapter may have fitted something just now, and a reset one has not.

    def open(self) -> None:
        """Put the adapters' hooks and modes on the model, until `close`."""
        if self._undo is None:
            with self.working(), ExitStack() as undo:
                undo.enter_context(modes_restored(self.model))
                self.model.eval().requires_grad_(False)
                for adapter in self.adapters:
                    adapter.install(undo)
                self._undo = undo.pop_all()

    def close(self) -> None:
        if self._undo is not None:
            with self.working():
                self._undo.close()
            self._undo = None

    def restore_weights(self) -> None:
        self.close()
        with self.working():
            set_weights(self.model, self.initial)

    def reset(self) -> None:
        self.restore_weights()
        if self.started:
            with self.working():
                self._start_adapters()

    def step(self, x: Tensor) -> Prediction:
        """Predict a batch and learn from it, in the order that the setup asks for."""
        prediction = self.predict(x)
        self.update(prediction)
        return self.predict(x, keep_graph=False) if self.setup.update_first else prediction

    def predict(self, x: Tensor, known: Output | None = None, keep_graph: bool = True) -> Prediction:
        """Change no state. `known` is the network's output on `x`, if the caller has it already."""
        self.start(x)
        self.method.check_claim(self._claim)
        if x.shape != (0,):
            check_batch(x, self.survey.dimensions)
        self.open()
        with self.working(), recording():
            x = x.cpu() if self.precision.device.type == "cpu" else x
            return self._predict(x.detach().clone() if x.is_inference() else x.detach(), known, keep_graph)

    def _predict(self, x: Tensor, known: Output | None, keep_graph: bool) -> Prediction:
        if not len(x):
            return self._predict_some(x, torch.zeros(0, dtype=torch.bool), keep_graph)
        if self.setup.finite_check(x.device) is True and (usable := finite_rows(x)) is not None:
            return self._predict_some(x, usable, keep_graph)
        x, check = moved(x, self.precision.device), self.setup.finite_check(self.precision.device)
        if check == "mask":
            mask = Mask(x)
            step = self._refine(mask.inputs, mask.output(known or self._forward(mask.inputs, keep_graph)))
            return Prediction(mask(step.logits), mask(step.raw.detach()), step, (~mask.usable).sum())
        output = known or self._forward(x, keep_graph)
        if check and (usable := finite_rows(output.logits)) is not None:
            return self._predict_some(x, usable, keep_graph)._replace(failed=not bool(usable.any()))
        step = self._refine(x, output)
        return Prediction(step.logits, step.raw.detach(), step)

    def _predict_some(self, x: Tensor, usable: Tensor, keep_graph: bool) -> Prediction:
        if not usable.any():
            nothing = torch.full((len(x), self.context.classes), torch.nan, device=self.precision.device)
            return Prediction(nothing, nothing, None, len(x))
        some = self._predict(x[usable], None, keep_graph)
        skipped = some.skipped + int((~usable).sum())
        return some._replace(
            logits=spread(some.logits, usable), raw=spread(some.raw, usable), skipped=skipped
        )

    def _forward(self, x: Tensor, keep_graph: bool) -> Output:
        forward: Forward = self.context.run if self.alters_model or self._graph else self.context.infer
        for adapter in self.adapters:
            forward = functools.partial(adapter.forward, proceed=forward)
        graph = keep_graph and self._graph
        with torch.set_grad_enabled(graph), explained(x):
            output = forward(x)
        if output.logits.shape != (expected := (len(x), self.context.classes)):
            raise OfuError(f"The model gave scores of shape {tuple(output.logits.shape)}, not {expected}.")
        if graph and not self.context.clock and not output.logits.requires_grad:
            raise OfuError(NO_GRADIENT)
        return output

    def _refine(self, x: Tensor, output: Output) -> Step:
        step = Step(x, output.features, output.logits, output.logits.detach())
        for adapter in self.adapters:
            if (logits := adapter.refine(step)) is not step.logits:
                if not isinstance(logits, Tensor) or logits.shape != step.logits.shape:
                    raise OfuError(f"{type(adapter).__name__}.refine must return logits of shape (B, K).")
                step = replace(step, logits=logits.detach().float())
        return step

    def update(self, prediction: Prediction) -> None:
        step = prediction.step
        if isinstance(prediction.skipped, int):
            self._report(prediction.skipped)
        with self.working():
            self.skipped = self.skipped + prediction.skipped
            if step is None:
                for adapter in self.adapters if prediction.failed else ():
                    adapter.failed()
                return
            for adapter in self.adapters:
                adapter.observe(step)
            with torch.enable_grad():
                for adapter in self.adapters:
                    adapter.learn(step)
            for adapter in self.adapters:
                adapter.refit(step)
            size = len(step.logits)
            self.seen += size
            if self.prior is self.mean_prediction:
                mean = step.logits.softmax(1, dtype=torch.float64).mean(0)
                self.mean_prediction = self.mean_prediction.lerp(mean, min(1, size / min(self.seen, RECENT)))
            self.context.clock += 1

    def _report(self, skipped: int) -> None:
        if skipped and not self._warned:
            message = "Some inputs, or their logits, are NaN or infinite. They are skipped and counted."
            warnings.warn(message, OfuWarning, stacklevel=2)
            self._warned = True

    @property
    def prior(self) -> Tensor:
        """The last adapter's estimate of the label marginal, or else a running mean of the predictions."""
        estimates = (adapter.prior for adapter in reversed(self.adapters))
        return next((prior for prior in estimates if prior is not None), self.mean_prediction)

    def signals(self) -> dict[str, float]:
        """What can be watched without labels. It waits for the device."""
        self._report(int(self.skipped))
        shift = total_variation(self.prior, self.context.source_prior)
        signals: dict[str, Tensor | float] = {"label_shift": shift, "skipped": self.skipped}
        for adapter in self.adapters:
            signals |= adapter.signals()
        return {name: float(value) for name, value in signals.items()}

    def export(self) -> nn.Module:
        """A plain copy of the model that predicts as the method now does."""
        self.close()
        with self.working():
            return saving.export(self)

    def state_dict(self) -> dict[str, Any]:
        with self.working():
            return saving.save(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The model may have the source weights or the saved ones. A refused state changes nothing."""
        with self.working():
            saving.load(self, state)
