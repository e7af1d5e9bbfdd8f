"""A CSV logger that goes on after a restart. Lightning's own deletes the earlier rows."""

import csv
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from ofu.drivers.loop.csv_files import keep_aside
from ofu.report.logs import read_metrics
from ofu.storage import replacing

_NUMBER = re.compile(r"|-?(\d[\d.e+-]*|nan|inf)")


class CsvLog(Logger):
    """One row a call, in `path`. A new key rewrites the file with one more column."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._columns: list[str] = []
        self._rows: list[dict[str, Any]] = []

    @property
    def name(self) -> str:
        return "csv"

    @property
    def version(self) -> str:
        return ""

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's summary holds the settings."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._rows.append({"step": step, **{key: _cell(value) for key, value in metrics.items()}})

    @rank_zero_only
    def save(self) -> None:
        if not self._rows:
            return
        rows, self._rows = self._rows, []
        if any(key not in self._columns for row in rows for key in row) or not self._has_our_header():
            self._rewrite(self._read() + rows)
            return
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self._columns).writerows(rows)

    def finalize(self, status: str) -> None:
        self.save()

    @rank_zero_only
    def drop_after(self, step: int) -> None:
        """Forget what a killed run logged after its last checkpoint, a torn last row included."""
        if self.path.exists():
            self._rewrite([row for row in self._read() if int(row["step"]) <= step])

    def _has_our_header(self) -> bool:
        with suppress(FileNotFoundError), self.path.open(encoding="utf-8", errors="replace") as file:
            return file.readline().rstrip("\n") == ",".join(self._columns)
        return False

    def _read(self) -> list[dict[str, Any]]:
        """The whole rows. An edited file is kept aside, and what can be read of it is used."""
        if not self.path.exists():
            return []
        with suppress(UnicodeDecodeError, csv.Error), self.path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
            if rows and None in rows[-1].values() and (rows[-1].get("step") or "").isdecimal():
                rows.pop()
            if all(map(_is_own, rows)):
                return rows
        keep_aside(self.path, "written anew from the numbers in it")
        columns = read_metrics(self.path)
        return [
            {
                name: "" if math.isnan(value) else _cell(value)
                for name, value in zip(columns, row, strict=True)
            }
            for row in zip(*columns.values(), strict=True)
        ]

    def _rewrite(self, rows: list[dict[str, Any]]) -> None:
        self._columns = list(dict.fromkeys(["step", *(key for row in rows for key in row)]))
        with replacing(self.path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, self._columns)
            writer.writeheader()
            writer.writerows(rows)


def _cell(value: float) -> str:
    """A count is written in full."""
    number = float(value)
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else f"{number:.6g}"


def _is_own(row: Mapping[str, Any]) -> bool:
    numbers = all(isinstance(cell, str) and _NUMBER.fullmatch(cell) for cell in row.values())
    return numbers and row.get("step", "").isdecimal()
