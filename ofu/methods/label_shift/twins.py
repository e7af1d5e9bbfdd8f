"""Naming the classes that a model cannot tell apart."""

import warnings

import torch
from torch import Tensor

from ofu.engine.context import Context
from ofu.errors import OfuWarning
from ofu.maths.bbse import LEAST_SINGULAR_VALUE
from ofu.maths.calibration import Calibration


def warn_of(context: Context, classes: Tensor) -> None:
    if len(classes):
        message = (
            f"The model cannot tell the classes {context.name_classes(classes)} apart, so shifts among them "
            "are not corrected."
        )
        warnings.warn(message, OfuWarning, stacklevel=3)


def twins_in(context: Context, calibration: Calibration) -> Tensor:
    """The classes whose mean prediction on `val` is that of the class they are most often taken for.

    It is for methods that invert no confusion matrix, and so learn nothing of where that is blind.
    """

    def find() -> Tensor:
        val = context.held_out()
        # Only the classes that val has get a row, so the table is no larger than the logits.
        present, labels = val.labels.unique(return_inverse=True)
        probabilities = calibration(val.logits).softmax(1)
        means = probabilities.new_zeros(len(present), context.classes).index_add_(0, labels, probabilities)
        means /= labels.bincount()[:, None]
        rivals = means[:, present].fill_diagonal_(-1).argmax(1)
        alike = (means - means[rivals]).norm(dim=1) < LEAST_SINGULAR_VALUE * 2**0.5
        alike &= len(present) > 1
        return torch.cat([present[alike], present[rivals[alike]]]).unique()

    return context.remember("twins", find)
