"""A run's CSV files, as ofu wrote them or as a spreadsheet saved them again."""

import codecs
import csv
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

Columns = dict[str, np.ndarray]


class Prediction(NamedTuple):
    step: int
    sample: str
    predicted: int
    """Like `label`, a class number, or −1 for none."""
    confidence: float
    label: int


def _lines(path: Path) -> Iterator[str]:
    with suppress(OSError):
        with path.open("rb") as file:
            wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace", newline="") as text:
            yield from text


def _table(heading: str, lines: Iterator[str]) -> tuple[list[str], Iterator[list[str]]]:
    """Column names and whole rows. Where the decimal mark is a comma, spreadsheets separate by semicolons."""
    reader = csv.reader(itertools.chain([heading], lines), delimiter=max(",;\t", key=heading.count))

    def readable() -> Iterator[list[str]]:
        with suppress(csv.Error):
            yield from reader

    rows = readable()
    names = next(rows, [])
    return names, (row for row in rows if len(row) == len(names))


def _number(text: str) -> float:
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        return math.nan
    return value if math.isfinite(value) else math.nan


def read_metrics(path: Path, most: int | None = None) -> Columns:
    """Each column in step order, with NaN for a gap; nothing if the file is unreadable.

    With `most`, about that many evenly spaced rows, the last among them.
    """
    heading, *lines = list(_lines(path)) or [""]
    if most and len(lines) > most:
        stride = math.ceil(len(lines) / most)
        lines = lines[stride - 1 :: stride] + lines[-2:]  # Two, since the last may be torn or blank.
    names, rows = _table(heading, iter(lines))
    if "step" not in names:
        return {}
    values = np.array([[_number(cell) for cell in row] for row in rows]).reshape(-1, len(names))
    values = values[values[:, names.index("step")] >= 0]
    _, order = np.unique(values[:, names.index("step")], return_index=True)
    columns = zip(names, values[order].T, strict=True)
    return {name: column for name, column in columns if not np.isnan(column).all()}


def read_predictions(path: Path, classes: Sequence[str]) -> Iterator[Prediction]:
    # A name that looks like a formula is written after an apostrophe, which a spreadsheet may drop.
    index = {f"{mark}{name}": k for mark in ("'", "") for k, name in enumerate(classes)}
    lines = _lines(path)
    names, rows = _table(next(lines, ""), lines)
    if not {"step", "sample", "prediction", "confidence"} <= set(names):
        return
    for row in (dict(zip(names, cells, strict=True)) for cells in rows):
        if (step := _number(row["step"])) >= 0:
            sample = row["sample"]
            if sample.startswith("'") and sample[1:].lstrip().startswith(tuple("=+-@")):
                sample = sample[1:]
            predicted, label = (index.get(row.get(key, ""), -1) for key in ("prediction", "label"))
            yield Prediction(int(step), sample, predicted, _number(row["confidence"]), label)
