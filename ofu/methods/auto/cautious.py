"""Reweighting that stays with the frozen model's answer for as long as the evidence against it is weak."""

from typing import Any

import torch
from torch import Tensor

from ofu.engine.step import Step
from ofu.errors import OfuError
from ofu.inputs.source import Embedded
from ofu.maths.calibration import Calibration, calibrate, class_weights
from ofu.maths.estimator import Estimator, Evidence
from ofu.maths.simplex import total_variation
from ofu.methods.auto.misfit import Expected
from ofu.methods.auto.prior_norm import PriorMatchedNorm
from ofu.methods.label_shift.reweight import Reweight
from ofu.methods.label_shift.twins import twins_in, warn_of

NOTE = "cautious reweighting"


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
    """`Reweight` with shrunk class biases, which follows only a shift that label shift alone explains.

    Shifted images push predictions toward some classes. That looks like label shift, and reweighting would
    add to it. So the last `MEMORY` images' scores are compared with source images' of the same classes,
    and the reweighting fades out as the marginal's shift falls to what their misfit could have caused.
    """

    stateful = (*Reweight.stateful, "expected", "residual", "count", "spoilt", "suspect")
    MEMORY = 256
    MOST_SUSPECT = 0.2
    """A `PriorMatchedNorm` at work removes most of the bias, however unsure the predictions remain."""

    def __init__(self, estimator: Estimator, floor: float = 0.01, calibration: str = "bias") -> None:
        super().__init__(estimator, floor, calibration)
        if estimator.uses_confusion or estimator.uses_examples:
            name = type(estimator).__name__
            raise OfuError(f"CautiousReweight takes LikelihoodTracker or MLLS. Give {name} to Reweight.")

    def start(self) -> None:
        context = self.context
        self._adopt(
            context.remember(f"cautious {self.calibration_kind}", lambda: self._fit(context.held_out()))
        )
        warn_of(context, twins_in(context, self.calibration))
        self.estimator.start(context.source_prior.clone(), context.horizon)
        self.marginal, self.count = context.source_prior.clone(), 0
        self.residual = torch.zeros_like(self.expected.deviations)
        self.spoilt, self.suspect = self.expected.judge(self.residual, 1, self.marginal)

    def _fit(self, val: Embedded) -> list[Any]:
        prior = self.context.source_prior
        if self.calibration_kind == "bias":
            calibration = shrunk_calibration(val.logits, val.labels, prior)
        else:
            calibration = calibrate(val.logits, val.labels, prior, self.calibration_kind)
        return [calibration, None, Expected.fit(calibration(val.logits), val.labels)]

    def _adopt(self, fitted: list[Any]) -> None:
        super()._adopt(fitted)
        self.expected = Expected(*fitted[2])

    def _trust(self, marginal: Tensor) -> Tensor:
        norm, suspect = self.context.find(PriorMatchedNorm), self.suspect
        if norm is not None and norm.removes_bias:
            suspect = suspect.clamp_max(self.MOST_SUSPECT)
        return (
            (1 - (suspect / total_variation(marginal, self.context.source_prior)) ** 4).clamp_min(0).float()
        )

    def _log_ratio(self, marginal: Tensor) -> Tensor:
        return super()._log_ratio(marginal) * self._trust(marginal)[..., None]

    def refine(self, step: Step) -> Tensor:
        # EM magnifies a small bias in unsure predictions into a large shift. Counting votes does not.
        hardness = (1 + 4 * self.spoilt).clamp_max(2)
        posterior = (self.calibration(step.raw.detach()) * hardness).softmax(1, dtype=torch.float64)
        informed = self.estimator.peek(posterior)
        marginal = self.marginal if informed is None else self._floored(informed)
        step.notes[NOTE] = posterior, super()._log_ratio(marginal)
        return self.calibration(step.logits) + step.notes[NOTE][1] * self._trust(marginal)[..., None]

    def observe(self, step: Step) -> None:
        # The very tensor that the estimator peeked at, so that it can reuse its work.
        posterior, log_ratio = step.notes[NOTE]
        self.estimator.observe(Evidence(posterior, posterior.mean(0)))
        self.marginal = self._floored(self.estimator.marginal)
        scores = self.calibration(step.raw.detach())
        # Bounded, so that one wild input is soon forgotten.
        residual = self.expected.residual(scores, (scores + log_ratio).softmax(1)).clamp(-5, 5)
        self.count = min(self.count + len(scores), max(self.MEMORY, len(scores)))
        self.residual = self.residual.lerp(residual, len(scores) / self.count)
        self.spoilt, self.suspect = self.expected.judge(self.residual, self.count, self.marginal)

    def signals(self) -> dict[str, Tensor | float]:
        return {"trust": self._trust(self.marginal)}
