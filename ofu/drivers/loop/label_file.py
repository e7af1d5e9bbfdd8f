"""`labels=FILE.csv`: labels that people hand back while a run goes on, or between two runs."""

import logging
import time
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ofu.data.table import read_rows
from ofu.drivers.loop.csv_files import from_text
from ofu.drivers.loop.states import States
from ofu.errors import OfuError
from ofu.inputs.classes import ClassIndex, canonical
from ofu.streams.batch import Batch
from ofu.streams.decoding import stamp_of

log = logging.getLogger(__name__)
SETTLE = 0.2
"""Seconds for which the file must stay unchanged before it is read: a row may be half written."""


class LabelFile:
    """Each row is handed over once, and again if its label changes. Of two for a sample, the later counts.

    A label for an image that is still to come waits until that image has been predicted.
    """

    def __init__(self, path: Path, states: States, classes: Sequence[str]) -> None:
        self.path, self.states, self.classes = path, states, ClassIndex(classes)
        self.handed: dict[str, int] = {}
        self.counted: set[str] = set()
        """Samples that matched no image, and have been counted as unknown or expired."""
        self.taken = 0
        self._waiting: dict[str, int] = {}
        self._stamp: list[int] = []
        if not path.exists():
            log.warning("%s does not exist yet. Its labels will be read when it does.", path)
        elif path.is_dir() or path.stat().st_size:
            self._read()  # A file that cannot be read is refused before the run begins.

    def _read(self) -> tuple[dict[str, int], list[OfuError]]:
        """The labels by sample, and what is wrong with the other rows."""
        labels, faults = {}, []
        for line, cells in read_rows(self.path, ["sample", "label"]):
            try:
                if cells["sample"] and cells["label"]:
                    label = self.classes.number(from_text(cells["label"]), f"{self.path}, line {line}")
                    labels[_plain(from_text(cells["sample"]))] = label
            except OfuError as fault:
                faults.append(fault)
        return labels, faults

    def poll(self, at_once: bool = False) -> None:
        """Take what is new in the file, if it has changed."""
        stamp = stamp_of(str(self.path))
        if (
            stamp == self._stamp
            or stamp < [1]
            or (not at_once and abs(time.time() - stamp[1] / 1e9) < SETTLE)
        ):
            return
        self._stamp = stamp
        try:
            labels, faults = self._read()
        except OfuError as error:
            log.warning("The run goes on without new labels: %s", error)
            return
        if faults:
            log.warning("Left out %d label(s). %s", len(faults), faults[0])
        self.handed = {sample: label for sample, label in self.handed.items() if sample in labels}
        self.counted &= labels.keys()
        self._waiting = {sample: k for sample, k in labels.items() if self.handed.get(sample) != k}
        before = self.taken
        for name, engine in self.states.in_use().items():
            # A file's own name may be decomposed, as macOS stores it.
            for form in ("NFC", "NFD"):
                ids = [unicodedata.normalize(form, sample) for sample in self._waiting]
                self._hand(
                    name, [i for i, known in zip(ids, engine.monitor.describe(ids), strict=True) if known]
                )
        if taken := self.taken - before:
            log.info("Took %d label(s) from %s.", taken, self.path)

    def after(self, batch: Batch) -> None:
        if self._waiting:
            self._hand(batch.stream, [s for s in dict.fromkeys(batch.samples) if _plain(s) in self._waiting])
        self.poll()

    def _hand(self, stream: str, ids: list[str]) -> None:
        if ids:
            labels = {_plain(name): self._waiting[_plain(name)] for name in ids}
            self.states[stream].label(ids, [labels[_plain(name)] for name in ids])
            self.states.changed(stream)
            self.handed |= labels
            self.taken += len(labels)
            for sample in labels:
                del self._waiting[sample]

    def close(self) -> None:
        """Have the labels that matched no image counted, once. They still wait, in case the run goes on."""
        self.poll(at_once=True)
        if strays := [sample for sample in self._waiting if sample not in self.counted]:
            name, engine = next(iter(self.states.in_use().items()))
            engine.label(strays, [self._waiting[sample] for sample in strays])
            self.states.changed(name)
            self.counted |= {*strays}
            message = "%d label(s) in %s are of no image that the run remembers, such as %r."
            log.warning(message, len(strays), self.path, strays[0])

    def state_dict(self) -> dict[str, Any]:
        return {"handed": dict(self.handed), "counted": sorted(self.counted)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.handed, self.counted = dict(state["handed"]), set(state["counted"])


def _plain(sample: str) -> str:
    """One spelling for a sample, however it was retyped."""
    return canonical(sample).replace("\\", "/").removeprefix("./")
