"""The tables of the docs, a module for each benchmark. They read result files only, and import no torch."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

RESULTS = Path(__file__).resolve().parents[1] / "results"
Table = list[list[Any]]
"""The header, then the rows."""


def load(name: str) -> Any:
    """A file of benchmarks/results: the content of a JSON file, or the rows of a CSV file as dicts."""
    with (RESULTS / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file)) if name.endswith(".csv") else json.load(file)


def spread(values: Sequence[float], sign: str = "") -> str:
    """The mean, with the standard deviation if there are several values, or a dash if there are none."""
    if not values:
        return "–"
    return f"{fmean(values):{sign}.1f}" + (f" ± {stdev(values):.1f}" if len(values) > 1 else "")
