"""Checks on a model and on each batch, made before any state changes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ofu.engine.setup import Setup
from ofu.errors import OfuError
from ofu.limits import MAX_BATCH, MAX_CLASSES, MAX_SIDE, check_limit
from ofu.nn.modes import modes_restored
from ofu.nn.network import Network, as_input, find_head


def check_batch(x: Tensor, dimensions: int | None) -> None:
    if x.ndim < 2 or (dimensions is not None and x.ndim != dimensions):
        raise OfuError(
            f"Expected a batch with {dimensions or 'at least 2'} dimensions, not the shape {tuple(x.shape)}. "
            "For one image, pass x[None]."
        )
    check_limit("The batch size", len(x), MAX_BATCH)
    if x.ndim > 2:
        check_limit("The image side", max(x.shape[-2:]), MAX_SIDE)


def finite_rows(x: Tensor) -> Tensor | None:
    """A mask of the rows with no NaN or infinity, or None if that is all of them."""
    if not x.is_floating_point() or x.sum().isfinite():
        return None
    usable = x.isfinite().flatten(1).all(1)
    return None if usable.all() else usable


def spread(rows: Tensor, usable: Tensor) -> Tensor:
    """Put `rows` at the usable positions, and NaN at the others."""
    full = rows.new_full((len(usable), rows.shape[1]), torch.nan)
    full[usable] = rows
    return full


@contextmanager
def explained(x: Tensor) -> Iterator[None]:
    """Report a model's failure on `x` as the user's mistake that it nearly always is."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, AssertionError) as error:
        reason = (str(error).splitlines() or [type(error).__name__])[0]
        raise OfuError(
            f"The model cannot take a {x.dtype} batch of shape {tuple(x.shape)}: {reason}"
        ) from error


def inspect_model(model: nn.Module, sample: Tensor, setup: Setup) -> tuple[str | None, int, int]:
    """The head's name, the number of classes, and the number of dimensions of a batch."""
    check_batch(sample, None)
    x = sample[:2].nan_to_num(0, 0, 0) if len(sample) else sample.new_zeros(2, *sample.shape[1:])
    x = as_input(x, model)
    with modes_restored(model), explained(sample):
        head = find_head(model.eval(), x, setup.head)
        classes = Network(model, head)(x).logits.shape[1]
    check_limit("The number of classes", classes, MAX_CLASSES)
    if classes < 2:
        raise OfuError("The model gives one score. For a binary logit z, give two: (0, z).")
    for name, values in (("source_prior", setup.prior), ("classes", setup.classes)):
        if values is not None and len(values) != classes:
            raise OfuError(f"{name} has {len(values)} entries, but the model has {classes} outputs.")
    if x.ndim == 4:
        setup.normalisation.check(x.shape[1])
    return head, classes, x.ndim
