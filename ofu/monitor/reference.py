"""What the frozen model does on its validation data, as the yardstick for a stream."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ofu.maths.calibration import calibrate, class_weights


@dataclass(frozen=True)
class Reference:
    """It is read-only, so the streams of one model can share it."""

    accuracy: float
    count: int
    """The number of validation images."""
    temperature: float
    """It calibrates the frozen model's logits."""
    strength: float
    """The median of the largest logit."""
    spread: float
    """The standard deviation of the largest logit."""

    @staticmethod
    def fit(features: Tensor, logits: Tensor, labels: Tensor, prior: Tensor) -> dict[str, Any]:
        """The fields, from validation data under the source weights and the source's class mix."""
        logits, labels, prior = logits.float().cpu(), labels.cpu(), prior.cpu()
        with torch.enable_grad():
            temperature = float(calibrate(logits, labels, prior, "temperature").temperature)
        weights, strength = class_weights(labels, prior), logits.amax(1)
        return {
            "accuracy": float(weights[logits.argmax(1) == labels].sum() / weights.sum()),
            "count": len(labels),
            "temperature": temperature,
            "strength": float(strength.median()),
            "spread": float(strength.std(correction=0)),
        }
