"""The part of prior-matched normalisation that works inside the network, on each layer's channels."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ofu.engine.context import Context
from ofu.errors import NotNow
from ofu.methods.auto.moments import Belief, ByClass, Tally, batch_moments, image_moments, match
from ofu.nn.modes import batch_norms
from ofu.nn.network import Network

Weighted = nn.Conv1d | nn.Conv2d | nn.Conv3d | nn.Linear
Tap = Callable[[int, Tensor], Tensor]


def find_sites(network: Network) -> list[str]:
    """The BatchNorm layers, corrected at their inputs; or else the layers with weights, at their outputs."""
    modules = dict(network.model.named_modules())
    if norms := set(batch_norms(network.model)):
        return [name for name, module in modules.items() if module in norms]
    return [name for name, m in modules.items() if isinstance(m, Weighted) and name != network.head_name]


@contextmanager
def _tapped(model: nn.Module, names: list[str], tap: Tap) -> Iterator[None]:
    """Pass each site's activations, channels second, through `tap` with the site's position in `names`."""

    def before(site: int, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tap(site, inputs[0]), *inputs[1:]

    def after(site: int, layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        if isinstance(layer, nn.Linear):
            rows = output.reshape(len(output), -1, output.shape[-1])
            return tap(site, rows.mT).mT.reshape(output.shape)
        return tap(site, output)

    with ExitStack() as hooks:
        for site, name in enumerate(names):
            layer = model.get_submodule(name)
            if isinstance(layer, Weighted):
                hooks.enter_context(layer.register_forward_hook(partial(after, site)))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(partial(before, site)))
        yield


def _mapped(z: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
    shape = (-1,) + (1,) * (z.ndim - 2)
    return torch.addcmul(offset.view(shape), z, gain.view(shape)).to(z.dtype)


def study_layers(context: Context, index: Tensor) -> dict[str, Any] | None:
    """What a `LayerMatch` needs to know about these examples of `val`; None if the model has no site."""
    model = context.network.model

    def survey(x: Tensor, names: list[str], take: Callable[[int, Tensor], Any]) -> list[list[Any]]:
        calls: list[list[Any]] = [[] for _ in names]

        def tap(site: int, z: Tensor) -> Tensor:
            calls[site].append(take(site, z))
            return z

        with _tapped(model, names, tap):
            context.run(x)
        return calls

    if not (names := find_sites(context.network)):
        return None
    x, _ = next(context.batches("val", index[:: max(1, len(index) // 13)], size=13))
    calls = survey(x, names, lambda _, z: (len(z), z.float().transpose(0, 1).flatten(1).mean(1)))
    # A layer that is shared, unused, or fed something other than one row an image has no moments by class.
    usable = {n: call[0][1] for n, call in zip(names, calls, strict=True) if [c[0] for c in call] == [len(x)]}
    if not usable:
        return None
    names, centres, tally = list(usable), list(usable.values()), Tally(context.classes)
    for x, y in context.batches("val", index):
        calls = survey(x, names, lambda site, z: image_moments(z, centres[site]))
        tally.add(torch.cat([call[0] for call in calls], 2).flatten(1), y)
    return {"names": names, "centres": centres, "moments": tally.result()}


class LayerMatch:
    """Maps the stream's moments at each site onto those that source images of the same class mix have.

    Moments, and the (gain, offset) of a correction, are (2, C) with all the sites' channels side by side.
    """

    def __init__(self, source: dict[str, Any]) -> None:
        self.names, self.centres = source["names"], source["centres"]
        self.moments = ByClass(*source["moments"])
        self.widths = [len(centre) for centre in self.centres]
        second = self.moments.means.mean(0).view(2, -1)[1].split(self.widths)
        self.floor = torch.cat([(1e-4 * part.mean() + 1e-12).expand_as(part) for part in second])

    def _targets(self, belief: Belief) -> list[tuple[Tensor, ...]]:
        """For each site, the last three arguments of `match`."""
        least = torch.stack([self.floor, self.floor.square()]) * 1e-2
        noise = self.moments.noise(belief).view(2, -1) + least
        # A short window's variance lacks that of its own mean.
        floor = self.floor + self.moments.within[: len(self.floor)] * belief.sampling
        parts = (belief.mix @ self.moments.means).view(2, -1), noise, floor
        return list(zip(*(part.split(self.widths, -1) for part in parts), strict=True))

    @contextmanager
    def measuring(
        self, model: nn.Module, window: Tensor, weight: float, belief: Belief
    ) -> Iterator[list[Tensor]]:
        """Add one forward pass to the moments `window` with this weight, correcting each site as it goes.

        It yields a list that the pass fills with each site's (4, C): the new moments, and the correction.
        """
        targets, before = self._targets(belief), window.split(self.widths, 1)
        after = [torch.cat([part, torch.ones_like(part[:1]), torch.zeros_like(part[:1])]) for part in before]

        def tap(site: int, z: Tensor) -> Tensor:
            found = before[site].lerp(batch_moments(z.detach(), self.centres[site]), weight)
            gain, offset = match(found, *targets[site])
            offset = torch.addcmul(offset, self.centres[site], 1 - gain)
            after[site] = torch.stack([*found, gain, offset])
            return _mapped(z, gain, offset)

        with _tapped(model, self.names, tap):
            yield after

    def applied(self, model: nn.Module, correction: Tensor) -> AbstractContextManager[None]:
        gains, offsets = (row.split(self.widths) for row in correction)
        return _tapped(model, self.names, lambda site, z: _mapped(z, gains[site], offsets[site]))

    def fold(self, model: nn.Module, correction: Tensor) -> None:
        """Write the correction into the running statistics, or into the weights."""
        for name, (gain, offset) in zip(self.names, correction.split(self.widths, 1), strict=True):
            layer: Any = model.get_submodule(name)
            if not isinstance(layer, Weighted):
                layer.running_mean.copy_((layer.running_mean - offset) / gain)
                layer.running_var.copy_((layer.running_var + layer.eps) / gain.square() - layer.eps)
                continue
            if not isinstance(dict(layer.named_parameters(recurse=False)).get("weight"), Tensor):
                raise NotNow(f"Cannot export: the weight of {name!r} is computed, so it cannot be corrected.")
            if layer.bias is None:
                raise NotNow(
                    f"Cannot export: the images have shifted, and {name!r} has no bias to correct them."
                )
            layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.ndim - 1)))
            layer.bias.copy_(layer.bias * gain + offset)
