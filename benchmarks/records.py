"""Result files in CSV, which several processes may add to at once."""

import csv
import tempfile
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from ofu.storage import replacing

RESULTS = Path(__file__).parent / "results"
Row = dict[str, object]


def read(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def merge(path: Path, rows: Sequence[Row], key: Sequence[str]) -> None:
    """Add rows to a file, in place of those that have the same values in the `key` columns."""
    with FileLock(Path(tempfile.gettempdir()) / f"ofu-{path.name}.lock"):
        by_key = {tuple(str(row[column]) for column in key): row for row in (*read(path), *rows)}
        with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(row for _, row in sorted(by_key.items()))
