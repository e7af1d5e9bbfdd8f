"""Reaching the activations inside a network, for one pass and one thread, without editing it at each call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ofu.nn.modes import batch_norms
from ofu.nn.network import Network

Weighted = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear
Tap = Callable[[int, Tensor], Tensor]
"""It takes a site's number and its activations, channels second, and gives those that go on."""


class _Pass(NamedTuple):
    tap: Tap
    statistics: Sequence[tuple[Tensor, Tensor]]


_current: ContextVar[_Pass | None] = ContextVar("tapped pass", default=None)


def find_sites(network: Network) -> list[str]:
    """The BatchNorm layers, tapped at their inputs; or else the layers with weights, at their outputs."""
    modules = dict(network.model.named_modules())
    if norms := set(batch_norms(network.model)):
        return [name for name, module in modules.items() if module in norms]
    return [name for name, m in modules.items() if isinstance(m, Weighted) and name != network.head_name]


def _no_fused_path(*_: Any) -> None:
    """torch's transformer layers skip their linear layers' `forward`, unless one of them has a hook."""


def install_taps(model: nn.Module, names: list[str], undo: ExitStack) -> None:
    """Until `undo`, these layers obey `tapped`. Outside that block they work as ever."""
    for site, name in enumerate(names):
        layer = model.get_submodule(name)
        own = vars(layer)
        if isinstance(layer, nn.Linear):
            undo.enter_context(layer.register_forward_pre_hook(_no_fused_path))
        if "forward" in own:
            undo.callback(own.update, forward=own["forward"])
        else:
            undo.callback(own.pop, "forward", None)
        own["forward"] = partial(_forward, layer, site, layer.forward, "forward" not in own)


@contextmanager
def tapped(tap: Tap, statistics: Sequence[tuple[Tensor, Tensor]] = ()) -> Iterator[None]:
    """Pass this thread's activations through `tap`.

    If `statistics` gives each BatchNorm a mean and a variance (with its epsilon) that have the same effect
    as the tap, it normalises with those instead, at no extra cost.
    """
    token = _current.set(_Pass(tap, statistics))
    try:
        yield
    finally:
        _current.reset(token)


def _forward(
    layer: nn.Module, site: int, forward: Callable[..., Tensor], plain: bool, *inputs: Any, **keywords: Any
) -> Tensor:
    if (current := _current.get()) is None:
        return forward(*inputs, **keywords)
    if isinstance(layer, Weighted):
        output = forward(*inputs, **keywords)
        if not isinstance(layer, nn.Linear):
            return current.tap(site, output)
        rows = output.reshape(len(output), -1, output.shape[-1])
        return current.tap(site, rows.mT).mT.reshape(output.shape)
    if current.statistics and plain and not layer.training:
        # A stand-in of the same class keeps whatever a subclass adds, such as an activation.
        mean, variance = current.statistics[site]
        stand_in = object.__new__(type(layer))
        vars(stand_in).update(vars(layer), running_mean=mean, running_var=variance, eps=1e-30)
        return type(layer).forward(stand_in, *inputs, **keywords)
    return forward(current.tap(site, inputs[0]), *inputs[1:], **keywords)
