"""What a stream's history says, epoch by epoch."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ofu.core import conformal, counts, gain, interval, sampling
from ofu.core.history import History
from ofu.core.interval import Forecast
from ofu.core.queue import EXAMPLES
from ofu.core.records import Estimate
from ofu.core.reference import Reference
from ofu.core.rows import NONE, OTHER, Rows, columns_of, join, lengthen, take
from ofu.core.sampling import MIXED, UNLIKELY, effective, in_sample, inclusion

WINDOW = 1000
"""Accuracy and gain are given over this many scored images."""
LEAST_COMPARED = 256
"""The comparison with the frozen model reaches back past the window until it has this many images."""
MIX_ROWS = 128
"""The class mix of the moment is that of this many images."""
LABELLING = ("label", "prediction", "priority", "reviewed", "vouched")


class Epoch(NamedTuple):
    """A stretch of the stream in which nothing was seen to change. Its labels say nothing of another."""

    start: int
    forecast: Forecast


class Part(NamedTuple):
    """The rows of one epoch: those in a window, and those before it."""

    older: slice
    window: slice
    forecast: Forecast

    def accuracy(self, rows: Rows) -> Estimate:
        return interval.accuracy(take(rows, self.window), take(rows, self.older), self.forecast)


def _evenly(positions: Tensor, count: int) -> Tensor:
    return positions[torch.linspace(0, len(positions) - 1, max(0, min(count, len(positions)))).long()]


class Readings:
    """It holds while the history and the epochs stay as they are."""

    def __init__(self, history: History, epochs: list[Epoch], stop: int | None = None) -> None:
        """With `stop`, the images from that position on are left out."""
        self.history, self.epochs, self.start = history, epochs, epochs[-1].start
        scored = history.scored()
        self.positions = scored if stop is None else scored[scored < stop]
        self.rows: Rows = {}
        if len(self.positions):
            rows = history.ledger.read(self.positions, *LABELLING, "chance")
            labelled = rows["label"] != NONE
            sample = in_sample(rows, history.queue.due(self.positions)) if labelled.any() else labelled
            self.rows = rows | {"sample": sample}
        self.first = int(torch.searchsorted(self.positions, self.start))
        """The row at which the last epoch begins."""

    def with_columns(self, index: Tensor | slice, *names: str) -> Rows:
        return take(self.rows, index) | self.history.ledger.read(self.positions[index], *names)

    def _unlabelled(self) -> Rows:
        never = torch.zeros(len(self.positions), dtype=torch.bool)
        return self.rows | {"label": torch.full(never.shape, NONE, dtype=torch.int16), "sample": never}

    def _untaught(self) -> Rows:
        """Also without the confidence that labels have taught, as far as the details are kept."""
        chance, kept = self.rows["chance"].clone(), torch.isin(self.positions, self.history.detailed())
        proposed = self.history.details.read(self.positions[kept], "proposed_top")["proposed_top"]
        chance[kept] = chance[kept].minimum(proposed[:, 0].float().exp())
        return self._unlabelled() | {"chance": chance}

    def _by_epoch(self, last: int) -> list[Part]:
        """The epochs that reach into the last so many images."""
        total = len(self.positions)
        starts = torch.searchsorted(
            self.positions, torch.tensor([epoch.start for epoch in self.epochs])
        ).tolist()
        return [
            Part(slice(start, edge), slice(edge, stop), epoch.forecast)
            for epoch, start, stop in zip(self.epochs, [0, *starts[1:]], [*starts[1:], total], strict=True)
            if (edge := max(start, total - last)) < stop
        ]

    def accuracy(self, last: int = WINDOW, labels: bool = True) -> Estimate | None:
        """Over the last so many images. Without `labels`, it is what would be said if there were none."""
        if not (parts := self._by_epoch(last)):
            return None

        def of(rows: Rows) -> Estimate:
            sizes = [part.window.stop - part.window.start for part in parts]
            return interval.combined([part.accuracy(rows) for part in parts], sizes)

        if not labels:
            return of(self._unlabelled())
        estimate, label, sample = of(self.rows), self.rows["label"], self.rows["sample"]
        if not (skipped := sampling.skipped_as_hard(self.rows, self.history.queue.due(self.positions))).any():
            return estimate
        # They may all have been answered wrongly, unless the confidences alone rule that out.
        worst = of(self.rows | {"label": label.masked_fill(skipped, OTHER), "sample": sample | skipped})
        return estimate._replace(low=min(estimate.low, max(worst.low, of(self._untaught()).low)))

    def of_epoch(self, labels: bool = True) -> Estimate | None:
        """The accuracy over the window, as far as that lies in the last epoch."""
        return self.accuracy(min(WINDOW, len(self.positions) - self.first), labels)

    @property
    def mostly_picked(self) -> bool:
        """Whether most of the epoch's labels were picked. What they taught may be a lean, and a sure one."""
        labelled, sample = self.rows["label"][self.first :] != NONE, self.rows["sample"][self.first :]
        return bool(labelled.sum() > 2 * sample.sum())

    def comparison(self, trust: float) -> gain.Comparison | None:
        if not len(self.positions):
            return None
        known = self.history.ledger.read(self.positions, "frozen")["frozen"] != NONE
        count = max(int(known[-WINDOW:].sum()), min(LEAST_COMPARED, int(known[self.first :].sum())), 1)
        if not len(index := known.nonzero()[-count:, 0]):
            return None
        columns = "adapted", "frozen", "frozen_weight", "expected_gain", "frozen_lead"
        return gain.compare(self.with_columns(index, *columns), 0 if self.mostly_picked else trust)

    def beside_frozen(self, accuracy: Estimate, gained: Estimate) -> tuple[Estimate, Estimate]:
        """The accuracy of the answers, some of which may have been the frozen model's, and that model's."""
        rows = self.with_columns(slice(-WINDOW, None), "adapted", "frozen")
        differs = (rows["frozen"] != NONE) & (rows["frozen"] != rows["adapted"])
        share = float((rows["prediction"] == rows["adapted"])[differs].float().mean()) if differs.any() else 1
        if self.mostly_picked:  # The answers' confidence knows nothing of what the lean may have cost.
            accuracy = accuracy._replace(low=max(0, accuracy.low - share * (gained.value - gained.low)))
        if accuracy.low < accuracy.high:  # What the method has lost, the answers cannot have.
            accuracy = Estimate(
                *(min(end, 1 + share * won) for end, won in zip(accuracy, gained, strict=True))
            )
        value = accuracy.value - share * gained.value
        below = math.hypot(accuracy.value - accuracy.low, share * (gained.high - gained.value))
        above = math.hypot(accuracy.high - accuracy.value, share * (gained.value - gained.low))
        return accuracy, Estimate(*(min(1, max(0, end)) for end in (value, value - below, value + above)))

    def outcomes(self) -> tuple[list[int], list[int]]:
        """The positions of the epoch's sampled images that the method won or lost, and which it did."""
        if not len(self.positions):
            return [], []
        rows = self.with_columns(slice(self.first, None), "adapted", "frozen")
        found = gain.outcomes(rows) * rows["sample"]
        return self.positions[self.first :][found != 0].tolist(), found[found != 0].tolist()

    def _places(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of some images, and which of them are still in the ledger."""
        places = torch.searchsorted(self.positions, positions).clamp_max(len(self.positions) - 1)
        return places, self.positions[places] == positions

    def examples(self) -> Rows:
        """The epoch's labelled images, to teach with.

        People often send back only the mistakes, or only one class, which would teach that the answers are
        always wrong, or always that class. So unlabelled images stand in for what such labels leave out.
        """
        if not (examples := self.history.queue.examples(self.start)) or self.first == len(self.positions):
            return examples
        places, held = self._places(examples["position"])
        picked = ~torch.where(held, self.rows["sample"][places], examples["reviewed"] | examples["vouched"])
        if picked.any() and (examples["label"] == examples["prediction"])[picked].all():
            return {} if picked.all() else take(examples, ~picked)  # They would only teach certainty.
        if not picked.any() or not len(others := self._stand_ins(take(examples, picked))):
            return examples
        rows = self.history.details.read(others, "features", "size", *columns_of("proposed"))
        rows |= {"label": rows["proposed_classes"][:, 0], "position": others}
        joined = join(examples, rows | {"priority": torch.ones(len(others))})
        return take(joined, joined["position"].argsort()[-3 * EXAMPLES // 2 :])

    def _stand_ins(self, picked: Rows) -> Tensor:
        """The positions of unlabelled images of the same stretch, whose untaught answers pass for labels."""
        first, last = picked["position"][[0, -1]].tolist()
        others, unaided = self.history.detailed(first), self.of_epoch(False)
        others = others[(others < last) & (self.history.ledger.read(others, "label")["label"] == NONE)]
        if not len(others) or unaided is None:
            return others[:0]
        count, right = len(picked["label"]), int((picked["label"] == picked["prediction"]).sum())
        accuracy = min(0.97, unaided.low if right >= MIXED * count else unaided.high)
        chosen = _evenly(others, int((count - right) * accuracy / (1 - accuracy)) - right)
        proposed = self.history.details.read(others, "proposed_classes")["proposed_classes"][:, 0]
        absent = ~torch.isin(proposed, picked["label"])
        share = int(absent.sum()) / (len(others) + count)
        if (1 - share) ** count < UNLIKELY:
            chosen = torch.cat([chosen, _evenly(others[absent], int(count * share / (1 - share)))]).unique()
        return chosen

    def thresholds(
        self, classes: int, reference: Reference | None, coverage: float | None, max_error: float | None
    ) -> conformal.Thresholds:
        samples, miss_rate = [], 1 - (coverage or 1)
        latest, unaided = self.history.detailed(self.start)[-MIX_ROWS:], self.of_epoch(False)
        if reference is not None and reference.val is not None:
            offset, mix = torch.zeros(classes), reference.prior
            if len(latest) and unaided is not None:
                rows = self.history.details.read(latest, *columns_of("own"), *columns_of("answer"))
                own, answer = (lengthen(rows, name, classes) for name in ("own", "answer"))
                offset, mix = (answer - own).mean(0) - reference.bias, answer.exp().mean(0)
            on_val = conformal.Sample.from_val(reference.val, offset, mix, reference.images)
            samples.append(on_val if unaided is None else on_val.beside(unaided))
        if (examples := self.history.queue.examples(self.start)) and len(self.positions) > self.first:
            places, held = self._places(examples["position"])
            if (chosen := held & self.rows["sample"][places]).any():
                examples, places = take(examples, chosen), places[chosen]
                epoch = take(self.rows, slice(self.first, None))
                weights = effective(1 / inclusion(epoch, epoch["sample"])[places - self.first])
                own_labels = conformal.Sample.of(
                    lengthen(examples, "answer", classes).exp(), examples["label"], weights
                )
                least = self.with_columns(places, "in_set")["in_set"].minimum(own_labels.confidence)
                miss_rate = conformal.steered(miss_rate, own_labels.scores < least, weights)
                samples.append(own_labels)
        return conformal.thresholds(samples, miss_rate, max_error or 0)

    def by_class(self, names: list[str], last: int) -> list[counts.ClassRecord]:
        tallies = []
        for part in self._by_epoch(min(last, len(self.history.detailed()))):
            # Labels of only some classes teach a lean toward those, which must not be counted as images.
            leans = sampling.picked_by_class(take(self.rows, slice(part.older.start, part.window.stop)))
            scores, unaided = ("proposed", self._untaught()) if leans else ("answer", self._unlabelled())
            found = self.history.details.read(self.positions[part.window], *columns_of(scores))
            rows = take(self.rows, part.window) | dict(zip(columns_of("answer"), found.values(), strict=True))
            tallies.append(counts.tally(rows, len(names), part.accuracy(unaided)))
        if not tallies:
            nothing = Estimate(0, 0, 0)
            return [counts.ClassRecord(name, nothing, Estimate(0, 0, 1), None, None, 0) for name in names]
        return counts.by_class(tallies, names)
