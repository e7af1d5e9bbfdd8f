"""A stream's one memory: each image's features, what was predicted for it, and which label came back."""

from collections import Counter, deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ofu.core.queue import Queue
from ofu.core.records import Receipt
from ofu.core.review import POOL, draw
from ofu.core.rows import NONE, OTHER, Ring, Rows, columns_of, unpack
from ofu.core.sampling import in_sample
from ofu.inputs.ids import Id, key_of

RECENT = 1024
"""The stream is assessed on this many of its latest images, and `review` chooses among them."""
MOST_DETAILS = 10_000
"""Features and scores are kept for no more images than this, however many can be labelled."""
DETAILS = ("features", "size", "fresh", *columns_of("own"), *columns_of("proposed"), *columns_of("answer"))


class History:
    """Three rings hold the images' keys, their predictions (`ledger`), and their features and scores.

    The keys outlast the predictions, so that an id which has expired can be told from one that never was.
    """

    def __init__(self, label_memory: int, fitted_rows: int = 0) -> None:
        self.label_memory = label_memory
        self.details = Ring(max(RECENT, fitted_rows, min(label_memory, MOST_DETAILS)))
        self.ledger = Ring(max(label_memory, 2 * RECENT, fitted_rows))
        self.keys = Ring(2 * self.ledger.capacity)
        self.recent_ids: deque[Id] = deque(maxlen=RECENT)
        self.queue = Queue()
        self.counted = 0
        """Every image before this one had its running number as its id."""
        self.first = self.first_detailed = 0
        """Nothing is known of the images before the first of these, and no details before the second."""

    @property
    def end(self) -> int:
        return self.ledger.end

    @property
    def oldest(self) -> int:
        """The first image that can be labelled without having been reviewed."""
        return max(self.first, self.end - self.label_memory)

    def append(self, ids: list[Id], rows: Rows) -> None:
        keys, count = [key_of(name) for name in ids], len(ids)
        if self.counted == self.end and keys == list(range(self.end, self.end + count)):
            self.counted += count
        never = torch.zeros(count, dtype=torch.bool)
        unlabelled = {"label": torch.full((count,), NONE, dtype=torch.int16), "priority": torch.ones(count)}
        ledger = {name: rows[name] for name in rows if name not in DETAILS}
        self.keys.append(count, {"key": torch.from_numpy(np.array(keys, dtype=np.int64))})
        self.ledger.append(count, ledger | unlabelled | {"reviewed": never, "vouched": never})
        self.details.append(count, {name: rows[name] for name in rows if name in DETAILS})
        self.recent_ids.extend(ids)

    def scored(self, since: int = 0) -> Tensor:
        """The positions of the remembered images that were answered and are not junk."""
        positions = self.ledger.where("scored")
        return positions[positions >= since] if since else positions

    def detailed(self, since: int = 0) -> Tensor:
        """Those of `scored` whose features are still kept."""
        return self.scored(max(since, self.details.start, self.first_detailed))

    def fresh(self, count: int) -> Tensor:
        """The positions of the latest images that are evidence about the stream as it now is."""
        positions = self.details.where("fresh")
        return positions[max(0, len(positions) - count) :]

    def forget(self, before: int, kept: Rows | None = None) -> None:
        """Earlier images cease to be evidence, but for the latest few if new details of them are `kept`."""
        positions = self.details.where("fresh")
        positions = positions[positions < before]
        if count := min(len(positions), len(kept["size"]) if kept else 0):
            assert kept is not None
            self.details.write(positions[-count:], {name: column[-count:] for name, column in kept.items()})
        stale = positions[: len(positions) - count]
        self.details.write(stale, {"fresh": torch.zeros(len(stale), dtype=torch.bool)})

    def latest_with(self, keys: list[int]) -> list[int]:
        """The position of the latest image with each key, or NONE."""
        found: dict[int, int] = {}
        if self.counted < self.end and keys:
            positions = torch.arange(max(self.first, self.keys.start), self.end)
            known = self.keys.read(positions)["key"] if len(positions) else positions
            places = among(known, keys)
            found = dict(zip(known[places].tolist(), positions[places].tolist(), strict=True))
        queued = self.queue.values("key", "position")
        return [found.get(key, queued.get(key, key if 0 <= key < self.counted else NONE)) for key in keys]

    def find(self, ids: list[Id], labels: list[int] | None = None) -> list[int]:
        """The image that each id names: the one that `review` gave, and else the latest, or NONE.

        Once the reviewed image has its label, another class for that id is meant for a later image, if any.
        """
        keys = [key_of(name) for name in ids]
        positions = self.latest_with(keys)
        asked, given = (self.queue.values("key", name, only="reviewed") for name in ("position", "label"))
        for place, key in enumerate(keys):
            if key in asked and (given[key] == NONE or labels is None or labels[place] in (NONE, given[key])):
                positions[place] = asked[key]
        return positions

    def review(
        self, count: int, reviewed_to: int, epoch: int, disputed_share: float, draws: torch.Generator
    ) -> list[Id]:
        """Draw images for labelling from those since the last review, and keep them for their labels.

        An image whose label came unasked may be drawn, which puts it in the sample. Were it passed over, and
        had people sent back the mistakes, the sample would hold right answers alone.
        """
        positions = self._reviewable()
        positions = positions[-max(POOL, 4 * count, int((positions >= reviewed_to).sum())) :]
        if not len(positions):
            return []
        labelled = self.ledger.read(positions, "label")["label"] != NONE
        if not (count := min(count, int((~labelled).sum()))):
            return []
        rows = self.details.read(positions, "features", "size", "answer_top")
        rows |= self.ledger.read(positions, "adapted", "frozen")
        features, queued = unpack(rows), self.queue.examples(epoch, labelled=False)
        margins = -rows["answer_top"][:, :2].float().exp().diff()[:, 0]
        disputed = (rows["frozen"] != NONE) & (rows["frozen"] != rows["adapted"])
        chosen, priorities = draw(
            margins,
            disputed,
            disputed_share,
            features,
            unpack(queued) if queued else features[:0],
            count,
            draws,
            labelled,
        )
        self.ledger.write(positions, {"priority": priorities})
        self.ledger.write(positions[chosen], {"reviewed": torch.ones(len(chosen), dtype=torch.bool)})
        if len(settled := positions[chosen[labelled[chosen]]].sort().values):
            self.queue.write(settled, self.ledger.read(settled, "reviewed", "priority"))
        ids = self.enqueue(positions[chosen[~labelled[chosen]]])
        self.queue.trim(self.oldest)
        return ids

    def _reviewable(self) -> Tensor:
        """The recent images outside the sample whose id has not been given. An id names its latest image."""
        if not len(positions := self.detailed(max(self.oldest, self.end - RECENT))):
            return positions
        rows = self.ledger.read(positions, "label", "reviewed", "prediction", "vouched")
        positions = positions[~in_sample(rows, self.queue.due(positions)) & ~rows["reviewed"]]
        if self.counted == self.end or not len(positions):
            return positions
        keys = self.keys.read(positions)["key"]
        given = [
            *self.keys.read(self.ledger.where("reviewed"))["key"].tolist(),
            *self.queue.values("key", "key", only="reviewed"),
        ]
        return positions[(torch.tensor(self.latest_with(keys.tolist())) == positions) & ~among(keys, given)]

    def enqueue(self, positions: Tensor) -> list[Id]:
        """Keep these images beyond the rings' length. The result has the ids of those that are recent."""
        rows = self.details.read(
            positions, "features", "size", *columns_of("proposed"), *columns_of("answer")
        )
        rows |= self.ledger.read(
            positions, "label", "prediction", "confidence", "priority", "reviewed", "vouched"
        )
        ages = (self.end - positions).tolist()
        ids = [self.recent_ids[-age] if age <= len(self.recent_ids) else "" for age in ages]
        self.queue.add(rows | self.keys.read(positions) | {"position": positions}, ids)
        return ids

    def lookup(self, positions: list[int], name: str) -> list[Any]:
        """A value for each image that can still be labelled, and None for the others."""
        if not self.ledger.columns:
            return [None] * len(positions)
        queued, oldest = self.queue.values("position", name), self.oldest
        stored = self.ledger.read(torch.tensor(positions, dtype=torch.long).clamp_min(0), name)[name].tolist()
        pairs = zip(positions, stored, strict=True)
        return [queued.get(position, value if position >= oldest else None) for position, value in pairs]

    def label(self, ids: list[Id], labels: list[int], random: bool) -> tuple[Receipt, int]:
        """Store labels, where NONE takes one back. The second result is the rise in those of a class."""
        positions = self.find(ids, labels)
        counts: Counter[str] = Counter()
        earlier = dict(zip(positions, self.lookup(positions, "label"), strict=True))
        latest = dict(earlier)
        for position, label in zip(positions, labels, strict=True):
            if (before := latest[position]) is None:
                counts["unknown" if position == NONE else "expired"] += 1
            else:
                counts["repeated" if before == label else "accepted" if before == NONE else "changed"] += 1
                latest[position] = label
        known = {position: label for position, label in sorted(latest.items()) if label is not None}
        if changed := {p: label for p, label in known.items() if random or label != earlier[p]}:
            self._store(changed, random)
        return Receipt(**counts), sum(
            (label >= 0) - (earlier[p] not in (NONE, OTHER)) for p, label in known.items()
        )

    def _store(self, labels: dict[int, int], random: bool) -> None:
        positions, values = torch.tensor(list(labels)), torch.tensor(list(labels.values()), dtype=torch.int16)
        queued = self.queue.values("position", "position")
        if new := set(labels).intersection(self.detailed().tolist()).difference(queued):
            self.enqueue(torch.tensor(sorted(new)))
        # A correction leaves an image in the sample that it was drawn into.
        columns = {"label": values} | ({"vouched": values != NONE} if random else {})
        inside = positions >= self.ledger.start
        self.ledger.write(positions[inside], {name: column[inside] for name, column in columns.items()})
        self.queue.write(positions, columns)
        self.queue.trim(self.oldest)

    def skip_to(self, end: int, counted: int) -> None:
        """Go on from another history, whose images are forgotten."""
        self.keys.end = self.ledger.end = self.details.end = self.first = end
        self.counted = counted

    def state(self) -> dict[str, Any]:
        parts = {name: getattr(self, name).state() for name in ("ledger", "keys", "details", "queue")}
        return parts | {
            "ids": list(self.recent_ids),
            "counts": [self.counted, self.first, self.first_detailed],
        }

    def load_state(self, state: dict[str, Any]) -> None:
        for name in ("ledger", "keys", "details", "queue"):
            getattr(self, name).load_state(state[name])
        self.recent_ids = deque(state["ids"], RECENT)
        self.counted, self.first, self.first_detailed = state["counts"]
        # A ring that was shorter when it was saved has lost its oldest images.
        for ring, column, first in ("ledger", "label", "first"), ("details", "fresh", "first_detailed"):
            if (held := len(state[ring]["columns"].get(column, ()))) < getattr(self, ring).capacity:
                setattr(self, first, max(getattr(self, first), self.end - held))


def among(known: Tensor, keys: list[int]) -> Tensor:
    """NumPy does this several times as fast as torch."""
    return torch.from_numpy(np.isin(known.numpy(), np.array(keys, dtype=np.int64)))
