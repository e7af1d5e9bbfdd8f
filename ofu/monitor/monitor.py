"""One stream's monitor."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ofu.errors import OfuError, check_number
from ofu.inputs.junk import junk_rows
from ofu.monitor import interval, memory, review, teaching, unfamiliar
from ofu.monitor.alerts import Reading, Watch
from ofu.monitor.history import History
from ofu.monitor.ids import Id, check_ids, class_numbers, key_of
from ofu.monitor.memory import NONE, WINDOW, Rows
from ofu.monitor.records import OUTCOMES, Alert, Last, Receipt, Served
from ofu.monitor.reference import Reference
from ofu.monitor.teaching import Correction
from ofu.nn.state import copied
from ofu.seeding import generator

log = logging.getLogger("ofu.monitor")

LABEL_MEMORY = 10_000
MAX_LABEL_MEMORY = 1_000_000
SIGNALS = (
    *("accuracy", "accuracy_low", "accuracy_high", "frozen_accuracy", "disagreement", "unfamiliar", "labels"),
    *(f"labels_{outcome}" for outcome in OUTCOMES[1:]),
    "alerts",
)
VERSION = 1
BLOCK = 128
"""The stream is assessed after the batch that completes this many images, and more often at its start."""
LATEST = 256
"""Alerts look at this many images."""
FROZEN_EVERY = 40
"""The frozen model is asked about one batch in this many."""
DEVICE_BATCHES = 64
"""Batches that may wait on a GPU for their turn to be copied to the CPU."""
CPU = torch.device("cpu")
SCORING = ("chance", "prediction", "label", "priority", "reviewed")


class Waiting(NamedTuple):
    """A batch that has been answered, and is not in the history yet."""

    ids: list[Id]
    rows: Rows
    space: int
    step: int
    ends_block: bool


class Monitor:
    """Keeps the record of a stream's predictions, and answers from it.

    A step only puts its batch aside. The batches are filed, and the stream is assessed, at fixed points of
    the stream. Reading anything files them early and changes no later result.

    Args:
        classes: The number of classes.
        reference: From validation data. Without it, there is no estimate of accuracy until labels come.
        device: Where the stream's tensors are.
        names: The classes' names, if labels may be given by name.
        label_memory: How many past images can still be labelled.
        seed: For the draws of `review`.
        on_alert: Called with each `Alert`.
        calibrated: Whether the method's logits are calibrated on the validation data already.
        calibrates: Whether `refine` scales the logits to the estimated accuracy even with no labels.
        teaches: Whether labels change later predictions.
    """

    def __init__(
        self,
        classes: int,
        reference: Reference | None = None,
        *,
        device: torch.device = CPU,
        names: Sequence[str] | None = None,
        label_memory: int = LABEL_MEMORY,
        seed: int = 0,
        on_alert: Callable[[Alert], object] | None = None,
        calibrated: bool = True,
        calibrates: bool = False,
        teaches: bool = True,
    ) -> None:
        check_number("label_memory", label_memory, 0, MAX_LABEL_MEMORY, whole=True)
        if on_alert is not None and not callable(on_alert):
            raise OfuError(f"on_alert must be a function of one alert, not {on_alert!r}.")
        self.classes, self.reference, self.device, self.names = classes, reference, device, names
        self.seed, self.on_alert, self.calibrates, self.teaches = seed, on_alert, calibrates, teaches
        self.temperature = 1.0 if calibrated or reference is None else reference.temperature
        self.history = History(label_memory)
        self.watch = Watch(None if reference is None else reference.accuracy)
        self.may_wait = device.type == "cpu"
        """Whether reading a value in the middle of a step is free."""
        self.last: Last | None = None
        self.seen = self.steps = self.assessed = self.space = self.width = self.alerts_raised = 0
        self.counts = dict.fromkeys(OUTCOMES, 0)
        self.scale, self.offset = 1.0, 0.0
        self.uncertainty = 3.0 if reference is None else 0.4
        self.taught: Rows = {}
        self.taught_space = 0
        self._alerts: deque[Alert] = deque(maxlen=100)
        self._strengths = torch.zeros(0, device=device)
        self._waiting: deque[Waiting] = deque()
        self._corrections: dict[int, Correction | None] = {}
        self._signs: Tensor | None = None

    def refine(self, features: Tensor, logits: Tensor, space: int = 0) -> Tensor:
        """A method's logits, calibrated and with what labels have taught. It changes no state."""
        if space not in self._corrections:
            self._corrections[space] = self.correction(space)
        correction = self._corrections[space]
        return logits if correction is None else correction(features, logits)

    def correction(self, space: int = 0) -> Correction | None:
        """What `refine` now does, as a module of its own, or None if it does nothing."""
        taught = self.taught if space == self.taught_space else {}
        if not taught and self.scale == 1:
            return None
        return Correction(self.scale, self._signs if taught else None, taught).to(self.device)

    def wants_frozen(self) -> bool:
        """Whether the next batch is one on which to run the frozen model too."""
        return self.steps % FROZEN_EVERY == 0 or self.steps == 8

    def record(self, served: Served, ids: list[Id] | None = None) -> Last:
        """Take note of a batch that has been answered. `ids` must have passed `check_ids`."""
        count = len(served.logits)
        ids = list(range(self.seen, self.seen + count)) if ids is None else ids
        junk = junk_rows(served.inputs) if served.junk is None else served.junk
        flagged = junk = junk.to(served.logits.device) | served.logits[:, 0].isnan()
        if count and self.reference is not None:
            odd, self._strengths = unfamiliar.outliers(served.raw, ~junk, self._strengths, self.reference)
            flagged = junk | odd
        self.last = Last(list(ids), flagged.clone())
        if not count:
            return self.last
        # The caller may go on to change its tensors in place.
        frozen = served.logits[:, 0] * torch.nan if served.frozen is None else served.frozen.argmax(1).float()
        rows = {"junk": junk, "unfamiliar": flagged, "logits": served.logits.clone(), "frozen": frozen}
        rows["proposed"] = rows["logits"] if served.proposed is served.logits else served.proposed.clone()
        if served.features is not None:
            rows["features"] = served.features.detach().clone()
        self.seen += count
        ends_block = self.seen - self.assessed >= min(BLOCK, max(16, self.assessed // 2))
        self.assessed = self.seen if ends_block else self.assessed
        self._waiting.append(Waiting(ids, rows, served.space, self.steps, ends_block))
        self.steps += 1
        prompt = self.may_wait or self.calibrates or self.on_alert or self.counts["accepted"]
        if ends_block and (prompt or len(self._waiting) >= DEVICE_BATCHES):
            self._settle()
        return self.last

    def _settle(self) -> None:
        """File the waiting batches, and assess the stream at each end of a block among them."""
        while self._waiting:
            group = [self._waiting.popleft()]
            while self._waiting and not group[-1].ends_block and _alike(group[0], self._waiting[0]):
                group.append(self._waiting.popleft())
            rows = {name: torch.cat([batch.rows[name] for batch in group]).cpu() for name in group[0].rows}
            self.space = group[0].space
            self.history.append([name for batch in group for name in batch.ids], self._filed(rows))
            if group[-1].ends_block:
                self._assess()
                self._watch(group[-1].step)

    def _filed(self, rows: Rows) -> Rows:
        """What is kept of some batches."""
        scored = ~rows["junk"]
        logits = rows["logits"].float().nan_to_num(0, neginf=-1e4)
        probabilities = logits.softmax(1)
        confidence, prediction = probabilities.max(1)
        believed = (logits / (self.scale * self.temperature)).softmax(1)
        frozen = rows["frozen"].nan_to_num(NONE).long()
        odds = believed.amax(1).logit(1e-3)
        filed = {
            "scored": scored,
            "unfamiliar": rows["unfamiliar"],
            "prediction": prediction.short(),
            "confidence": confidence,
            "chance": (odds - self.offset).sigmoid(),
            "priority": review.priority(believed),
            "frozen": frozen.short(),
            "frozen_share": believed.gather(1, frozen.clamp_min(0)[:, None])[:, 0] / believed.amax(1),
            "space": torch.full((len(scored),), self.space, dtype=torch.int8),
        }
        if "features" in rows:
            if not self.width:
                self.width = rows["features"].shape[1]
                self._signs = memory.signs_for(self.width)
            filed["features"] = memory.fold(
                rows["features"].float().nan_to_num(0, 0, 0), self._signs
            ).bfloat16()
        return filed | memory.shorten(rows["proposed"].float().nan_to_num(0, neginf=-1e4))

    def _assess(self) -> None:
        if self.taught_space != self.space:
            self._teach()

    def _teach(self) -> None:
        self.taught, self.taught_space = {}, self.space
        examples, positions = self.history.queue.examples(self.space), self.history.with_features(self.space)
        if self.teaches and examples and len(positions):
            centre = self.history.recent.read(positions, "features")["features"].float().mean(0)
            self.taught = teaching.teach(examples, centre, self.classes)
        self._corrections = {}

    def _estimate(self, window: Tensor, older: Tensor) -> interval.Estimate | None:
        if not len(window):
            return None
        ledger, labels = self.history.ledger, self.counts["accepted"]
        rows, before = ledger.read(window, *SCORING), ledger.read(older, *SCORING) if labels else {}
        if self.reference is None and not any(
            (part["label"] != NONE).any() for part in (rows, before) if part
        ):
            return None
        return interval.accuracy(rows, before, self.uncertainty)

    def _watch(self, step: int) -> None:
        history = self.history
        latest = history.ledger.read(
            torch.arange(max(history.first, history.end - LATEST), history.end), "scored"
        )
        junk = int((~latest["scored"]).sum())
        messages = {"junk_flood": self.watch.junk_flood(junk, len(latest["scored"]))}
        window, older = history.scored()
        if len(window) >= BLOCK and (lasting := self._estimate(window, older)) is not None:
            chance = history.ledger.read(window, "chance")["chance"]
            margin = (
                2
                * float(chance[-LATEST:].std())
                * (interval.repetition(chance) / len(chance[-LATEST:])) ** 0.5
            )
            whole = Reading(lasting.value, (lasting.high - lasting.low) / 2)
            now = (
                whole
                if self.reference is None
                else Reading(lasting.value + float(chance[-LATEST:].mean() - chance.mean()), margin)
            )
            messages["accuracy_fell"] = self.watch.accuracy_fell(now, whole, history.end)
        for kind, message in messages.items():
            if message is not None:
                self._raise(Alert(kind, step, message))

    def _raise(self, alert: Alert) -> None:
        self._alerts.append(alert)
        self.alerts_raised += 1
        log.warning("Step %d: %s", alert.step, alert.message)
        if self.on_alert is not None:
            try:
                self.on_alert(alert)
            except Exception:  # A pager that is down must not cost the caller its batch.
                log.exception("on_alert failed.")

    @property
    def alerts(self) -> list[Alert]:
        """The latest 100."""
        self._settle()
        return list(self._alerts)

    def review(self, count: int) -> list[Id]:
        """Up to `count` ids of recent images that are worth labelling, and have not been given before."""
        count = count.item() if hasattr(count, "item") else count
        check_number("count", count, whole=True)
        self._settle()
        return self.history.review(count, generator(self.seed, "review", self.history.reviews))

    def pending(self) -> list[Id]:
        """The ids that `review` gave and that have no label yet, oldest first."""
        return self.history.queue.waiting()

    def describe(self, ids: Any) -> list[tuple[int, float] | None]:
        """The class that was predicted for each id, and its probability. None for an id that is not known."""
        self._settle()
        positions = self.history.find([key_of(name) for name in check_ids(ids) or []])
        pairs = zip(
            *(self.history.lookup(positions, name) for name in ("prediction", "confidence")), strict=True
        )
        return [None if prediction is None else (prediction, confidence) for prediction, confidence in pairs]

    def label(self, ids: Any, labels: Any) -> Receipt:
        """Take labels of past images. If one is not a class, none is taken."""
        ids, numbers = check_ids(ids) or [], class_numbers(labels, self.classes, self.names)
        if len(ids) != len(numbers):
            raise OfuError(f"There are {len(ids)} ids and {len(numbers)} labels. Give one label for each id.")
        self._settle()
        receipt = self.history.label(ids, numbers)
        for outcome, count in receipt.counts().items():
            self.counts[outcome] += count
        if receipt.lesson is not None:
            self._teach()
            self._watch(self.steps - 1)
        return receipt

    def mix(self, prior: Tensor) -> Tensor:
        """A method's estimate of the class mix, corrected by the labels of recent images."""
        return prior

    def signals(self) -> dict[str, float]:
        """The signals that can be given now. It waits for the device."""
        self._settle()
        history, signals = self.history, {"labels": float(self.counts["accepted"])}
        if history.end > history.first:
            flagged = history.ledger.column("unfamiliar")[-min(WINDOW, history.end - history.first) :]
            signals["unfamiliar"] = float(flagged.float().mean())
        window, older = history.scored()
        if (estimate := self._estimate(window, older)) is not None:
            signals |= dict(zip(SIGNALS[:3], estimate, strict=True))
        if len(window):
            rows = history.ledger.read(window, "frozen", "prediction", "chance", "frozen_share")
            rows = memory.take(rows, rows["frozen"] != NONE)
            if len(rows["frozen"]):
                signals["disagreement"] = float((rows["frozen"] != rows["prediction"]).float().mean())
                if estimate is not None:
                    gain = float((rows["chance"] * (1 - rows["frozen_share"])).mean())
                    signals["frozen_accuracy"] = min(1, max(0, estimate.value - gain))
        counts = {f"labels_{outcome}": self.counts[outcome] for outcome in OUTCOMES[1:]}
        counts["alerts"] = self.alerts_raised
        return signals | {name: float(count) for name, count in counts.items() if count}

    def carry_over(self, old: dict[str, Any]) -> None:
        """Go on from the `state` of an earlier model's monitor. Its images can no longer be labelled."""
        self._alerts.extend(Alert(*alert) for alert in old["alerts"])
        self.seen = self.assessed = old["seen"]
        self.steps, self.counts, self.alerts_raised = old["steps"], dict(old["counts"]), old["alerts_raised"]
        self.history.skip_to(old["seen"], old["history"]["counts"][0])

    PLAIN = (
        *("seen", "steps", "assessed", "space", "width", "alerts_raised", "counts"),
        *("scale", "offset", "uncertainty", "taught", "taught_space"),
    )

    def state(self) -> dict[str, Any]:
        """A snapshot, of tensors and plain values."""
        self._settle()
        state = {name: getattr(self, name) for name in self.PLAIN} | {
            "version": VERSION,
            "history": self.history.state(),
            "watch": asdict(self.watch),
            "alerts": list(self._alerts),
            "strengths": self._strengths,
        }
        return copied(state, CPU)

    def load_state(self, state: dict[str, Any]) -> None:
        if state["version"] > VERSION:
            raise OfuError("The state's record of past images is from a later release. Upgrade ofu.")
        state = copied(state, CPU)
        for name in self.PLAIN:
            setattr(self, name, state[name])
        self.history.load_state(state["history"])
        self.watch = Watch(**state["watch"])
        self._alerts = deque((Alert(*alert) for alert in state["alerts"]), self._alerts.maxlen)
        self._strengths, self._signs = state["strengths"].to(self.device), memory.signs_for(self.width)
        self.last, self._waiting, self._corrections = None, deque(), {}


def _alike(first: Waiting, second: Waiting) -> bool:
    return first.space == second.space and first.rows.keys() == second.rows.keys()
