"""Rows with a NaN or an infinity in them: finding them, and working around them."""

import math

import torch
from torch import Tensor

from ofu.nn.network import Output


def _finite(x: Tensor) -> Tensor:
    return x.isfinite().flatten(1).all(1)


def finite_rows(x: Tensor) -> Tensor | None:
    """A mask of the finite rows, or None if that is all of them. It waits for the device."""
    if not x.is_floating_point() or math.isfinite(x.sum().item()):
        return None
    usable = _finite(x)
    return None if usable.all() else usable


def spread(rows: Tensor, usable: Tensor) -> Tensor:
    """Put `rows` at the usable positions, and NaN at the others."""
    full = rows.new_full((len(usable), rows.shape[1]), torch.nan)
    full[usable] = rows
    return full


def _stand_in(x: Tensor, usable: Tensor) -> Tensor:
    """Each unusable row becomes a copy of the first usable one. If there is none, bad values become 0."""
    rows = torch.where(usable, torch.arange(len(x), device=x.device), usable.byte().argmax())
    return x.index_select(0, rows).nan_to_num(0, 0, 0)


class Mask:
    """Keeps bad rows out of a step without waiting for the device, and so without changing the batch's size."""

    def __init__(self, x: Tensor) -> None:
        self.usable = _finite(x)
        self.inputs = _stand_in(x, self.usable)

    def output(self, output: Output) -> Output:
        finite = _finite(output.logits)
        self.usable = self.usable & finite
        with torch.enable_grad():  # An adapter may need the graph that the output carries.
            return Output(*(_stand_in(part, finite) for part in output))

    def __call__(self, rows: Tensor) -> Tensor:
        return rows.where(self.usable[:, None], torch.nan)
