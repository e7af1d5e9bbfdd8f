"""What some rows of a stream show of its shift, without labels, as the inputs of the fitted networks.

Each is a ratio or a share, so that none depends on the features' scale or number. The offsets and factors
only bring it near the range from −1 to 1.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.core import runs
from ofu.core.heads import Structure, softmax
from ofu.core.reference import Classes, Reference

Symptoms = dict[str, float]
"""One that cannot be measured is absent, and is read as 0."""


def _log(value: Tensor | float, floor: float) -> float:
    return math.log(max(float(value), 0) + floor)


def likeliest_mix(probabilities: Tensor, prior: Tensor) -> Tensor:
    """The maximum-likelihood class mix if nothing else has changed, by EM (Saerens et al., 2002)."""
    mix, ratios = prior, probabilities / prior
    for _ in range(15):
        mix = (mix * ((ratios @ mix).reciprocal() @ ratios) + prior) / (len(ratios) + 1)
    return mix


def symptoms(features: Tensor, scores: Tensor, prior: Tensor, reference: Reference | None) -> Symptoms:
    """From folded features and calibrated scores, oldest first."""
    (count, classes), probabilities, centred = scores.shape, softmax(scores), features - features.mean(0)
    doubt, variance = 1 - probabilities.amax(1).mean(), centred.square().sum() / count + 1e-12
    found = {
        "rows": math.log(count / 256),
        "classes": math.log(classes / 6),
        "scores alone": float(features.shape[1] <= classes),
        "source skew": 2 + 2 * float(torch.xlogy(prior, prior).sum()) / math.log(classes),
        "doubt": _log(doubt, 0.005) + 2,
        "skew": 1.5 * float((probabilities.mean(0) - prior).abs().sum()),
        "dependence": 3 * runs.dependence(scores),
        "autocorrelation": 3 * runs.autocorrelation(features),
    }
    found |= {
        f"runs of {span}": 4 * gain
        for span, gain in zip(runs.SPANS, runs.foresight(probabilities), strict=True)
    }
    if reference is None:
        return found
    found |= {
        "has val": 1.0,
        "val error": _log(1 - reference.accuracy, 0.01) + 2,
        "added doubt": _log(doubt, 0.005) - _log(reference.doubt, 0.005),
    }
    if (source := reference.classes) is None:
        return found
    posterior = F.normalize(probabilities * likeliest_mix(probabilities, prior) / prior, 1, 1)
    chance = 1 / count + 1 / reference.images
    return (
        found
        | _departure(source, features, scores, posterior, prior, chance)
        | {
            "has classes": 1.0,
            "variance": _log(variance / source.variance, 1e-3),
            "added doubt by class": _log(doubt, 0.005) - _log(posterior.mean(0) @ source.doubts, 0.005),
        }
    )


def _departure(
    source: Classes, features: Tensor, scores: Tensor, posterior: Tensor, prior: Tensor, chance: float
) -> Symptoms:
    """How the rows differ from source images of the classes that label shift alone would make them."""
    mix, moved = posterior.mean(0), features.mean(0) - source.centre
    outside = (moved - source.span @ (source.span.T @ moved)).square().sum() / source.within
    left, explained = (
        (v.square().sum() / source.within) for v in (moved - mix @ source.means, (mix - prior) @ source.means)
    )
    misfit = (scores - scores.mean(1, keepdim=True)).mean(0) - mix @ source.score_means
    means = posterior.T @ (features - source.centre)
    return {
        "move outside the classes": _log(outside, 0.01) / 2 + 1,
        "its significance": _log(outside / chance, 1e-3) / 2 - 1,
        "move beyond the mix": _log(left, 0.01) / 2 + 1,
        "move within the mix": (_log(explained, 0.003) - _log(left, 0.003)) / 2,
        "misfit of the scores": _log(misfit.square().mean() / source.score_within, 0.003) / 2 + 1.5,
        "turn of the classes": 2 - 3 * float(mix @ F.cosine_similarity(means, source.means, 1)),
    }


def of_structure(structure: Structure, reference: Reference | None) -> Symptoms:
    found = {
        "disagreement": 4 * structure.disagreement - 1,
        "fitted disagreement": 4 * structure.fitted_disagreement - 1,
        "neighbours in time": 3 * structure.together,
        "persistence": 3 * structure.persistence,
    }
    if reference is not None and (source := reference.classes) is not None:
        found["added disagreement"] = _log(structure.disagreement, 0.02) - _log(source.disagreement, 0.02)
        found["discriminant's loss on val"] = 3 * source.discriminant_loss
    return found
