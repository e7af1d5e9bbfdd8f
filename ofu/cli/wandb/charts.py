"""The charts that a finished run sends to W&B. The dashboard's panels are made from the same descriptions."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import wandb

from ofu.report.curves import confused_classes, moving_classes
from ofu.report.runs import Run

STEP = "trainer/global_step"
"""The step axis, under the name that Lightning's own W&B logger gives it."""
LINE_CLASSES, BAR_CLASSES, MATRIX_CLASSES = 4, 20, 20


class Chart(NamedTuple):
    spec: str
    """One of the Vega specifications that W&B hosts."""
    fields: dict[str, str]
    """For each field of the specification, the table's column."""
    strings: dict[str, str]


CHARTS = {
    "marginal": Chart(
        "wandb/lineseries/v0",
        {"step": "step", "lineKey": "lineKey", "lineVal": "lineVal"},
        {"title": "Class shares over time", "xname": "Batch"},
    ),
    "class_mix": Chart(
        "wandb/bar/v0", {"label": "class", "value": "share"}, {"title": "Estimated class mix at the end"}
    ),
    "confusion": Chart(
        "wandb/confusion_matrix/v1",
        {"Actual": "Actual", "Predicted": "Predicted", "nPredictions": "nPredictions"},
        {"title": "Confusion"},
    ),
}


def charts_of(run: Run) -> dict[str, Any]:
    """Those that the run has data for: with no labels, there is no confusion."""
    tables = {"marginal": _marginal(run), "class_mix": _class_mix(run), "confusion": _confusion(run)}
    charts = {}
    for name, (spec, fields, strings) in CHARTS.items():
        if rows := list(tables[name]):
            table = wandb.Table(columns=list(fields.values()), data=rows)
            charts[name] = wandb.plot_table(spec, table, fields, strings)
    return charts


def _marginal(run: Run) -> Iterator[list[Any]]:
    log = run.metrics
    for k in moving_classes(log, len(run.classes), LINE_CLASSES):
        for kind, column in (("estimated", f"prior/{k}"), ("true", f"true_prior/{k}")):
            if column in log:
                for step, share in zip(log["step"].tolist(), log[column].tolist(), strict=True):
                    yield [int(step), f"{run.classes[k]}, {kind}", share]


def _class_mix(run: Run) -> Iterator[list[Any]]:
    for k in np.argsort(-run.prior, kind="stable")[:BAR_CLASSES]:
        yield [run.classes[k], float(run.prior[k])]


def _confusion(run: Run) -> Iterator[list[Any]]:
    if run.error is None:
        return
    counts = run.confusion()
    kept = confused_classes(counts, len(run.classes), MATRIX_CLASSES)
    yield from ([run.classes[i], run.classes[j], counts[i, j]] for i in kept for j in kept)
