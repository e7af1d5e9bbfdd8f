"""Checks on a model and on each batch, made before any state changes."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ofu.errors import OfuError, OfuWarning, first_line
from ofu.inputs.rows import tamed
from ofu.inputs.setup import Setup
from ofu.limits import MAX_BATCH, MAX_BATCH_VALUES, MAX_CLASSES, MAX_SIDE, check_limit
from ofu.nn.modes import modes_restored
from ofu.nn.network import Network, alike, as_input, find_head


class ModelFailed(OfuError):
    """The model raised an error of its own on a batch."""


class Survey(NamedTuple):
    """What a trial pass shows of a model."""

    head: str | None
    classes: int
    dimensions: int
    """Of a batch."""
    entries: Sequence[str] = ()
    """The modules that take the model's input and return its logits, both untouched."""
    channels_last: bool = False


def check_batch(x: Tensor, dimensions: int | None) -> None:
    if x.ndim < 2 or (dimensions is not None and x.ndim != dimensions):
        raise OfuError(
            f"Expected a batch with {dimensions or 'at least 2'} dimensions, not the shape {tuple(x.shape)}. "
            "For one image, pass x[None]; for a list of them, torch.stack(x)."
        )
    check_limit("The batch size", len(x), MAX_BATCH)
    if x.ndim > 2:
        check_limit("The image side", max(x.shape[-2:]), MAX_SIDE)
    check_limit("The number of values in a batch", x.numel(), MAX_BATCH_VALUES)


def check_trainable(model: nn.Module) -> None:
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        message = (
            "The model's weights have 16 bits, which round small updates away. Use bf16-mixed or 16-mixed."
        )
        warnings.warn(message, OfuWarning, stacklevel=2)


@contextmanager
def explained(x: Tensor, origin: str = "") -> Iterator[None]:
    """Report a model's failure on `x` as the user's mistake that it nearly always is."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise ModelFailed(
            f"The model cannot take a {x.dtype} batch of shape {tuple(x.shape)}{origin}: {first_line(error)}"
        ) from error


def survey(model: nn.Module, sample: Tensor, setup: Setup, channels_last: bool, origin: str = "") -> Survey:
    """Try the model on two rows of `sample`, leaving it as it was."""
    x = tamed(sample[:2]) if len(sample) else sample.new_zeros(2, *sample.shape[1:])
    x = as_input(x, model)
    with modes_restored(model), explained(sample, origin):
        network = Network(model, find_head(model.eval(), x.clone(), setup.head))
        logits, entries = _trace(network, x)
        channels_last = channels_last and x.ndim == 4 and _works_channels_last(network, x, logits)
    classes = logits.shape[1]
    check_limit("The number of classes", classes, MAX_CLASSES)
    if classes < 2:
        raise OfuError("The model gives one score. For a binary logit z, give two: (0, z).")
    for name, values in (("source_prior", setup.prior), ("classes", setup.classes)):
        if values is not None and len(values) != classes:
            raise OfuError(f"{name} has {len(values)} entries, but the model has {classes} outputs.")
    if x.ndim == 4:
        setup.normalisation.check(x.shape[1])
    if network.head_name is None and logits.min() >= 0 and (logits.sum(1) - 1).abs().max() < 1e-3:
        message = "The model's scores look like probabilities. Give logits: p.clamp_min(1e-12).log() will do."
        warnings.warn(message, OfuWarning, stacklevel=2)
    return Survey(network.head_name, classes, x.ndim, entries, channels_last)


def _trace(network: Network, x: Tensor) -> tuple[Tensor, list[str]]:
    """The logits, and the `entries` of a `Survey`."""
    path = (network.head_name or "").split(".")
    given, returned = x.clone(), {}

    def note(name: str, _: nn.Module, arguments: tuple[Any, ...], keywords: Any, result: Any) -> None:
        if len(arguments) == 1 and arguments[0] is given and not keywords and isinstance(result, Tensor):
            returned[name] = result, result.clone()

    with ExitStack() as hooks:
        for name in (".".join(path[:depth]) for depth in range(len(path))):
            module = network.model.get_submodule(name)
            hooks.enter_context(
                module.register_forward_hook(partial(note, name), prepend=True, with_kwargs=True)
            )
        logits = network(given).logits
    entries = [name for name, (result, then) in returned.items() if result is logits and alike(then, logits)]
    # If the model changes its input in place, an inner module may get it changed.
    return logits, [name for name in entries if not name or torch.equal(given, x)]


def _works_channels_last(network: Network, x: Tensor, logits: Tensor) -> bool:
    """A model that calls view() on its activations does not, nor does one with 3-D convolutions."""
    trial = network.copy()
    try:
        to_layout(trial.model, torch.channels_last)
        return alike(trial(x.clone(memory_format=torch.channels_last)).logits, logits, 0.02)
    except RuntimeError:
        return False


def to_layout(model: nn.Module, layout: torch.memory_format) -> None:
    model.to(memory_format=layout)
