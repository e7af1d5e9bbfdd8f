"""The keywords that every method shares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ofu.engine.examples import Data
from ofu.errors import OfuError, check_number
from ofu.nn.normalise import Channels, Normalisation


@dataclass
class Setup:
    val: Data | None = None
    train: Data | None = None
    head: str | None = None
    source_prior: Sequence[float] | Tensor | None = None
    mean: Channels | None = None
    std: Channels | None = None
    horizon: int = 1000
    seed: int = 0
    classes: Sequence[str] | None = None
    """Class names, for messages."""
    update_first: bool = False
    """Learn from a batch before predicting it."""
    check_finite: bool = True
    """Set rows with NaN or infinity aside. The check waits for the GPU; turn it off for trusted input."""

    def __post_init__(self) -> None:
        check_number("horizon", self.horizon, 1, whole=True)
        check_number("seed", self.seed, whole=True)
        if not isinstance(self.update_first, bool) or not isinstance(self.check_finite, bool):
            raise OfuError("update_first and check_finite must be true or false.")
        self.normalisation = Normalisation(self.mean, self.std)
        self.prior = None if self.source_prior is None else _marginal(self.source_prior)

    def describe(self) -> dict[str, Any]:
        """The settings that a resumed run must share, as plain values that can be passed back in."""
        return {
            "source_prior": None
            if self.prior is None
            else torch.as_tensor(self.source_prior, dtype=torch.float64).tolist(),
            "mean": self.normalisation.mean,
            "std": self.normalisation.std,
            "horizon": self.horizon,
            "seed": self.seed,
            "update_first": self.update_first,
            "classes": None if self.classes is None else [str(name) for name in self.classes],
        }


def _marginal(values: Sequence[float] | Tensor) -> Tensor:
    try:
        prior = torch.as_tensor(values, dtype=torch.float64).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise OfuError(f"source_prior must be a list of numbers, not {values!r}.") from error
    if prior.ndim != 1 or not (prior.isfinite() & (prior > 0)).all():
        raise OfuError("source_prior must hold one positive share or count for each class.")
    return prior / prior.sum()
