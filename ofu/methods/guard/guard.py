"""A guard for any method: it notices collapse or harm, rolls back, and serves the frozen model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ofu.core.records import Screened
from ofu.engine.adapter import Adapter
from ofu.engine.records import FailedBatch, current_records
from ofu.engine.step import Step
from ofu.engine.weights import tensors_of
from ofu.errors import OfuError, OfuWarning, check_number
from ofu.methods.guard.audit import flatness, overruling, scattering, unlearning
from ofu.nn.network import Forward, Network, Output, copy_of

log = logging.getLogger(__name__)


class _Inner(NamedTuple):
    """The record of the method's own pass, without the guard."""

    proceed: Forward


class _Withheld(NamedTuple):
    """The record of what a suspended method would have answered."""

    logits: Tensor


@contextmanager
def _borrowing(model: nn.Module, lender: nn.Module) -> Iterator[None]:
    """Give `model` the lender's weights without copying, which would spoil a graph awaiting backward."""
    own, lent = tensors_of(model), tensors_of(lender)
    before = {name: own[name].data for name in own.keys() & lent.keys()}
    try:
        for name in before:
            own[name].data = lent[name].data
        yield
    finally:
        for name, data in before.items():
            own[name].data = data


class Guard(Adapter):
    """Audits runs of 64 images against the source weights. It goes last among a method's adapters.

    One run in `every` is audited; every run is while a method that learns is new, or after a doubtful audit.
    An alarm puts the weights and the other adapters back as they began. The frozen model then answers, while
    the method goes on unseen until it has passed audits for `probation` images. That number doubles at
    each further alarm, up to 16 times as many.

    Example:
        >>> import ofu
        >>> method = [ofu.callbacks.NormStatistics(), ofu.callbacks.Tent(), ofu.callbacks.Guard(every=4)]
    """

    stateful = ("events", "suspended", "intense", "wait", "rows")
    pooling = "repeat"
    RUN, NEW = 64, 1024
    DOUBLINGS = 4
    """A stuck sensor raises an alarm at every audit, and must not put an end to adapting."""

    def __init__(self, every: int = 16, probation: int = 1000) -> None:
        check_number("guard_every", every, 1, whole=True)
        check_number("guard_probation", probation, 0, whole=True)
        self.every, self.probation = every, probation

    def start(self) -> None:
        adapters = list(self.context.adapters)
        for later in adapters[adapters.index(self) + 1 :]:
            if later.stateful or later.alters_model:
                raise OfuError(
                    f"Guard must come after the adapters that it guards: put it after {type(later).__name__}."
                )
        self.context.hands_back = True
        self.others = [adapter for adapter in adapters if adapter is not self]
        self.altering = [adapter for adapter in self.others if adapter.alters_model]
        self.compares = not all(adapter.judges_itself for adapter in self.altering)
        self.audits_learning = any(adapter.learns for adapter in self.altering)
        self.beginning = [adapter.state() for adapter in self.others]
        self.events = self.wait = self.suspended = 0
        self.intense = self.NEW if self.audits_learning else 0
        """Like `wait` and `suspended`, a number of images still to go."""
        self.rows: list[Tensor] = []

    def forward(self, x: Tensor, proceed: Forward) -> Output:
        current_records().put(_Inner(proceed))
        output = proceed(x)
        if self.suspended and self.altering:
            # Rows that the method has ruined would otherwise be set aside before the frozen model answers.
            return Output(output.features, output.logits.nan_to_num(0, 0, 0))
        return output

    def _frozen_logits(self, step: Step) -> Tensor:
        altered = any(adapter.has_altered(step) for adapter in self.altering)
        return self.context.frozen(step.inputs).logits if altered else step.raw.detach()

    def refine(self, step: Step) -> Tensor:
        if not self.suspended:
            return step.logits
        step.records.put(_Withheld(step.logits))
        return self._frozen_logits(step)

    def refit(self, step: Step) -> None:
        frames = step.records.get(Screened)
        if frames is not None and not frames.fresh:
            return
        if self.wait > 0:
            self.wait -= len(step.raw)
            return
        withheld, inner = step.records.get(_Withheld), step.records.get(_Inner)
        if withheld:
            reference = frozen = step.logits
        else:
            reference = frozen = self._frozen_logits(step) if self.compares else step.raw.detach()
        if self.audits_learning and inner:
            # The method's own normalisation is kept, so that only what it has learnt is on trial.
            with _borrowing(self.context.network.model, self.context.shared.model):
                reference = inner.proceed(step.inputs).logits
        final = withheld.logits if withheld else step.logits
        rows = torch.stack([reference, step.raw.detach(), final, frozen])
        # A run of a few scenes, each repeated, would make one changed prediction look like many.
        self.rows.append(rows if frames is None else rows[:, frames.fresh])
        if (size := sum(rows.shape[1] for rows in self.rows)) >= self.RUN:
            self._audit(size)

    def _audit(self, size: int) -> None:
        (reference, raw, final, frozen), self.rows = torch.cat(self.rows, 1), []
        symptoms = {
            "its output is NaN or infinite": 2.0 * ~final.isfinite().all(),
            "its output no longer depends on the image": flatness(raw, reference),
            "it overrules the network in favour of a class that the network rarely sees": overruling(
                final, raw
            ),
        }
        if self.compares:
            symptoms["it scatters images that the frozen model is sure are of one class"] = scattering(
                final, frozen
            )
        if self.audits_learning:
            symptoms["its updates have overturned the model's predictions"] = unlearning(
                raw, reference, self.intense > 0
            )
        scores = torch.stack(list(symptoms.values())).nan_to_num(0).tolist()
        worst, symptom = max(zip(scores, symptoms, strict=True))
        if worst > 1:
            self._alarm(symptom)
            return
        if 0 < self.suspended <= size:
            log.info("Guard: the method has passed its probation at batch %d.", self.context.clock)
        self.suspended, self.intense = max(0, self.suspended - size), max(0, self.intense - size)
        self.wait = 0 if self.suspended or self.intense or worst > 0.6 else (self.every - 1) * size

    def failed(self) -> None:
        # If the frozen model fails too, the input is to blame.
        batch = current_records().get(FailedBatch)
        if batch and self.altering and self.context.frozen(batch.inputs).logits.isfinite().all(1).any():
            self._alarm("its output is NaN or infinite")

    def _alarm(self, symptom: str) -> None:
        context = self.context
        context.restore({"weights": {}, "states": self.beginning}, self.others)
        self.suspended = self.probation * 2 ** min(self.events, self.DOUBLINGS)
        self.events += 1
        self.wait, self.rows, self.intense = 0, [], self.NEW * self.audits_learning
        message = (
            f"Guard: the method has collapsed at batch {context.clock}: {symptom}. It is rolled back, and "
            f"the frozen model answers until it has been sound for {self.suspended:,} images."
        )
        # A method that keeps failing its probation would otherwise fill the log.
        log.log(logging.INFO if self.events & (self.events - 1) else logging.WARNING, message)
        if self.events == 1:
            warnings.warn(message, OfuWarning, stacklevel=2)

    def signals(self) -> dict[str, Tensor | float]:
        return {"guard_events": self.events, "guard_suspended": float(self.suspended > 0)}

    def export(self, network: Network) -> None:
        if self.suspended:
            network.replace_model(copy_of(self.context.shared.model))

    def carry_over(self, state: dict[str, Any]) -> list[str]:
        return ["the guard's alarms"] if state["events"] else []
