"""The tables of the monitor's benchmarks."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from tables import Table, load

REAL = ("pacs", "pacs.vit", "signs", "malaria", "digits")
GROUPS = {f"`{task}`": (task,) for task in REAL} | {
    "Real streams together": REAL,
    "15 corruptions": ("corruptions",),
    "Clean, under label shift": ("clean",),
}


def _streams(part: str, tasks: tuple[str, ...]) -> list[dict[str, Any]]:
    wanted = tuple(f"{part}/{task}/" for task in tasks)
    return [row for key, row in load("monitor.json").items() if key.startswith(wanted)]


def _means(part: str, columns: dict[str, Callable[[dict[str, Any]], float]]) -> Table:
    groups = {name: rows for name, tasks in GROUPS.items() if (rows := _streams(part, tasks))}
    means = [
        [name, len(rows), *(f"{fmean(map(of, rows)):.1f}" for of in columns.values())]
        for name, rows in groups.items()
    ]
    return [["Streams", "Number", *columns], *means]


def _part(name: str) -> dict[str, Any]:
    found = load("monitor_alerts.json")
    return {key.removeprefix(f"{name}/"): row for key, row in found.items() if key.startswith(f"{name}/")}


def estimates() -> Table:
    columns = {
        "True accuracy": lambda row: row["truth"],
        "Miss of `accuracy`": lambda row: abs(row["accuracy"] - row["truth"]),
        "Of ATC": lambda row: abs(row["atc"] - row["truth"]),
        "Of mean confidence": lambda row: abs(row["confidence"] - row["truth"]),
        "Of `frozen_accuracy`": lambda row: abs(row["frozen_accuracy"] - row["frozen_truth"]),
        "Interval holds, %": lambda row: 100 * (row["accuracy_low"] <= row["truth"] <= row["accuracy_high"]),
        "Its width": lambda row: row["accuracy_high"] - row["accuracy_low"],
    }
    return _means("estimates", columns)


def calibration() -> Table:
    return _means("estimates", {"`auto`": lambda row: row["ece"], "Frozen": lambda row: row["frozen_ece"]})


def intervals() -> Table:
    ways = {"review": "Labels from `review`", "random": "Random labels", "alone": "Random labels alone"}
    columns = {
        f"{title}: {what}": lambda row, key=f"{way} {key}": row[key]
        for way, title in ways.items()
        for key, what in (("held", "holds, %"), ("width", "width"))
    }
    return _means("labels", columns)


def teaching() -> Table:
    table, removed = [], []
    for task in REAL:
        if not (rows := _streams("labels", (task,))):
            continue
        errors = [fmean(row[way] for row in rows) for way in ("none", "review", "random", "wrong")]
        errors.append(min(fmean(row[way] for row in rows) for way in rows[0] if way.startswith("refit")))
        removed.append([100 * (1 - error / errors[0]) for error in errors[1:]])
        worst = max(row["review"] - row["none"] for row in rows)
        table.append([f"`{task}`", *(f"{error:.1f}" for error in errors), f"{worst:+.1f}"])
    means = ["Errors removed, %", "", *(f"{fmean(column):.1f}" for column in zip(*removed, strict=True)), ""]
    ways = ["No labels", "`review`", "Random labels", "`review`, a tenth wrong", "Frozen, head refitted"]
    return [["Task", *ways, "Worst stream's change"], *table, means]


def _blind_cells(frozen: float, adapted: float, left: float, miss: float, taught: float) -> list[str]:
    error = f"**{adapted:.1f}**" if adapted > frozen else f"{adapted:.1f}"
    return [f"{frozen:.1f}", error, f"{left:.2f}", f"{miss:.1f}", f"{taught:.1f}"]


def blind() -> Table:
    errors = ["Frozen error", "`auto`'s error", "Share of errors left"]
    table: Table = [["Backbone", "Stream", *errors, "Miss of `accuracy`", "Error with 5% labelled"]]
    figures = []
    for key, row in load("unseen.json").items():
        backbone, source, stream = key.split("/")
        left, miss = row["none"] / row["frozen"], abs(row["accuracy"] - row["truth"])
        figures.append((row["frozen"], row["none"], left, miss, row["review"]))
        table.append([f"`{backbone.split('_')[0]}`", f"{source} to {stream}", *_blind_cells(*figures[-1])])
    return [*table, ["Mean", "", *_blind_cells(*map(fmean, zip(*figures, strict=True)))]]


def unfamiliar() -> Table:
    junk, table = _part("junk"), [["Task", "Junk marked", "Real images marked", "In the worst stream"]]
    for task, shares in _part("real").items():
        marked = f"{junk[task]['junk']:.1f}" if task in junk else "–"
        table.append([f"`{task}`", marked, f"{fmean(shares.values()):.1f}", f"{max(shares.values()):.1f}"])
    return table


def unseen() -> Table:
    keys = [f"{whose}{what}" for whose in ("", "frozen ") for what in ("recall", "false", "auroc")]
    header = ["Recall", "Others marked", "AUROC", "Frozen confidence: recall", "Others marked", "AUROC"]
    rows = [[f"`{task}`", *(f"{row[key]:.1f}" for key in keys)] for task, row in _part("unseen").items()]
    return [["Images from", *header], *rows]


def alerts() -> Table:
    table = [
        [f"None, in {row['images']:,} images", "", len(row["alerts"]), "–"] for row in _part("quiet").values()
    ]
    for change, row in _part("falls").items():
        delay = row["delays"][0] if row["delays"] else "–"
        table.append([f"`{change}`", f"{row['before']:.1f} → {row['after']:.1f}", row["alerts"], delay])
    return [["Change", "Accuracy", "Alerts", "Images until the first"], *table]


def cost() -> Table:
    table: Table = [["Model", "Method", "Batch", "Labelled", "Step, ms", "Monitor, %", "Frozen passes, %"]]
    for key, row in load("monitor_cost.json").items():
        if key != "megabytes":
            task, method, batch, share = key.split("/")
            model = "ResNet-20" if task == "clean" else "ResNet-18"
            shares = [f"{row[part]:.1f}" for part in ("step_ms", "monitor", "frozen")]
            table.append([model, f"`{method}`", batch, f"{float(share):.0%}", *shares])
    return table


def memory() -> Table:
    sizes = load("monitor_cost.json").get("megabytes", {})
    return [["Images", *(f"{int(images):,}" for images in sizes)], ["MB", *sizes.values()]]
