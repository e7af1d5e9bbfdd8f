"""What the frozen model does on its validation data, as the yardstick for a stream."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ofu.inputs.junk import SIDE, blank_and_static, is_image, thumbnails
from ofu.maths.calibration import calibrate, class_weights

RARE = 0.003
"""The share of validation images that count as like no class."""


@dataclass(frozen=True)
class Reference:
    """It is read-only, so the streams of one model can share it. Its tensors are on the model's device."""

    accuracy: float
    count: int
    """The number of validation images."""
    temperature: float
    """It calibrates the frozen model's logits."""
    mean_features: Tensor
    mean_logits: Tensor
    usual: Tensor
    """(K,): the mean alignment of the validation images that are predicted as each class."""
    quartile: float
    """A quarter of the validation images have a `likeness` under this."""
    rare: float
    """`RARE` of them have a `likeness` under this."""
    junk_kinds: Tensor
    """(2,) bool: whether blank images are junk, and static ones. Neither is if the source has many such."""

    @staticmethod
    def fit(
        features: Tensor, logits: Tensor, labels: Tensor, prior: Tensor, inputs: Iterable[Tensor] = ()
    ) -> dict[str, Any]:
        """The fields, from validation data under the source weights and the source's class mix.

        `inputs` are batches of some of the validation images.
        """
        device = logits.device
        features, logits, labels, prior = (
            features.float().cpu(),
            logits.float().cpu(),
            labels.cpu(),
            prior.cpu(),
        )
        with torch.enable_grad():
            temperature = float(calibrate(logits, labels, prior, "temperature").temperature)
        weights = class_weights(labels, prior)
        even = class_weights(labels, torch.ones_like(prior))
        means = [(even / even.sum()).float() @ part for part in (features, logits)]
        alignment, nearest = _alignment(features, logits, *means)
        # Each class's mean leans on the mean of all, by as much as five images.
        totals = (5 * alignment.mean()).repeat(len(prior)).index_add_(0, nearest, alignment)
        usual = (totals / (5 + nearest.bincount(minlength=len(prior)))).clamp_min(1e-12)
        quartile, rare = (alignment / usual[nearest]).quantile(torch.tensor([0.25, RARE])).tolist()
        kinds = [blank_and_static(thumbnails(x, SIDE)).float().cpu() for x in inputs if is_image(x)]
        return {
            "accuracy": float(weights[logits.argmax(1) == labels].sum() / weights.sum()),
            "count": len(labels),
            "temperature": temperature,
            "mean_features": means[0].to(device),
            "mean_logits": means[1].to(device),
            "usual": usual.to(device),
            "quartile": max(quartile, 1e-6),
            "rare": rare,
            "junk_kinds": (torch.cat([torch.zeros(2, 1), *kinds], 1).mean(1) < 0.015).to(device),
        }

    def likeness(self, features: Tensor, logits: Tensor) -> Tensor:
        """(B,): how squarely the features point at a class. On source images of any class, its mean is 1."""
        alignment, nearest = _alignment(features, logits, self.mean_features, self.mean_logits)
        return alignment / self.usual[nearest]


def _alignment(
    features: Tensor, logits: Tensor, mean_features: Tensor, mean_logits: Tensor
) -> tuple[Tensor, Tensor]:
    """The largest rise of a logit per unit that the features have moved from their mean, and its class.

    For a linear head that is a cosine with the class's weights, up to their length, and it needs no product
    with a matrix.
    """
    rise = logits - mean_logits
    most, nearest = rise.max(1)
    distance = torch.linalg.vector_norm(features - mean_features, dim=1)
    return (most - rise.mean(1)) / distance.clamp_min(1e-12), nearest
