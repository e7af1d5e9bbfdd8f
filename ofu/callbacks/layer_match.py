"""The part of prior-matched normalisation that works inside the network, on each layer's channels."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ofu.engine.context import Context
from ofu.maths.moments import ByClass, Tally, batch_moments, image_moments, match
from ofu.nn.modes import batch_norms

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def find_sites(model: nn.Module) -> list[str]:
    """The BatchNorm layers, whose inputs are corrected; failing any, the convolutions, whose outputs are."""
    layers = set(batch_norms(model)) or {m for m in model.modules() if isinstance(m, Convolution)}
    return [name for name, module in model.named_modules() if module in layers]


@contextmanager
def _tapped(model: nn.Module, names: list[str], tap: Callable[[int, Tensor], Tensor]) -> Iterator[None]:
    """Pass each site's activations through `tap`, with the site's position in `names`."""

    def before(site: int, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return tap(site, inputs[0]), *inputs[1:]

    def after(site: int, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return tap(site, output)

    with ExitStack() as hooks:
        for site, name in enumerate(names):
            layer = model.get_submodule(name)
            if isinstance(layer, Convolution):
                hooks.enter_context(layer.register_forward_hook(partial(after, site)))
            else:
                hooks.enter_context(layer.register_forward_pre_hook(partial(before, site)))
        yield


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

    if not (names := find_sites(model)):
        return None
    x, _ = next(context.batches("val", index[:: max(1, len(index) // 16)], size=16))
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
    """Maps the stream's moments at each site onto those that source images of the same class mix have."""

    def __init__(self, source: dict[str, Any]) -> None:
        self.names, self.centres = source["names"], source["centres"]
        self.moments = ByClass(*source["moments"])
        self.widths = [len(centre) for centre in self.centres]
        second = self.moments.means.mean(0).view(2, -1)[1].split(self.widths)
        self.floor = torch.cat([(1e-4 * part.mean() + 1e-12).expand_as(part) for part in second])

    def _targets(self, mix: Tensor, sampling: Tensor, doubt: float) -> list[tuple[Tensor, ...]]:
        """For each site, the last three arguments of `match`."""
        least = torch.stack([self.floor, self.floor.square()]) * 1e-2
        noise = self.moments.noise(sampling, doubt).view(2, -1) + least
        # A short window's variance lacks that of its own mean.
        floor = self.floor + self.moments.within[: len(self.floor)] * sampling
        parts = (mix @ self.moments.means).view(2, -1), noise, floor
        return list(zip(*(part.split(self.widths, -1) for part in parts), strict=True))

    def _affine(self, site: int, found: Tensor, target: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        gain, offset = match(found, *target)
        return gain, torch.addcmul(offset, self.centres[site], 1 - gain)

    @contextmanager
    def applied(
        self, model: nn.Module, window: Tensor, weight: float, mix: Tensor, sampling: Tensor, doubt: float
    ) -> Iterator[list[Tensor]]:
        """Correct one forward pass. It yields each site's part of `window`, with the batch given `weight`."""
        targets, before = self._targets(mix, sampling, doubt), window.split(self.widths, 1)
        after = list(before)

        def tap(site: int, z: Tensor) -> Tensor:
            after[site] = before[site].lerp(batch_moments(z, self.centres[site]), weight)
            gain, offset = self._affine(site, after[site], targets[site])
            shape = (-1,) + (1,) * (z.ndim - 2)
            return torch.addcmul(offset.view(shape), z, gain.view(shape)).to(z.dtype)

        with _tapped(model, self.names, tap):
            yield after

    def fold(self, model: nn.Module, window: Tensor, mix: Tensor, sampling: Tensor, doubt: float) -> None:
        """Write the correction into the running statistics, or into the convolutions."""
        targets = self._targets(mix, sampling, doubt)
        for site, found in enumerate(window.split(self.widths, 1)):
            gain, offset = self._affine(site, found, targets[site])
            layer: Any = model.get_submodule(self.names[site])
            if isinstance(layer, Convolution):
                layer.weight.mul_(gain.view(-1, *[1] * (layer.weight.ndim - 1)))
                assert layer.bias is not None
                layer.bias.copy_(layer.bias * gain + offset)
            else:
                layer.running_mean.copy_((layer.running_mean - offset) / gain)
                layer.running_var.copy_((layer.running_var + layer.eps) / gain.square() - layer.eps)

    def foldable(self, model: nn.Module) -> bool:
        layers = map(model.get_submodule, self.names)
        return not any(isinstance(layer, Convolution) and layer.bias is None for layer in layers)
