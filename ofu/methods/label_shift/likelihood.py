"""The likelihood tracker: Bayesian filtering of the label marginal from every image's posterior."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ofu.engine.records import ExportCheck, current_records
from ofu.errors import check_number
from ofu.maths.estimator import Estimator, Evidence

SOURCE, UNIFORM, HISTORY = range(3)


def _kinds(classes: int) -> list[tuple[float, int, float, float]]:
    """Each kind of filter's prior strength, prior centre, memory in images, and odds."""
    forever = math.inf
    return [
        (1e4 * classes, SOURCE, forever, 3),  # Nothing has shifted.
        (1e4 * classes, UNIFORM, forever, 0.5),
        (0.3, SOURCE, forever, 1),  # One class, or a few.
        (0.3 * classes, SOURCE, forever, 1),  # A new mix that stays.
        (2 * classes, SOURCE, forever, 1),
        (0.3 * classes, SOURCE, 6 * classes, 1),  # A mix that keeps moving.
        (0.3, HISTORY, forever, 1),  # What the stream has shown before comes back.
        (0.5 * classes, HISTORY, 4 * classes, 1),
        (3 * classes, HISTORY, 10 * classes, 1),
        (30 * classes, HISTORY, forever, 1),
    ]


class _Filtered(NamedTuple):
    """The bank after a batch."""

    log_weights: Tensor
    before: Tensor
    """(H, K): each filter's Dirichlet parameters before the batch."""
    basis: Tensor
    """(H, K): the parameters under which the batch's images were assigned to classes."""
    ratios: Tensor
    """(B, K): f_k(x_i) / q0_k, which is proportional to the likelihood p(x_i | k)."""
    scales: Tensor
    """(H, B): filter h gives image i to class k in the share basis[h, k] · ratios[i, k] · scales[h, i]."""
    gained: Tensor
    """(H, K): those shares, summed over the batch."""


class _Peeked(NamedTuple):
    """The work of `peek`, which the update of the same batch can use again."""

    estimator: Estimator
    probabilities: Tensor
    steps: int
    bank: _Filtered

    def is_of(self, estimator: Estimator, probabilities: Tensor) -> bool:
        return (
            self.estimator is estimator
            and self.probabilities is probabilities
            and self.steps == estimator.steps
        )


class LikelihoodTracker(Estimator):
    """A bank of Dirichlet filters, each weighed by the likelihood Π_i Σ_k q_k f_k(x_i) / q0_k that it earns.

    After each batch a filter of every kind is born, with the chance that the mix has just jumped (`hazard`
    an image), and only the `filters` best of the others live on. An image is predicted with the help of the
    rest of its batch, unless `predict_first`. A step costs O(filters · B · K).
    """

    uses_confusion = False
    HISTORY_IMAGES, PARTS = 2000, 8

    table: Tensor
    kind: Tensor
    counts: Tensor
    log_weights: Tensor
    history: Tensor

    def __init__(self, hazard: float = 0.002, filters: int = 32, predict_first: bool = False) -> None:
        super().__init__()
        check_number("hazard", hazard, 0, 0.5, above=True)
        check_number("filters", filters, 1, 10_000, whole=True)
        self.hazard, self.filters, self.predict_first = hazard, filters, predict_first

    def start(self, source_prior: Tensor, horizon: int) -> None:
        super().start(source_prior, horizon)
        classes = len(source_prior)
        table = source_prior.new_tensor(_kinds(classes))
        table[:, 3] = (table[:, 3] / table[:, 3].sum()).log()
        size = self.filters + len(table)
        self.register_buffer("table", table, persistent=False)
        self.register_buffer("kind", torch.arange(size, device=table.device) % len(table))
        self.register_buffer("counts", source_prior.new_zeros(size, classes))
        self.register_buffer("log_weights", source_prior.new_full((size,), -math.inf))
        self.register_buffer("history", source_prior * classes)
        self.log_weights[: len(table)] = table[:, 3]

    def _parameters_now(self) -> Tensor:
        uniform = torch.full_like(self.history, 1 / len(self.history))
        centres = torch.stack([self.source_prior, uniform, self.history / self.history.sum()])
        priors = self.table[:, :1] * centres[self.table[:, 1].long()]
        return priors[self.kind] + self.counts

    def _filter(self, probabilities: Tensor) -> _Filtered:
        ratios = probabilities / self.source_prior
        log_weights = self.log_weights
        running = before = self._parameters_now()
        # In parts, so that a filter is credited for what it learns within a large batch.
        for part in ratios.chunk(min(self.PARTS, math.ceil(len(ratios) / 4))):
            mass = running @ part.T
            log_weights = log_weights + (mass / running.sum(1, keepdim=True)).log().sum(1)
            running = torch.addcmul(running, running, mass.reciprocal() @ part)
        basis = running if len(ratios) > 1 else before
        scales = (basis @ ratios.T).reciprocal()
        return _Filtered(log_weights.log_softmax(0), before, basis, ratios, scales, basis * (scales @ ratios))

    def peek(self, probabilities: Tensor) -> Tensor | None:
        """For each image, the marginal given the past and the other images of the batch."""
        check = current_records().get(ExportCheck)
        if self.predict_first or len(probabilities) == 1 or check is not None:
            return None
        bank = self._filter(probabilities)
        current_records().put(_Peeked(self, probabilities, self.steps, bank))
        after = bank.before + bank.gained
        weights = bank.log_weights.exp() / (after.sum(1) - 1)
        own = bank.ratios * ((bank.scales * weights[:, None]).T @ bank.basis)
        return (weights @ after - own).clamp_min(0)

    def update(self, evidence: Evidence) -> None:
        probabilities, size = evidence.probabilities, len(evidence.probabilities)
        peeked = current_records().get(_Peeked)
        bank = peeked.bank if peeked and peeked.is_of(self, probabilities) else self._filter(probabilities)
        memory = max(self.HISTORY_IMAGES, 20 * len(self.history))
        self.history = self.history.lerp(self.source_prior * len(self.history), -math.expm1(-size / memory))
        self.history += bank.log_weights.exp() @ bank.gained
        counts = (self.counts + bank.gained) * (-size / self.table[self.kind, 2:3]).exp()

        jump = min(0.5, 1 - (1 - self.hazard) ** size)
        log_weights, kept = bank.log_weights.topk(self.filters)
        born = torch.arange(len(self.table), device=kept.device)
        self.log_weights = torch.cat(
            [log_weights.log_softmax(0) + math.log1p(-jump), self.table[:, 3] + math.log(jump)]
        )
        self.kind = torch.cat([self.kind[kept], born])
        self.counts = torch.cat([counts[kept], counts.new_zeros(len(born), counts.shape[1])])
        parameters = self._parameters_now()
        self.marginal = (self.log_weights.exp() / parameters.sum(1)) @ parameters
