"""`auto`'s decision: one linear head, blended from several, and the terms that follow the class mix."""

import math
from collections import Counter
from typing import NamedTuple

import torch
from torch import Tensor

from ofu.core import fitted, heads, runs
from ofu.core.reference import Reference
from ofu.core.rows import folded
from ofu.core.symptoms import Symptoms, of_structure, symptoms
from ofu.maths.calibration import Calibration

MOST_SCORES = 2**21
"""With many classes, fewer rows are looked at, so that their scores are no more than this."""
NEGLIGIBLE = 0.05
"""Fitted heads with less weight are dropped, so that an unshifted stream needs nothing but its scores."""
DISTRUSTED = 0.1
"""A class mix with less weight is dropped. It is then mostly bias, and far enough off to harm even so."""
MOST_PULL = 2
"""The largest weight of the recent votes, either way."""
_FITTED = slice(len(heads.NAMES) - heads.FITTED, len(heads.NAMES))


def is_due(fitted: Counter[int], unfitted: Counter[int], rows: int) -> bool:
    """From the number of rows that the network put in each class, in the last fit and since.

    A fit waits until a sixth of the rows are new, so the fits take a bounded share of the work. It comes
    sooner when a class has doubled, since the heads would hold down a class that has just begun a long run.
    """
    return rows >= heads.LEAST_ROWS and (
        not fitted
        or unfitted.total() >= max(heads.LEAST_ROWS, rows // 6)
        or any(count > fitted[each] + heads.LEAST_ROWS // 2 for each, count in unfitted.items())
    )


def tally(logits: Tensor) -> Counter[int]:
    return Counter(logits.argmax(1).tolist())


def prior_lost(of_heads: Tensor, prior: Tensor, bias: Tensor) -> Tensor:
    """(K,): what makes the blended head a posterior under `prior` again, before the mix is estimated from it.

    Weights that sum to less than 1 flatten the prior too, and each row would then speak for the rare classes.
    The uncalibrated head lacks the calibration's `bias`, so the mix of training would pass for the stream's.
    """
    return (1 - of_heads.sum()) * prior.log() + of_heads[heads.NAMES.index("uncalibrated")] * bias


def independence(found: Symptoms) -> float:
    """From 1 down to 0: the factor on the terms that take each row for new evidence of the class mix.

    Where neighbours err alike, those terms take a stretch of mistakes for a change of the mix, and add to
    them. They have no say once the rows' correlation is a half, beyond two standard errors.
    """
    surely = found["dependence"] / 3 - 2 / math.sqrt(256 * math.exp(found["rows"]))
    return min(1, max(0, 1 - 2 * surely))


def pull(found: Symptoms, unshifted: float) -> float:
    """The weight of the recent votes over the lasting ones, which has the sign of `runs.persistence`.

    Where the class outlasts the noise, those votes tell the class, though on unshifted inputs the mix has
    told it already. Where neighbours err alike and the noise outlasts the class, they tell the bias of the
    moment, and are subtracted. The gate does not set this weight: fitted to simulated streams it comes out
    near 0, and real ones gain from it.
    """
    independent = independence(found)
    least, most = -MOST_PULL * (independent < 1), MOST_PULL * (1 - unshifted) * independent
    return max(least, min(6 * found["persistence"], most))


def keeping_shares(blended: Tensor, scores: Tensor) -> Tensor:
    """(K,): offsets that turn the unsure answers of `blended` toward the classes' shares under `scores`.

    Without `val`, a lasting skew may be the stream's, a shift's bias, or the mix of training, which the
    scores hold already. Adding to it and evening it out are then both guesses, so only clear clusters may
    change the shares. The scores are sharpened, so that the shares are those of the answers.
    """
    shares = runs.lasting_mix(heads.softmax(3 * scores))
    return heads.balancing(heads.softmax(3 * blended), shares, 4) / 3


def evidence(
    features: Tensor,
    scores: Tensor,
    prior: Tensor,
    bias: Tensor,
    reference: Reference | None,
    wanted: bool = True,
) -> tuple[heads.Heads, Symptoms]:
    """The heads for these rows, and all that the gate is told of them."""
    candidates, structure = heads.fit_heads(features, scores, prior, bias, wanted)
    return candidates, symptoms(features, scores, prior, reference) | of_structure(structure, reference)


class Blend(NamedTuple):
    """It turns calibrated scores s and folded features f into own · s + matrix f + offset, plus the mix."""

    own: float
    matrix: Tensor | None
    offset: Tensor
    of_runs: Tensor
    """(spans,): the weights of the nearest rows' votes, by their logarithm, and of the recent rows'."""
    of_lasting: float
    of_change: float
    """The weights of the lasting mix over the source's, and of the present mix over the lasting one."""
    votes: Tensor
    """(K,): the mean of its probabilities, against which a run stands out."""
    weights: Tensor
    """Of `fitted.TERMS`, as the gate gave them."""
    lost_prior: Tensor
    """(K,): what turns the result of `head` into a posterior under the source's mix."""
    unshifted: float = 1.0
    """The chance that the inputs have not shifted."""

    @classmethod
    def unadapted(cls, prior: Tensor) -> "Blend":
        return cls(
            1.0,
            None,
            torch.zeros_like(prior),
            torch.zeros(len(runs.SPANS)),
            0.0,
            0.0,
            prior,
            fitted.UNADAPTED,
            torch.zeros_like(prior),
        )

    @classmethod
    def fit(
        cls,
        features: Tensor,
        logits: Tensor,
        calibration: Calibration,
        prior: Tensor,
        reference: Reference | None,
        with_heads: bool = True,
        gated: bool = True,
    ) -> "Blend":
        """To the network's outputs for some rows, oldest first."""
        scores = calibration(logits)
        candidates, found = evidence(features, scores, prior, calibration.bias, reference, with_heads)
        weights, factor, unshifted = fitted.gate(found) if gated else (fitted.UNGATED, 1.0, 0.5)
        if (small := weights[_FITTED].sum()) < NEGLIGIBLE:
            weights = weights + small * fitted.UNADAPTED
            weights[_FITTED] = 0
        of_mix = weights[-2:] * independence(found) * torch.tensor([reference is not None, True])
        weights = torch.cat([weights[:-2], of_mix * (of_mix.max() >= DISTRUSTED)])
        of_heads, of_others = (factor * weights).split(len(heads.NAMES))
        matrix, offset = torch.tensordot(of_heads, candidates.matrices, 1), of_heads @ candidates.offsets
        own = float(of_heads @ candidates.own)
        if not (matrix.sum() + offset.sum()).isfinite():
            return cls.unadapted(prior)
        lost_prior = prior_lost(of_heads, prior, calibration.bias)
        blended = offset.add(scores, alpha=own).addmm_(features, matrix.T)
        votes = runs.lasting_mix(heads.softmax(blended + lost_prior))
        (of_run, of_votes, of_lasting, of_change), scale = of_others.tolist(), runs.scale(len(prior))
        of_runs = torch.tensor([of_run, scale * factor * pull(found, unshifted)], dtype=torch.float32)
        # This moves the answers, but not the posterior that the votes come from.
        lean = keeping_shares(blended, scores) if reference is None else scale * of_votes * votes
        offset, lost_prior = offset + lean, lost_prior - lean
        used = matrix if matrix.any() else None
        return cls(own, used, offset, of_runs, of_lasting, of_change, votes, weights, lost_prior, unshifted)

    def head(self, features: Tensor, scores: Tensor) -> Tensor:
        scores = self.offset.add(scores, alpha=self.own)
        return scores if self.matrix is None else scores.addmm_(folded(features), self.matrix.T)

    def mix(self, present: Tensor, lasting: Tensor) -> Tensor:
        """From the log ratios of the two mixes to the source's."""
        return (self.of_change * present).add(lasting, alpha=self.of_lasting - self.of_change)

    def runs(self, votes: Tensor, count: int) -> Tensor:
        """(count, K), for the last rows of some of its probabilities."""
        (nearest, recent), (of_run, of_recent) = runs.excess(votes, count, self.votes), self.of_runs.tolist()
        recent = recent * self.votes
        focus = runs.focus(recent, self.votes)
        pulled = (recent - self.votes) * (of_recent * focus if of_recent > 0 else of_recent)
        return pulled.addcmul_(runs.log_ratios(nearest), focus, value=of_run)

    @property
    def head_weight(self) -> float:
        return (
            0.0
            if self.matrix is None
            else float(self.weights[_FITTED].sum() / self.weights[: _FITTED.stop].sum())
        )
