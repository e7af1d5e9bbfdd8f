"""What the model's scores are like on source data: their calibration, and their means by class."""

from typing import Any

import torch
from torch import Tensor

from ofu.engine.context import Context
from ofu.inputs.source import Embedded
from ofu.maths.calibration import Calibration, calibrate, class_weights
from ofu.methods.auto.misfit import Expected


def shrunk_calibration(logits: Tensor, labels: Tensor, prior: Tensor) -> Calibration:
    """Temperature and class biases, each bias kept only as far as it stands out from its sampling error.

    They shrink toward whichever fits better: the biases of a model trained under `prior`, which are zero, or
    those of one trained on balanced classes. Their true spread is estimated by the method of moments.
    """
    fitted = calibrate(logits, labels, prior, "bias")
    weights, posterior = class_weights(labels, prior).float(), fitted(logits).softmax(1)
    present = labels.bincount(minlength=len(prior)) > 0
    information = present * (weights @ (posterior * (1 - posterior))) / weights.square().sum() + 1e-6
    centres = torch.stack([torch.zeros_like(prior), prior.log()]).float()
    residuals = fitted.bias - centres
    residuals = residuals - (residuals @ information / information.sum())[:, None]
    misfit, best = (residuals.square() @ information).min(0)
    # Two standard deviations of χ², so that noise alone rarely passes.
    freedom = int(present.sum()) - 1
    spread = (misfit - freedom - 2 * (2 * freedom) ** 0.5).clamp_min(0) / information.sum()
    bias = centres[best] + residuals[best] * spread / (spread + 1 / information)
    return Calibration(fitted.temperature, (bias - bias[present].mean()) * present)


def fit_scores(val: Embedded, prior: Tensor, kind: str) -> list[Any]:
    """The calibration, no confusion matrix, and an `Expected`, in the order of saved states."""
    if kind == "bias":
        calibration = shrunk_calibration(val.logits, val.labels, prior)
    else:
        calibration = calibrate(val.logits, val.labels, prior, kind)
    return [calibration, None, Expected.fit(calibration(val.logits), val.labels)]


def remembered_scores(context: Context, kind: str = "bias") -> list[Any] | None:
    """`fit_scores` on `val`, once for a model. None if an old state lacks it and there is no `val`."""
    name = f"cautious {kind}"
    if not context.can_remember(name):
        return None
    fitted: list[Any] = context.remember(
        name, lambda: fit_scores(context.held_out(), context.source_prior, kind)
    )
    return fitted
