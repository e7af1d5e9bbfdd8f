"""Reweighting that stays with the frozen model's answer for as long as the evidence against it is weak."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ofu.engine.step import Step
from ofu.errors import NotNow, OfuError, check_number
from ofu.inputs.source import Embedded
from ofu.maths.estimator import Estimator, Evidence
from ofu.maths.simplex import total_variation
from ofu.methods.auto.frames import rows_of
from ofu.methods.auto.head_learner import HeadLearner
from ofu.methods.auto.misfit import Expected
from ofu.methods.auto.neighbours import unfolded
from ofu.methods.auto.prior_norm import PriorMatchedNorm
from ofu.methods.auto.progress import Outcome
from ofu.methods.auto.source_scores import fit_scores, remembered_scores
from ofu.methods.auto.stream_head import StreamHead
from ofu.methods.label_shift.reweight import Reweight
from ofu.methods.label_shift.twins import twins_in, warn_of
from ofu.nn.network import Network


class _Weighed(NamedTuple):
    """The record of a batch's fresh rows."""

    posterior: Tensor
    """The very tensor that the estimator peeked at, so that it can reuse its work."""
    scores: Tensor
    log_ratio: Tensor


def _believed(shift: Tensor, suspect: Tensor) -> Tensor:
    """From 0 for a shift of the mix that a bias could explain, to 1 for a much larger one."""
    return (1 - (suspect / shift.clamp_min(1e-12)) ** 4).clamp_min(0).float()


class CautiousReweight(Reweight):
    """`Reweight` for a stream whose images may have shifted too.

    Shifted images push predictions toward some classes. That looks like label shift, and reweighting would
    add to it. So the last `MEMORY` images' scores are compared with source images' of the same classes,
    and the reweighting fades out as the marginal's shift falls to what their misfit could have caused.

    While a `PriorMatchedNorm` before it finds the images shifted, it also fits a head to the stream's own
    clusters. Changes of the mix are then followed, since a bias does not change from batch to batch, and
    the doubt falls on the lasting part of the skew.

    Args:
        estimator: A `LikelihoodTracker` or `MLLS`.
        floor: The share of the source's mix in the marginal.
        calibration: "bias", "temperature" or "none".
        feature_memory: The images that the head is fitted to. With 0, there is no such head.
    """

    stateful = (*Reweight.stateful, "expected", "residual", "count", "degraded", "suspect")
    pooling = "repeat"
    calibrated_by_monitor = True
    MEMORY = 256
    MOST_SUSPECT = 0.2
    """Matching the layers removes most of the bias, however unsure the predictions remain."""
    MOST_LASTING_BIAS = 0.3
    """A lasting skew far beyond this is real, unless the fitted head has grounds to doubt it."""
    MOST_WANDER = 0.1
    """While the estimate settles on a bias, it moves by about this much with no change of the mix."""

    def __init__(
        self, estimator: Estimator, floor: float = 0.01, calibration: str = "bias", feature_memory: int = 1024
    ) -> None:
        super().__init__(estimator, floor, calibration)
        check_number("feature_memory", feature_memory, 0, 16_384, whole=True)
        if estimator.uses_confusion or estimator.uses_examples:
            name = type(estimator).__name__
            raise OfuError(f"CautiousReweight takes LikelihoodTracker or MLLS. Give {name} to Reweight.")
        self.feature_memory = feature_memory

    def start(self) -> None:
        context = self.context
        self._adopt(remembered_scores(context, self.calibration_kind) or self._fit(context.held_out()))
        warn_of(context, twins_in(context, self.calibration))
        self.estimator.start(context.source_prior.clone(), context.horizon)
        self.marginal, self.count, self.norm = context.source_prior.clone(), 0, context.find(PriorMatchedNorm)
        self.residual = torch.zeros_like(self.expected.deviations)
        self.degraded, self.suspect = self.expected.judge(self.residual, 1, self.marginal)
        self.learner = HeadLearner(context, self.calibration, self.calibration_kind, self.feature_memory)

    def _fit(self, val: Embedded) -> list[Any]:
        return fit_scores(val, self.context.source_prior, self.calibration_kind)

    def _adopt(self, fitted: list[Any]) -> None:
        super()._adopt(fitted)
        self.expected = Expected(*fitted[2])

    def _removes_bias(self, outcome: Outcome | None = None) -> bool:
        if self.norm is None:
            return False
        return self.norm.removes_bias_at(outcome.after) if outcome else self.norm.removes_bias

    def _trust(self, head: StreamHead | None, removes_bias: bool) -> Tensor:
        """The share that is believed of the lasting skew, or of the whole skew if none is being measured."""
        prior = self.context.source_prior
        if not self.learner.size:
            return _believed(total_variation(self.marginal, prior), self._suspect(removes_bias))
        suspect = self._suspect(removes_bias).clamp_max(self.MOST_LASTING_BIAS)
        believed = _believed(total_variation(self.learner.lasting, prior), suspect)
        if head is None:
            return believed
        # The misfit is that of the network's own scores, and says nothing against the fitted head's.
        return (head.weight + (1 - head.weight) * believed).clamp_max(1 - head.bias_share)

    def _suspect(self, removes_bias: bool) -> Tensor:
        return self.suspect.clamp_max(self.MOST_SUSPECT) if removes_bias else self.suspect

    def _followed(
        self, marginal: Tensor, log_ratio: Tensor, head: StreamHead | None, removes_bias: bool
    ) -> Tensor:
        """The part of the marginal's `log_ratio` to the source's that is believed."""
        if not self.learner.size:
            shift = total_variation(marginal, self.context.source_prior)
            return log_ratio * _believed(shift, self._suspect(removes_bias))[..., None]
        lasting = self._log_ratio(self.learner.lasting)
        change = log_ratio - lasting
        if not removes_bias:
            wander = self.suspect.clamp_max(self.MOST_WANDER) * (1 if head is None else 1 - head.weight)
            change = change * _believed(total_variation(marginal, self.learner.lasting), wander)[..., None]
        return change + self._trust(head, removes_bias) * lasting

    def refine(self, step: Step) -> Tensor:
        outcome = step.records.get(Outcome)
        fresh = list(range(len(step.raw))) if outcome is None else outcome.frames.fresh
        head = self.learner.head_for(outcome)
        scores, refined = self.calibration(step.raw.detach()), self.calibration(step.logits)
        if head is None:
            # EM magnifies a small bias in unsure predictions into a large shift. Counting votes does not.
            evidence = scores * (1 + 4 * self.degraded).clamp_max(2)
        else:
            evidence = head(step.features.detach(), scores)
            refined = refined - scores + evidence
        posterior = rows_of(evidence, fresh).softmax(1, dtype=torch.float64)
        marginal = self.marginal
        if fresh and (informed := self.estimator.peek(posterior)) is not None:
            marginal = self._floored(informed)
            if len(fresh) < len(scores):
                marginal = self.marginal.repeat(len(scores), 1).index_put((torch.tensor(fresh),), marginal)
        log_ratio = self._log_ratio(marginal)
        own_ratio = rows_of(log_ratio, fresh) if log_ratio.ndim == 2 else log_ratio
        step.records.put(_Weighed(posterior, rows_of(scores, fresh), own_ratio))
        logits = refined + self._followed(marginal, log_ratio, head, self._removes_bias(outcome))
        if outcome is not None and outcome.frames.junk:
            logits[outcome.frames.junk] = step.logits[outcome.frames.junk]
        return logits

    def observe(self, step: Step) -> None:
        weighed, outcome = step.records.get(_Weighed), step.records.get(Outcome)
        assert weighed is not None
        posterior, scores, log_ratio = weighed
        if not len(scores):
            return
        self.estimator.observe(Evidence(posterior, posterior.mean(0)))
        self.marginal = self._floored(self.estimator.marginal)
        # Bounded, so that one wild input is soon forgotten.
        residual = self.expected.residual(scores, (scores + log_ratio).softmax(1)).clamp(-5, 5)
        self.count = min(self.count + len(scores), max(self.MEMORY, len(scores)))
        self.residual = self.residual.lerp(residual, len(scores) / self.count)
        self.degraded, self.suspect = self.expected.judge(self.residual, self.count, self.marginal)
        if outcome is not None:
            self.learner.observe(step, outcome, self.marginal, self._removes_bias(outcome))

    def signals(self) -> dict[str, Tensor | float]:
        head = self.learner.head
        trust = self._trust(head, self._removes_bias())
        return {"trust": trust, "head_weight": 0.0 if head is None else head.weight}

    def export(self, network: Network) -> None:
        head, (temperature, bias) = self.learner.head, self.calibration
        offset = self._followed(self.marginal, self._log_ratio(self.marginal), head, self._removes_bias())
        if head is None:
            network.rescore(1 / temperature, bias + offset)
            return
        if not network.head_is_writable:
            raise NotNow(
                "Cannot export: a head has been fitted to the shifted stream, and the model has no plain "
                "last linear layer to hold it. Start a new run with feature_memory=0, which fits none."
            )
        matrix = (1 - head.weight) / temperature * network.head_matrix()
        matrix[:, :-1] += unfolded(head.matrix, matrix.shape[1] - 1)
        network.write_head(matrix)
        network.rescore(torch.ones_like(temperature), (1 - head.weight) * bias + head.offset + offset)

    def state(self) -> dict[str, Any]:
        return super().state() | {"learner": self.learner.state()}

    def load_state(self, state: dict[str, Any]) -> None:
        if "learner" in state:
            super().load_state(state)
            self.learner.load_state(state["learner"])
        else:  # Format version 1.
            super().load_state(state | {"degraded": state["spoilt"]})

    def carry_over(self, state: dict[str, Any]) -> list[str]:
        fitted = state.get("learner", {}).get("rows")
        return [*super().carry_over(state), *(["the head fitted to the stream"] if fitted else [])]
