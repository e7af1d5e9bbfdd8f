"""What a stream's history says about its accuracy and the frozen model's."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ofu.monitor import interval
from ofu.monitor.alerts import Reading
from ofu.monitor.history import History
from ofu.monitor.interval import Estimate
from ofu.monitor.memory import NONE, WINDOW, Rows, take

LATEST = 256
"""Alerts and the overconfidence look at this many images."""
SCORING = ("chance", "prediction", "label", "priority", "reviewed")
LEAST_SAMPLED = 64
"""The comparison with the frozen model reaches back past the window until it has this many images."""
PER_TAUGHT_GAIN = 1.5
"""Teaching doubts its labels, so the gain that it believes in understates what it adds."""
PRIOR_LABELS = 4
"""Without labels, the estimate of the gain over the frozen model counts as this many."""


class Comparison(NamedTuple):
    """The stream's predictions against the frozen model's."""

    disagreement: float
    gain: Reading
    """The share of images that only the stream's got right, less the share that only the frozen model did."""


def chances(rows: Rows, overconfidence: float) -> Tensor:
    """Each image's chance of being right: the method's, and what teaching is believed to have added."""
    own = (rows["odds"].double() - overconfidence).sigmoid().float()
    return own + (1 - own) * (PER_TAUGHT_GAIN * rows["taught_gain"]).clamp_max(0.9)


def accuracy(history: History, uncertainty: float, needs_labels: bool) -> Estimate | None:
    """Over the window, if that has an image and, with `needs_labels`, there is a label."""
    positions = history.scored()
    if not len(positions):
        return None
    labelled = (history.ledger.read(positions, "label")["label"] != NONE).nonzero()[:, 0]
    if needs_labels and not len(labelled):
        return None
    first = int(labelled[-interval.OLDER_LABELS :][0]) if len(labelled) else len(positions)
    before = positions[first : max(0, len(positions) - WINDOW)]
    older = history.ledger.read(before, *SCORING) if len(before) else {}
    return interval.accuracy(history.ledger.read(positions[-WINDOW:], *SCORING), older, uncertainty)


def latest_accuracy(history: History, count: int, whole: Estimate | None) -> Reading:
    """Over the last `count` images. With `whole`, it includes what labels have shown over the window."""
    chance = history.ledger.read(history.scored(stand_ins=True)[-WINDOW:], "chance")["chance"]
    latest = chance[-count:]
    noise = float(latest.std(correction=0)) * (interval.repetition(latest) / len(latest)) ** 0.5
    value = float(latest.mean()) + (0 if whole is None else whole.value - float(chance.mean()))
    return Reading(min(1, max(0, value)), 2 * noise)


def for_alerts(history: History, whole: Estimate | None) -> tuple[Reading, Reading]:
    """The accuracy over the `LATEST` images and over the window, with margins for chance."""
    latest, lasting = (latest_accuracy(history, count, whole) for count in (LATEST, WINDOW))
    if whole is None:
        return latest, lasting
    margin = (whole.high - whole.low) / 2
    return Reading(latest.value, math.hypot(latest.margin, margin)), Reading(whole.value, margin)


def comparison(history: History) -> Comparison | None:
    """From the images on which the frozen model was run, each standing for those skipped before it."""
    positions = history.scored()
    if not len(positions):
        return None
    known = history.ledger.read(positions, "frozen")["frozen"] != NONE
    positions = positions[known][-max(LEAST_SAMPLED, int(known[-WINDOW:].sum())) :]
    if not len(positions):
        return None
    rows = history.ledger.read(positions, *SCORING, "frozen", "frozen_weight", "frozen_share", "frozen_lead")
    weights, differs = rows["frozen_weight"].float(), rows["frozen"] != rows["prediction"]
    weights = weights / weights.sum()
    disagreement = min(1, float(weights[differs].sum()))
    if not disagreement:
        return Comparison(0, Reading(0, 0))
    expected = rows["chance"] * (1 - rows["frozen_share"].float())
    expected = torch.where(rows["frozen_lead"] > 0, -rows["frozen_lead"].float(), expected) * differs
    labelled = rows["label"] != NONE
    found = (rows["label"] == rows["prediction"]).float() - (rows["label"] == rows["frozen"]).float()
    telling = take({"error": found - expected, "weight": 1 / interval.inclusion(rows)}, labelled & differs)
    labels = float(telling["weight"].sum() ** 2 / telling["weight"].square().sum().clamp_min(1))
    error = float(telling["error"] @ telling["weight"] / telling["weight"].sum().clamp_min(1))
    gains = torch.where(
        labelled, found, (expected + error * labels / (labels + PRIOR_LABELS)).clamp(-1, 1) * differs
    )
    gain = float(weights @ gains)
    sampling = float(weights.square() @ (gains - gain).square()) * interval.repetition(gains)
    unknown = float(weights[differs & ~labelled].sum()) ** 2 * 0.15 / (labels + PRIOR_LABELS)
    return Comparison(disagreement, Reading(gain, 2.5 * (sampling + unknown) ** 0.5))
