"""Learning from late labels: a residual on a method's logits, by kernel logistic regression."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ofu.monitor.memory import Rows, directions, fold, lengthen

AMPLITUDE = 8.0
SHARPNESS = 4.0
BIAS = 0.3
WRONG_LABELS = 0.1
"""The share of labels that are assumed to be mistakes."""
ITERATIONS = 12


class Correction(nn.Module):
    """Scales a method's logits, and adds to them what labels of similar images have taught."""

    signs: Tensor | None
    centre: Tensor | None
    anchors: Tensor
    weights: Tensor

    def __init__(self, scale: float = 1.0, signs: Tensor | None = None, taught: Rows | None = None) -> None:
        super().__init__()
        self.scale = scale
        self.register_buffer("signs", signs)
        for name in ("centre", "anchors", "weights"):
            self.register_buffer(name, taught[name] if taught else None)

    @property
    def is_scale(self) -> bool:
        """Whether the result is only `logits * scale`."""
        return self.centre is None

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        if self.centre is not None:
            units = directions(fold(features.float(), self.signs), self.centre)
            logits = logits + _kernel(units, self.anchors.float()) @ self.weights
        return logits * self.scale


def _kernel(first: Tensor, second: Tensor) -> Tensor:
    return AMPLITUDE * (SHARPNESS * (first @ second.T - 1)).exp() + BIAS


def teach(examples: Rows, centre: Tensor, classes: int) -> Rows:
    """The buffers of a `Correction`, given labelled examples as `Queue` keeps them."""
    anchors = directions(examples["features"], centre).bfloat16()
    kernel = _kernel(anchors.float(), anchors.float())
    logits = lengthen(examples, classes)
    given = F.one_hot(examples["label"].long(), classes) * (1 - WRONG_LABELS) + WRONG_LABELS / classes
    step = torch.linalg.inv(torch.eye(len(kernel)) + 0.35 * kernel)
    weights = torch.zeros_like(logits)
    for _ in range(ITERATIONS):
        predicted = (logits + kernel @ weights).softmax(1)
        weights += step @ (F.normalize(predicted * given, p=1) - predicted - weights)
    return {"centre": centre, "anchors": anchors, "weights": weights}
