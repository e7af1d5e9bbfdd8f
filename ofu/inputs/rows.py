"""Rows with a NaN or an infinity in them: finding them, and working around them."""

import torch
from torch import Tensor

from ofu.nn.network import Output

LARGEST_PIXEL = 2.0**60
"""Larger values, such as the fill values 1e20 and −3.4e38 of raster files, make a variance infinite."""


def _bound(x: Tensor) -> float:
    return min(torch.finfo(x.dtype).max, LARGEST_PIXEL if x.ndim > 2 else torch.finfo(torch.float32).max)


def _finite(x: Tensor) -> Tensor:
    return (x.abs() <= _bound(x) if x.is_floating_point() else x.isfinite()).flatten(1).all(1)


def finite_rows(x: Tensor) -> Tensor | None:
    """A mask of the finite rows, or None if that is all of them. It waits for the device."""
    if not x.is_floating_point() or not x.numel():
        return None
    (least, most), bound = x.aminmax(), _bound(x)
    return None if least.item() >= -bound and most.item() <= bound else _finite(x)


def spread(rows: Tensor, usable: Tensor) -> Tensor:
    """Put `rows` at the usable positions, and NaN at the others."""
    full = rows.new_full((len(usable), rows.shape[1]), torch.nan)
    full[usable] = rows
    return full


def zero_bad_values(x: Tensor, keep_masks: bool = False) -> Tensor:
    """With 0 for each bad value. With `keep_masks`, a −∞ beside finite values is no bad value."""
    if not x.is_floating_point():
        return x
    good = x.abs() <= _bound(x)
    return x.where(good | (x.isneginf() & good.any(1, keepdim=True)) if keep_masks else good, 0)


def _stand_in(x: Tensor, usable: Tensor) -> Tensor:
    """Each unusable row becomes a copy of the first usable one. If there is none, bad values become 0."""
    rows = torch.where(usable, torch.arange(len(x), device=x.device), usable.byte().argmax())
    return zero_bad_values(x.index_select(0, rows))


class Mask:
    """Keeps bad rows out of a step without waiting for the device, and so at the batch's own size."""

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
