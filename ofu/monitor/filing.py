"""What is kept of a batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ofu.monitor.ids import Id
from ofu.monitor.memory import NONE, Rows, fold, pack, shorten


class Waiting(NamedTuple):
    """A batch that has been answered, and is not in the history yet. It is still on the stream's device."""

    ids: list[Id]
    rows: Rows
    space: int
    step: int
    ends_block: bool

    def joins(self, other: "Waiting") -> bool:
        """Whether the next batch can be filed together with this one."""
        return not self.ends_block and self.space == other.space and self.rows.keys() == other.rows.keys()


def filed(rows: Rows, scale: float, temperature: float, signs: Tensor | None) -> Rows:
    """The history's columns for some rows. Each row's values depend on that row alone.

    `scale` is the one that `Monitor.refine` applied, and `temperature` calibrates the method's logits.
    """
    logits, proposed = (rows[name].float().nan_to_num(0, neginf=-1e4) for name in ("logits", "proposed"))
    confidence, prediction = logits.softmax(1).max(1)
    taught = logits / (scale * temperature)
    believed = taught.softmax(1)
    own_confidence, own_prediction = (proposed / temperature).softmax(1).max(1)
    best, second = believed.topk(2, 1).values.unbind(1)
    frozen, unknown = rows.get("frozen", torch.full_like(prediction, NONE)), torch.zeros_like(best)
    columns = {
        "scored": ~rows["junk"],
        "unfamiliar": rows["unfamiliar"],
        "prediction": prediction.short(),
        "confidence": confidence,
        "odds": own_confidence.double().logit(1e-3).float(),
        "taught_gain": (best - _of(believed, own_prediction)).half(),
        "margin": best - second,
        "likeness": rows["likeness"],
        "overruled": own_prediction != rows["own"],
        "frozen": frozen.short(),
        "frozen_weight": rows.get("frozen_weight", torch.zeros_like(frozen)).short(),
        "frozen_share": (_of(believed, frozen) / best).half(),
        "frozen_lead": rows.get("frozen_lead", unknown).half(),
        "taught_top": shorten(taught)["top"],
    }
    if "features" in rows:
        columns |= pack(fold(rows["features"].float().nan_to_num(0, 0, 0), signs))
    return columns | shorten(proposed)


def _of(probabilities: Tensor, classes: Tensor) -> Tensor:
    return probabilities.gather(1, classes.clamp_min(0)[:, None])[:, 0]
