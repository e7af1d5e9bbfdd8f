"""Reweighting that stays with the frozen model's answer for as long as the evidence against it is weak."""

from typing import Any

import torch
from torch import Tensor

from ofu.callbacks.prior_norm import PriorMatchedNorm
from ofu.callbacks.reweight import Reweight
from ofu.engine.source import Embedded
from ofu.engine.step import Step
from ofu.maths.calibration import Calibration, calibrate, class_weights
from ofu.maths.estimator import Estimator, Evidence
from ofu.maths.simplex import total_variation

POSTERIOR = "posterior"


def shrunk_calibration(logits: Tensor, labels: Tensor, prior: Tensor) -> Calibration:
    """Temperature and class biases, each bias kept only as far as it stands out from its sampling error.

    They shrink toward whichever fits better: the biases of a model trained under `prior`, which are zero, or
    those of one trained on balanced classes. Their true spread is estimated by the method of moments.
    """
    fitted = calibrate(logits, labels, prior, "bias")
    weights, posterior = class_weights(labels, prior).float(), fitted(logits).softmax(1)
    information = weights @ (posterior * (1 - posterior)) / weights.square().sum() + 1e-6
    centres = torch.stack([torch.zeros_like(prior), prior.log()]).float()
    residuals = fitted.bias - centres
    residuals = residuals - (residuals @ information / information.sum())[:, None]
    misfit, best = (residuals.square() @ information).min(0)
    # Two standard deviations of χ², so that noise alone rarely passes.
    freedom = len(prior) - 1
    spread = (misfit - freedom - 2 * (2 * freedom) ** 0.5).clamp_min(0) / information.sum()
    bias = centres[best] + residuals[best] * spread / (spread + 1 / information)
    return Calibration(fitted.temperature, bias - bias.mean())


class CautiousReweight(Reweight):
    """`Reweight` with shrunk class biases, which distrusts a label shift that comes with lost confidence.

    Shifted images push predictions toward some classes. That looks like label shift, and reweighting would
    add to it. Unless a `PriorMatchedNorm` removes that bias, the share of predictions spoilt is estimated from
    the fall in confidence, and only a shift of the marginal larger than they could explain is followed.
    """

    stateful = (*Reweight.stateful, "confidence", "lost", "count", "trust")
    MEMORY, REACH = 256, 2.0

    def __init__(self, estimator: Estimator, floor: float = 0.01, calibration: str = "bias") -> None:
        super().__init__(estimator, floor, calibration)

    def start(self) -> None:
        context = self.context
        self._adopt(
            context.remember(f"cautious {self.calibration_kind}", lambda: self._fit(context.held_out()))
        )
        self.estimator.start(context.source_prior.clone(), context.horizon)
        self.marginal = context.source_prior.clone()
        self.lost, self.trust = self.marginal.new_zeros(()), self.marginal.new_ones(())
        self.count = 0
        norm = context.find(PriorMatchedNorm)
        self.sceptical = norm is None or not norm.removes_bias

    def _fit(self, val: Embedded) -> list[Any]:
        prior = self.context.source_prior
        if self.calibration_kind == "bias":
            calibration = shrunk_calibration(val.logits, val.labels, prior)
        else:
            calibration = calibrate(val.logits, val.labels, prior, self.calibration_kind)
        top = calibration(val.logits).softmax(1).amax(1).double()
        totals = torch.zeros_like(prior).index_add_(0, val.labels, top)
        by_class = (totals + 5 * top.mean()) / (val.labels.bincount() + 5)
        # How much less confident the model expects to be when it is wrong.
        gap = top.mean() - top @ (1 - top) / (1 - top).sum().clamp_min(1e-12)
        return [calibration, None, [by_class, gap.clamp(0.05, 1), top.std(), top.new_tensor(1 / len(top))]]

    def _adopt(self, fitted: list[Any]) -> None:
        super()._adopt(fitted)
        self.confidence = fitted[2]

    def _log_ratio(self, marginal: Tensor) -> Tensor:
        return super()._log_ratio(marginal) * self.trust.float()

    def refine(self, step: Step) -> Tensor:
        posterior = step.notes[POSTERIOR] = self.posterior(step.raw)
        informed = self.estimator.peek(posterior)
        marginal = self.marginal if informed is None else self._floored(informed)
        return self.calibration(step.logits) + self._log_ratio(marginal)

    def evidence(self, step: Step) -> Evidence:
        # The very tensor that the estimator peeked at, so that it can reuse its work.
        return Evidence(step.notes[POSTERIOR], step.notes[POSTERIOR].mean(0))

    def observe(self, step: Step) -> None:
        super().observe(step)
        if not self.sceptical:
            return
        by_class, gap, deviation, error = self.confidence
        fall = step.logits.softmax(1).double() @ by_class - step.notes[POSTERIOR].amax(1)
        self.count = min(self.count + len(fall), max(self.MEMORY, len(fall)))
        self.lost = self.lost.lerp(fall.mean(), len(fall) / self.count)
        spoilt = (self.lost - deviation * (1 / self.count + error).sqrt()).clamp_min(0) / gap
        moved = total_variation(self.marginal, self.context.source_prior).clamp_min(1e-9)
        self.trust = (1 - (self.REACH * spoilt / moved).square()).clamp_min(0)

    def signals(self) -> dict[str, Tensor | float]:
        return {"trust": self.trust} if self.sceptical else {}
