"""What the server knows of a stream and its engine does not. All of it is bounded.

It is saved in one file with the engine's state, so after a kill the two agree on which images have counted.
"""

import json
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ofu.core.history import RECENT
from ofu.core.queue import AWAITED
from ofu.drivers.server.days import Days
from ofu.drivers.server.engines import Form
from ofu.inputs.ids import key_of

Answer = dict[str, Any]
NO_CLASS = ""
"""The label of an image that a reviewer found to be of none of the classes."""
POINTS, ALERTS, EVENTS = 500, 100, 50


class Seen(NamedTuple):
    """One image that a stream has counted."""

    id: str
    digest: str
    """Of its file. Its picture is kept under this."""
    time: float
    answer: Answer
    number: int = -1
    label: str | None = None
    asked: bool = False
    """Whether review chose it."""

    @property
    def key(self) -> tuple[str, str]:
        return self.id, self.digest


@dataclass
class Journal:
    name: str
    form: Form
    weights: str
    """The digest of the model that serves it."""
    mode_given: str | None = None
    """The `mode=` of the last server that had one."""
    images: int = 0
    first_image: int = 0
    """The number of the first image since the model, the method or the statistics last changed."""
    dropped_labels: int = 0
    """Those that the engine still counts, though they were of an earlier model's answers."""
    time: float = field(default_factory=time.time)
    snapshot_time: float = field(default_factory=lambda: time.time())
    history: list[dict[str, float]] = field(default_factory=list)
    alerts: list[dict[str, Any]] = field(default_factory=list)
    events: list[dict[str, Any]] = field(default_factory=list)
    undelivered: list[str] = field(default_factory=list)
    """Ids that review chose for a request that then failed."""
    days: Days = field(default_factory=Days)
    recent: OrderedDict[tuple[str, str], Seen] = field(default_factory=OrderedDict)
    queue: dict[int, Seen] = field(default_factory=dict)
    """The images that wait for a label, by `key_of` their ids."""
    labelled: dict[tuple[str, str], Seen] = field(default_factory=dict)

    def to_json(self) -> str:
        """As text, which torch saves and loads many times as fast as so many small objects."""
        plain = {each.name: getattr(self, each.name) for each in fields(self)}
        listed = {name: list(plain[name].values()) for name in ("recent", "queue", "labelled")}
        return json.dumps(plain | listed | {"days": vars(self.days)})

    @classmethod
    def from_json(cls, text: str) -> "Journal":
        saved = json.loads(text)
        recent, queue, labelled = (
            [Seen(*row) for row in saved.pop(n)] for n in ("recent", "queue", "labelled")
        )
        return cls(
            days=Days(**saved.pop("days")),
            recent=OrderedDict(by_key(recent)),
            queue=_by_id(queue),
            labelled=by_key(labelled),
            **saved,
        )

    def answer_to(self, image_id: str, digest: str) -> Answer | None:
        """What this very image was told before, if the request is a retry."""
        seen = self.recent.get((image_id, digest))
        return seen.answer if seen and seen.number >= self.first_image else None

    def add_image(self, digest: str, answer: Answer) -> None:
        self.time = time.time()
        seen = Seen(answer["id"], digest, self.time, answer, self.images)
        self.images += 1
        self.recent[seen.key] = seen
        self.recent.move_to_end(seen.key)
        _trim(self.recent, RECENT)

    def add_point(self, point: dict[str, float]) -> None:
        self.history = [*self.history[1 - POINTS :], point]

    def add_alert(self, kind: str, message: str, level: float | None) -> None:
        """`level` is the accuracy that the stream had reached before it."""
        self.end_alerts([kind])
        alert = {"step": self.images - 1, "time": time.time(), "kind": kind, "message": message}
        self.alerts = [*self.alerts[1 - ALERTS :], alert | {"level": level, "ended": None}]

    def active_alerts(self) -> list[dict[str, Any]]:
        return [alert for alert in self.alerts if alert["ended"] is None]

    def end_alerts(self, kinds: Iterable[str] | None = None) -> None:
        """New records take the old ones' places, since another thread may be reading those."""
        ending = {alert["kind"] for alert in self.alerts} if kinds is None else set(kinds)
        self.alerts = [
            alert | {"ended": time.time()} if alert["ended"] is None and alert["kind"] in ending else alert
            for alert in self.alerts
        ]

    def add_event(self, message: str) -> None:
        self.events = [
            *self.events[1 - EVENTS :],
            {"step": self.images, "time": time.time(), "message": message},
        ]

    def enqueue(self, ids: Sequence[str]) -> None:
        latest = _by_id(self.recent.values())
        for image_id in ids:
            seen = latest.get(key_of(image_id)) or Seen(image_id, "", time.time(), {})
            self.queue[key_of(image_id)] = seen._replace(asked=True)
        _trim(self.queue, AWAITED)

    def label(
        self, ids: Sequence[str], labels: Sequence[str | None], known: Sequence[bool], most: int
    ) -> None:
        """An id names the image that `History.find` takes it for. `known` marks those that the engine has."""
        latest, earlier = _by_id(self.recent.values()), _by_id(self.labelled.values())
        for image_id, label, is_known in zip(ids, labels, known, strict=True):
            key = key_of(image_id)
            before = earlier.get(key)
            meant = before if before and before.asked and label in (None, before.label) else None
            seen = self.queue.pop(key, None) or meant or latest.get(key) or before
            if seen is None and not is_known:
                continue
            seen = seen or Seen(image_id, "", time.time(), {})
            seen = self.labelled.pop(seen.key, seen)._replace(label=label)
            if label is not None:
                self.labelled[seen.key] = earlier[key] = seen
            elif seen.asked:
                self.queue[key] = seen
        _trim(self.labelled, most)

    def rename(self, names: Mapping[str, str]) -> None:
        def renamed(seen: Seen) -> Seen:
            guess = seen.answer.get("prediction", "")
            answer = seen.answer | {"prediction": names[guess]} if guess in names else seen.answer
            return seen._replace(answer=answer, label=names.get(seen.label or "", seen.label))

        self.recent = OrderedDict(by_key(map(renamed, self.recent.values())))
        self.queue = _by_id(map(renamed, self.queue.values()))
        self.labelled = by_key(map(renamed, self.labelled.values()))
        self.days.rename(names)

    def pictures(self, recent: bool = True) -> set[str]:
        kept = *self.queue.values(), *self.labelled.values(), *(self.recent.values() if recent else ())
        return {seen.digest for seen in kept}


def by_key(images: Iterable[Seen]) -> dict[tuple[str, str], Seen]:
    return {seen.key: seen for seen in images}


def _by_id(images: Iterable[Seen]) -> dict[int, Seen]:
    """The latest image of each id, however it is spelt."""
    return {key_of(seen.id): seen for seen in images}


def _trim(entries: dict[Any, Seen], most: int) -> None:
    while len(entries) > most:
        del entries[next(iter(entries))]
