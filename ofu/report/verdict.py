"""The ranking and the recommendation that `experiment=compare` leaves in comparison.json."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from ofu.report.markup import Child, note, notices, table, tag

FILE = "comparison.json"


def verdict(folders: Sequence[Path]) -> Element | None:
    """From the one folder that is given, or from the folder that holds all those given."""
    parents = {folder.absolute().parent for folder in folders}
    homes = [*(folders if len(folders) == 1 else []), *(parents if len(parents) == 1 else [])]
    for path in (home / FILE for home in homes):
        if path.is_file():
            try:
                return _section(json.loads(path.read_bytes()))
            except (OSError, ValueError, TypeError, KeyError, AttributeError):
                return notices([f"{path} is damaged, so its recommendation is not shown."])
    return None


def _points(fraction: float) -> str:
    return f"{round(100 * fraction, 1) + 0.0:+.1f}".replace("-", "−")


def _row(entry: Mapping[str, Any], recommended: str | None) -> list[Child]:
    low, high, cost = entry["gain_low"], entry["gain_high"], entry["cost"]
    bounded = low is not None and high is not None
    kind = "better" if bounded and low > 0 else "worse" if bounded and high < 0 else None
    return [
        tag("b" if entry["method"] == recommended else "span", str(entry["method"])),
        f"{100 * entry['error']:.1f}",
        tag("span", _points(entry["gain"]), class_=kind),
        f"{_points(low)} to {_points(high)}" if bounded else "–",
        f"{entry['ms_per_image']:,.2f}",
        "–" if cost is None else f"{cost:.1f}×",
    ]


def _section(comparison: Mapping[str, Any]) -> Element:
    heading = [
        "Method",
        "Error, %",
        "Gain over the frozen model, points",
        f"{comparison['level']:.0%} interval",
        "Milliseconds an image",
        "Time against the frozen model",
    ]
    return tag(
        "section",
        tag("h2", "Recommendation"),
        tag("p", str(comparison["recommendation"])),
        table(heading, (_row(entry, comparison["recommended"]) for entry in comparison["methods"])),
        note(
            f"On the same {comparison['samples']:,} labelled images. A gain is in colour where its interval, "
            "which allows for neighbouring images being alike, leaves out zero."
        ),
        notices([f"{name} was left out: {why}" for name, why in comparison["left_out"].items()]),
    )
