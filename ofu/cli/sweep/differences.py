"""The paired differences in error that an experiment is about, such as the two sides of Equation 5."""

import csv
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ofu.cli.sweep.grid import Point, as_overrides
from ofu.cli.table import percent, table
from ofu.storage import replacing

Summary = dict[str, Any]


def show_differences(
    done: Sequence[tuple[Point, Path]], pairs: Sequence[Sequence[Point]], path: Path
) -> None:
    """For each pair of settings: error(A) − error(B) over jobs that agree in all else, seed by seed."""
    rows = []
    for before, after in pairs:
        if found := _rows(done, before, after):
            print(f"\nA: {found[0]['a']}\nB: {found[0]['b']}", _as_table(found), sep="\n")
            rows += found
    if rows:
        with replacing(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


def _rows(done: Sequence[tuple[Point, Path]], before: Point, after: Point) -> list[dict[str, Any]]:
    first, second = (_matching(done, side, {*before, *after}) for side in (before, after))
    shared = set.intersection(*(set(point.items()) for point, _ in done)) if done else set()
    by_setting: dict[str, list[tuple[Summary, Summary]]] = {}
    for rest, a in first.items():
        if rest in second:
            setting = " ".join(f"{key}={v}" for key, v in rest if key != "seed" and (key, v) not in shared)
            by_setting.setdefault(setting or "all", []).append((a, second[rest]))
    sides = {"a": " ".join(as_overrides(before)), "b": " ".join(as_overrides(after))}
    return [{**sides, "setting": setting, **_figures(runs)} for setting, runs in by_setting.items()]


def _matching(
    done: Sequence[tuple[Point, Path]], side: Point, compared: set[str]
) -> dict[tuple[tuple[str, str], ...], Summary]:
    """The labelled runs that have the side's values, by their other overrides."""
    summaries = {
        tuple(sorted(item for item in point.items() if item[0] not in compared)): json.loads(
            (folder / "summary.json").read_text()
        )
        for point, folder in done
        if all(point.get(key) == side.get(key) for key in compared)
    }
    return {rest: summary for rest, summary in summaries.items() if "error" in summary}


def _figures(runs: Sequence[tuple[Summary, Summary]]) -> dict[str, Any]:
    gains = [a["error"] - b["error"] for a, b in runs]
    figures = {"seeds": len(runs), "gain": fmean(gains), "gain_sd": stdev(gains) if len(runs) > 1 else None}
    for name, side in zip("ab", zip(*runs, strict=True), strict=True):
        figures[f"error_{name}"] = fmean(run["error"] for run in side)
        figures[f"step_seconds_{name}"] = fmean(run["seconds"] / run["steps"] for run in side)
    return figures


def _as_table(rows: Sequence[dict[str, Any]]) -> str:
    lines = [
        [
            row["setting"],
            *(percent(row[key]) for key in ("error_a", "error_b", "gain", "gain_sd")),
            str(row["seeds"]),
            *(f"{1000 * row[key]:.1f}" for key in ("step_seconds_a", "step_seconds_b")),
        ]
        for row in rows
    ]
    return table([["Setting", "error A", "error B", "A - B", "sd", "seeds", "ms A", "ms B"], *lines])
