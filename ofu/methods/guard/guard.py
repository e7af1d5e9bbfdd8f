"""A guard for any method: it notices collapse without labels, rolls back, and serves the frozen model."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ofu.engine.adapter import Adapter
from ofu.engine.step import Step
from ofu.errors import OfuWarning, check_number
from ofu.methods.guard.audit import flatness, overruling, unlearning
from ofu.nn.network import Forward, Network, Output

log = logging.getLogger(__name__)


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


@contextmanager
def _borrowing(model: nn.Module, lender: nn.Module) -> Iterator[None]:
    """Give `model` the lender's weights without copying, which would spoil a graph awaiting backward."""
    own, lent = _tensors(model), _tensors(lender)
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
    the method goes on unseen until it has passed audits for `probation` images, doubled at each alarm.
    """

    stateful = ("events", "suspended", "intense", "wait", "rows")
    RUN, NEW = 64, 1024

    def __init__(self, every: int = 16, probation: int = 1000) -> None:
        check_number("guard_every", every, 1, whole=True)
        check_number("guard_probation", probation, 0, whole=True)
        self.every, self.probation = every, probation

    def start(self) -> None:
        context = self.context
        self.others = [adapter for adapter in context.adapters if adapter is not self]
        altering = [adapter for adapter in self.others if adapter.alters_model]
        self.learns = any(type(adapter).learn is not Adapter.learn for adapter in altering)
        self.frozen = context.network.copy() if altering else None
        self.beginning = [adapter.state() for adapter in self.others]
        self.events = self.wait = self.suspended = 0
        self.intense = self.NEW if self.learns else 0
        """Like `wait` and `suspended`, a number of images still to go."""
        self.rows: list[Tensor] = []
        self._inputs: Tensor | None = None

    def forward(self, x: Tensor, proceed: Forward) -> Output:
        self._inputs, self._proceed = x, proceed
        output = proceed(x)
        if self.suspended and self.frozen is not None:
            # Rows that the method has ruined would otherwise be set aside before the frozen model answers.
            return Output(output.features, output.logits.nan_to_num(0, 0, 0))
        return output

    def _frozen_logits(self, step: Step) -> Tensor:
        return step.raw.detach() if self.frozen is None else self.context.run(step.inputs, self.frozen).logits

    def refine(self, step: Step) -> Tensor:
        if not self.suspended:
            return step.logits
        step.notes["withheld"] = step.logits
        return self._frozen_logits(step)

    def refit(self, step: Step) -> None:
        self._inputs = None
        if self.wait > 0:
            self.wait -= len(step.raw)
            return
        if self.learns and self.frozen is not None:
            # The method's own normalisation is kept, so that only what it has learnt is on trial.
            with _borrowing(self.context.network.model, self.frozen.model):
                reference = self._proceed(step.inputs).logits
        else:
            reference = step.logits if self.suspended else self._frozen_logits(step)
        final = step.notes.get("withheld", step.logits)
        self.rows.append(torch.stack([reference, step.raw.detach(), final]))
        if (size := sum(rows.shape[1] for rows in self.rows)) >= self.RUN:
            self._audit(size)

    def _audit(self, size: int) -> None:
        (reference, raw, final), self.rows = torch.cat(self.rows, 1), []
        symptoms = {
            "its output is NaN or infinite": 2.0 * ~final.isfinite().all(),
            "its output no longer depends on the image": flatness(raw, reference),
            "it overrules the network in favour of a class that the network rarely sees": overruling(
                final, raw
            ),
        }
        if self.learns:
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
        x, self._inputs = self._inputs, None
        if x is not None and self.frozen and self.context.run(x, self.frozen).logits.isfinite().any():
            self._alarm("its output is NaN or infinite")

    def _alarm(self, symptom: str) -> None:
        context = self.context
        weights = (self.frozen or context.network).model.state_dict()
        context.restore({"weights": weights, "states": self.beginning}, self.others)
        self.suspended = self.probation * 2 ** min(self.events, 20)
        self.events += 1
        self.wait, self.rows, self.intense = 0, [], self.NEW * self.learns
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
            network.model = (self.frozen or self.context.network).copy().model
