"""The tables of the default method on cached features, from benchmarks/auto/features.py."""

from collections import defaultdict
from statistics import fmean

from benchmarks.tables import Table, load

ARCHIVES = {"features": "Tuning", "dev": "Checking", "blind": "Blind"}
GROUPS = ("shifted", "clean", "zero-shot")
BLIND = {
    "groceries": "Groceries on other visits to stores",
    "tiles": "Defects in tiles, in dimmer light",
    "crises": "Tweets in later disasters",
    "freezing": "Other patients' gait",
    "attention": "Other people's EEG",
    "garage": "Wi-Fi positions, months later",
    "deposits": "A bank's later sales calls",
    "intrusions": "New attacks on a network",
}
PARTS = {
    "auto": "Whole",
    "no gate": "Fixed weights in the gate's place",
    "no hedge": "No hedge",
    "no discriminants": "No discriminants",
    "no balanced discriminant": "No balanced discriminant",
    "no runs": "No runs",
    "no recent votes": "No recent votes",
    "no focus": "Votes count after a run",
    "no lasting votes": "No lasting votes",
    "no lasting mix": "No lasting mix",
    "no change of mix": "No change of mix",
    "independent rows": "Errors taken as independent",
    "no val": "No `val`",
}
Streams = list[dict[str, str]]


def _streams(archive: str, variant: str, group: str) -> Streams:
    return [
        row
        for row in load("auto_features.csv")
        if (row["archive"], row["variant"]) == (archive, variant)
        and next((name for name in GROUPS if row["stream"].startswith(name)), "shifted") == group
    ]


def _by_data(streams: Streams) -> dict[str, Streams]:
    found = defaultdict(list)
    for row in streams:
        found[row["task"].split(".")[0]].append(row)
    return found


def _mean(streams: Streams, column: str) -> float:
    return fmean(float(row[column]) for row in streams)


def _outcome(streams: Streams) -> list[object]:
    """The share of errors left, with each data set counting once; the large losses; and the largest."""
    left = fmean(_mean(own, "auto") / _mean(own, "frozen") for own in _by_data(streams).values())
    losses = [float(row["auto"]) - float(row["frozen"]) for row in streams]
    return [f"{left:.2f}", sum(loss > 3 for loss in losses), f"{max(0, *losses):.1f}"]


def headline() -> Table:
    head = [
        "Shift",
        "Frozen model's error %",
        "`auto`'s error %",
        "With 5% labelled",
        "Largest loss, no labels",
    ]
    alone, labelled = (_by_data(_streams("blind", name, "shifted")) for name in ("auto", "5% labelled"))
    rows: Table = [head]
    for data, shift in BLIND.items():
        means = _mean(alone[data], "frozen"), _mean(alone[data], "auto"), _mean(labelled[data], "auto")
        rows.append([shift, *(f"{mean:.1f}" for mean in means), _outcome(alone[data])[2]])
    left = (_outcome(_streams("blind", name, "shifted"))[0] for name in ("auto", "5% labelled"))
    return [*rows, ["Share of the errors left", "1", *left, ""]]


def _summary(variant: str) -> Table:
    rows: Table = [
        ["Set", "Streams", "Left", "Losses over 3 points", "Largest loss", "Interval holds %", "Width"]
    ]
    for archive, name in ARCHIVES.items():
        for group in GROUPS:
            if not (streams := _streams(archive, variant, group)):
                continue
            held = fmean(
                float(r["low"]) - 0.5 <= float(r["accuracy"]) <= float(r["high"]) + 0.5 for r in streams
            )
            width = _mean(streams, "high") - _mean(streams, "low")
            interval = ["–", "–"] if width == 100 else [f"{100 * held:.0f}", f"{width:.0f}"]
            rows.append([name, f"{len(streams)} {group}", *_outcome(streams), *interval])
    return rows


def unlabelled() -> Table:
    return _summary("auto")


def labelled() -> Table:
    return _summary("5% labelled")


def _ablation(archive: str) -> Table:
    tasks = {row["task"] for row in _streams(archive, "no gate", "shifted")}
    rows: Table = [["Core, on cached features", "Shifted", "Losses over 3 points", "Largest loss", "Clean"]]
    for variant, name in PARTS.items():
        shifted, clean = (
            _outcome([row for row in _streams(archive, variant, group) if row["task"] in tasks])
            for group in GROUPS[:2]
        )
        rows.append([name, *shifted, clean[0]])
    return rows


def core_ablation() -> Table:
    return _ablation("features")


def checking_ablation() -> Table:
    return _ablation("dev")
