"""UOGD and ATLAS: online gradient descent on the head, with source features reweighted by BBSE."""

import math
from typing import Any

import torch
from torch import Tensor

from ofu.engine.step import Step
from ofu.errors import OfuError, check_choice, check_number
from ofu.inputs.source import Embedded
from ofu.maths.heads import HeadLearners, gradient_bound, with_ones
from ofu.methods.label_shift.posterior import LabelShift
from ofu.nn.network import Network


class UOGD(LabelShift):
    """W ← Π(W − η ∇ Σ_k max(s_k, 0) R_k(W)), R_k being the head's mean cross-entropy on source class k.

    η is `lr`, or else D / (G √T): D = 2‖W₀‖, which is also the ball's radius, G is the largest gradient on
    one example, and T the horizon. The features of `fit_on` are cached, and a step takes the next
    `examples` of them, so its cost does not grow with the source data.
    """

    stateful = (*LabelShift.stateful, "learners", "features", "labels", "shares")

    def __init__(
        self,
        lr: float | None = None,
        fit_on: str = "val",
        examples: int = 2048,
        calibration: str = "bias",
        evidence: str = "soft",
        clip: bool = False,
    ) -> None:
        super().__init__(calibration, evidence, clip)
        check_choice("fit_on", fit_on, ("val", "train"))
        check_number("examples", examples, 1, whole=True)
        if lr is not None:
            check_number("lr", lr)
        self.lr, self.fit_on, self.examples, self.needs = lr, fit_on, examples, ("val", fit_on)

    def start(self) -> None:
        matrix = self.context.network.head_matrix()
        super().start()
        self._cache(self.context.held_out(self.fit_on))
        head = torch.column_stack(self.calibration.fold(matrix[:, :-1], matrix[:, -1]))
        if self.context.setup.prior is None:
            # The model's own biases tell of its training mix; val's may not.
            head[:, -1] -= self.calibration.bias
        radius = 2 * head[~self.context.masked].norm().clamp_min(1e-6)
        rate = radius / (gradient_bound(head, self.features, self.labels) * math.sqrt(self.context.horizon))
        self.learners = HeadLearners(head, self._rates(rate), radius, self.context.horizon)
        self.fixed = self.context.missing if self.context.missing.any() else None

    def _rates(self, standard: Tensor) -> Tensor:
        return standard[None] if self.lr is None else standard.new_tensor([self.lr])

    def _cache(self, source: Embedded) -> None:
        source = source.take(torch.randperm(len(source.labels), generator=self.context.draw("head examples")))
        self.features, self.labels = with_ones(source.features), source.labels
        self.shares = self.labels.bincount(minlength=self.context.classes) / len(self.labels)

    def recalibrate(self, val: Embedded, train: Embedded | None) -> None:
        """The learners keep their own heads; the refitted one only supplies the evidence."""
        super().recalibrate(val, train)
        self._cache(train if train is not None and self.fit_on == "train" else val)

    def refine(self, step: Step) -> Tensor:
        return with_ones(step.features) @ self.learners.mixture().T

    def observe(self, step: Step) -> None:
        parts = math.ceil(len(self.labels) / self.examples)
        features, labels = (
            t.tensor_split(parts)[self.context.clock % parts] for t in (self.features, self.labels)
        )
        # A negative weight would make the risk non-convex.
        weights = self.evidence(step).estimate.clamp_min(0).float() / (self.shares * len(labels))
        self.learners.update(features, labels, weights[labels], self.fixed)

    def export(self, network: Network) -> None:
        if network.head.bias is None:
            raise OfuError("Cannot export: the learnt head has a bias, and the model's head has none.")
        network.write_head(self.learners.mixture())

    def carry_over(self, state: dict[str, Any]) -> list[str]:
        return [f"the heads that {type(self).__name__} had learnt, which hold its class mix"]


class ATLAS(UOGD):
    """1 + ⌈½ log₂(1 + 2T)⌉ copies of UOGD at doubling rates, mixed by their summed estimated risk.

    The least rate is `lr`, or else Dσ / (2G √(KT)), σ being the confusion matrix's least singular value.
    """

    def _rates(self, standard: Tensor) -> Tensor:
        assert self.inverse is not None
        count = 1 + math.ceil(math.log2(1 + 2 * self.context.horizon) / 2)
        least = standard * self.inverse.least / (2 * math.sqrt(self.context.classes))
        return super()._rates(least) * 2.0 ** torch.arange(count, device=standard.device)
