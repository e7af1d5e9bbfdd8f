"""`predictions.csv`, written as the stream goes and cut back to the checkpoint on resume."""

import csv
import itertools
import os
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ofu.errors import OfuWarning
from ofu.streams.batch import Batch

TAIL = 128


def as_text(text: str) -> str:
    """Put an apostrophe before anything that a spreadsheet would run as a formula."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not re.fullmatch(r"[+-]\d+", text) else text


class PredictionFile:
    def __init__(self, path: Path, classes: Sequence[str], labelled: bool) -> None:
        self.path, self.labelled = path, labelled
        # The last entry is for −1: an unknown label, or no prediction.
        self.classes = [*map(as_text, classes), ""]

    def open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.file = self.path.open("a", newline="", encoding="utf-8", errors="backslashreplace")
        self.writer = csv.writer(self.file)
        if self.file.tell() == 0:
            self.writer.writerow(["step", "sample", "prediction", "confidence", "label"][: 4 + self.labelled])

    def write(self, batch: Batch, predictions: Tensor, confidence: Tensor) -> None:
        columns = zip(
            batch.samples, predictions.tolist(), confidence.tolist(), batch.labels.tolist(), strict=True
        )
        self.writer.writerows(
            (batch.step, as_text(sample), self.classes[k], f"{top:.6f}", self.classes[label])[
                : 4 + self.labelled
            ]
            for sample, k, top, label in columns
        )
        self.file.flush()

    def close(self) -> None:
        self.file.close()

    def state_dict(self) -> dict[str, Any]:
        """Where the file ends, once all of it is on disk. Before `open`, an empty file."""
        length = 0
        if hasattr(self, "file"):
            self.file.flush()
            os.fsync(self.file.fileno())
            length = self.path.stat().st_size
        return {"length": length, "tail": self._tail(length), "labelled": self.labelled}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Drop the rows written after the checkpoint. A file that someone has edited is set aside, whole."""
        if not self.path.exists():
            return
        if self._tail(state["length"]) == state["tail"]:
            os.truncate(self.path, state["length"])
            self.labelled = state["labelled"]
            return
        names = (self.path.with_stem(f"{self.path.stem}-{n}") for n in itertools.count(1))
        kept = self.path.rename(next(name for name in names if not name.exists()))
        warnings.warn(
            f"{self.path} was edited, so it is kept as {kept.name} and a new one begun.",
            OfuWarning,
            stacklevel=2,
        )

    def _tail(self, length: int) -> str:
        if length == 0:
            return ""
        with self.path.open("rb") as file:
            file.seek(max(0, length - TAIL))
            return file.read(min(length, TAIL)).hex()
