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
from ofu.engine.context import Context
from ofu.engine.method import Method, check_same
from ofu.engine.precision import Precision
from ofu.engine.screening import check_batch, explained, finite_rows, inspect_model, spread
from ofu.engine.setup import Setup
from ofu.engine.source import Source
from ofu.engine.state import copied
from ofu.engine.step import Step
from ofu.errors import OfuError, OfuWarning
from ofu.maths.simplex import total_variation
from ofu.nn.modes import modes_restored
from ofu.nn.network import Forward, Network, Output

RECENT = 1000
"""The running mean of predictions starts to forget after this many images."""


class Prediction(NamedTuple):
    """A row for every input; NaN where it was set aside."""

    logits: Tensor
    raw: Tensor
    step: Step | None
    skipped: int = 0
    failed: bool = False


class Engine:
    """Adapts `model` in place. It starts at the first chance: from source data, a saved state or a batch."""

    def __init__(self, model: nn.Module, method: Method, setup: Setup, precision: Precision) -> None:
        self.model, self.method, self.setup, self.precision = model, method, setup, precision
        self.adapters = method.adapters
        self.source = Source(setup.val, setup.train)
        self.started = False
        self.skipped = 0
        self._undo: ExitStack | None = None
        for adapter in self.adapters:
            adapter.check(model)

    @property
    def alters_model(self) -> bool:
        return any(adapter.alters_model for adapter in self.adapters)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Leave whatever mode the caller is in: tensors made in inference mode could never be trained."""
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.precision.device.type, enabled=False),
        ):
            yield

    def start_from_source(self) -> None:
        """Start now if the method uses source data; refuse if it needs some that is missing."""
        needs = [part for adapter in self.adapters for part in adapter.needs]
        for part in needs:
            self.source.require(part, f"The method {self.method.name}")
        if needs and not self.started:
            with self.working():
                sample, _ = next(self.source.batches(needs[0], self.precision.device, size=2))
                self._begin(*inspect_model(self.model, sample, self.setup))

    def _begin(self, head: str | None, classes: int, dimensions: int) -> None:
        self.dimensions = dimensions
        weights = self.model.state_dict()
        self.initial = copied(weights) if self.alters_model else {}
        network = Network(self.model, head)
        self.context = Context(
            network, classes, self.adapters, self.setup, self.source, self.precision, storage.digest(weights)
        )
        self._start_adapters()
        self.started = True

    def _start_adapters(self) -> None:
        self.context.clock = self.skipped = self.seen = 0
        with modes_restored(self.model):
            self.model.eval().requires_grad_(False)
            self.mean_prediction = self.context.source_prior.clone()
            for adapter in self.adapters:
                adapter.context = self.context
                adapter.start()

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
        if self.started:
            with self.working():
                self.model.load_state_dict(self.initial, strict=False)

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
        with self.working():
            check_batch(x, self.dimensions if self.started else None)
            x = x.detach().clone() if x.is_inference() else x.detach()
            usable = finite_rows(x) if self.setup.check_finite else None
            x = x.to(self.precision.device, non_blocking=True)
            if not self.started:
                self._begin(*inspect_model(self.model, x, self.setup))
            self.open()
            if usable is None and len(x):
                output = known or self._forward(x, keep_graph)
                usable = finite_rows(output.logits) if self.setup.check_finite else None
                if usable is None:
                    step = self._refine(x, output)
                    return Prediction(step.logits, step.raw.detach(), step)
                return self._predict_some(x, usable, keep_graph)._replace(failed=not bool(usable.any()))
            return self._predict_some(
                x, x.new_zeros(0, dtype=torch.bool) if usable is None else usable, keep_graph
            )

    def _predict_some(self, x: Tensor, usable: Tensor, keep_graph: bool) -> Prediction:
        usable = usable.to(x.device)
        if not usable.any():
            nothing = torch.full((len(x), self.context.classes), torch.nan, device=x.device)
            return Prediction(nothing, nothing, None, len(x))
        some = self.predict(x[usable], keep_graph=keep_graph)
        skipped = some.skipped + int((~usable).sum())
        return some._replace(
            logits=spread(some.logits, usable), raw=spread(some.raw, usable), skipped=skipped
        )

    def _forward(self, x: Tensor, keep_graph: bool) -> Output:
        forward: Forward = self.context.run
        for adapter in self.adapters:
            forward = functools.partial(adapter.forward, proceed=forward)
        with torch.set_grad_enabled(keep_graph and any(a.needs_graph for a in self.adapters)), explained(x):
            output = forward(x)
        if output.logits.shape != (len(x), self.context.classes):
            expected = (len(x), self.context.classes)
            raise OfuError(f"The model gave scores of shape {tuple(output.logits.shape)}, not {expected}.")
        return output

    def _refine(self, x: Tensor, output: Output) -> Step:
        step = Step(x, output.features, output.logits, output.logits.detach())
        for adapter in self.adapters:
            if (logits := adapter.refine(step)) is not step.logits:
                step = replace(step, logits=logits.detach().float())
        return step

    def update(self, prediction: Prediction) -> None:
        if prediction.skipped and not self.skipped:
            message = "Some inputs, or the model's outputs for them, are NaN or infinite. They are skipped and counted."
            warnings.warn(message, OfuWarning, stacklevel=4)
        self.skipped += prediction.skipped
        step = prediction.step
        with self.working():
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
            mean = step.logits.softmax(1).mean(0).double()
            self.mean_prediction = self.mean_prediction.lerp(mean, min(1, size / min(self.seen, RECENT)))
            self.context.clock += 1

    @property
    def prior(self) -> Tensor:
        """The last adapter's estimate of the label marginal, or else a running mean of the predictions."""
        estimates = (adapter.prior for adapter in reversed(self.adapters))
        return next((prior for prior in estimates if prior is not None), self.mean_prediction)

    def signals(self) -> dict[str, float]:
        """What can be watched without labels."""
        signals = {
            "label_shift": total_variation(self.prior, self.context.source_prior),
            "skipped": self.skipped,
        }
        for adapter in self.adapters:
            signals |= adapter.signals()
        return {name: float(value) for name, value in signals.items()}  # type: ignore[arg-type]

    def export(self) -> nn.Module:
        """A plain copy of the model that predicts as the method now does."""
        self.close()
        with self.working():
            network = self.context.network.copy()
            for adapter in self.adapters:
                adapter.export(network)
        return network.model.eval()

    def _identity(self) -> dict[str, Any]:
        return {"method": self.method.name, **self.method.settings, **self.setup.describe()}

    def state_dict(self) -> dict[str, Any]:
        """Of the weights, it holds only those that have changed, before and after."""
        state = {**storage.stamp("adapter"), "identity": self._identity(), "started": self.started}
        if not self.started:
            return state
        with self.working():
            weights = self.model.state_dict()
            changed = [
                name for name, before in self.initial.items() if not torch.equal(before, weights[name])
            ]
            scaler = self.precision.scaler
            return state | {
                "model": [self.context.network.head_name, self.context.classes, self.dimensions],
                "digest": self.context.weights_digest,
                "initial": {name: self.initial[name].clone() for name in changed},
                "weights": {name: weights[name].clone() for name in changed},
                "statistics": copied(self.source.kept),
                "adapters": [adapter.state() for adapter in self.adapters],
                "counts": [self.context.clock, self.skipped, self.seen],
                "mean_prediction": self.mean_prediction.clone(),
                "precision": self.precision.name,
                "scaler": scaler.state_dict() if scaler else None,
            }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The model may have the source weights or the saved ones; any other is refused."""
        storage.check_stamp(state, "adapter", "The state")
        if state["started"]:
            self._check_model(state)
        check_same(state["identity"], self._identity())
        self.restore_weights()
        if not state["started"]:
            return self.reset()
        device = self.precision.device
        with self.working():
            self.model.load_state_dict(state["initial"], strict=False)
            self.source.kept = copied(state["statistics"], device)
            self._begin(*state["model"])
            self.model.load_state_dict(state["weights"], strict=False)
            for adapter, saved in zip(self.adapters, state["adapters"], strict=True):
                adapter.load_state(saved)
            self.context.clock, self.skipped, self.seen = state["counts"]
            self.mean_prediction = copied(state["mean_prediction"], device)
            if self.precision.scaler and state["scaler"]:
                self.precision.scaler.load_state_dict(state["scaler"])
        return None

    def _check_model(self, state: dict[str, Any]) -> None:
        head, classes, _ = state["model"]
        layer = dict(self.model.named_modules()).get(head)
        now = self.context.classes if self.started else getattr(layer, "out_features", classes)
        check_same({"number of classes": classes}, {"number of classes": now})
        if not fits(state, self.model.state_dict() | (self.initial if self.started else {})):
            raise OfuError("Cannot resume: the state was saved for a model with other weights or layers.")


def fits(state: dict[str, Any], weights: dict[str, Tensor]) -> bool:
    """Whether `weights` are those that a saved state started from, or those that it reached."""
    if storage.digest(weights) == state["digest"]:
        return True
    changed = {name: weights[name] for name in state["weights"] if name in weights}
    reached = storage.digest(changed) == storage.digest(state["weights"])
    return reached and storage.digest(weights | state["initial"]) == state["digest"]
