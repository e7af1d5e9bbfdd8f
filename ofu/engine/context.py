"""What an adapter may use: the network, the source data, the clock and its fellow adapters."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ofu.engine.adapter import Adapter
from ofu.engine.precision import Precision
from ofu.errors import OfuError, OfuWarning
from ofu.inputs.setup import Setup
from ofu.inputs.source import Embedded, Source
from ofu.nn.network import Network, Output, as_input
from ofu.nn.state import copied, weights_of
from ofu.seeding import generator

A = TypeVar("A", bound=Adapter)


class Context:
    def __init__(
        self,
        network: Network,
        classes: int,
        adapters: Sequence[Adapter],
        setup: Setup,
        source: Source,
        precision: Precision,
        weights_digest: str,
    ) -> None:
        self.network, self.classes, self.adapters = network, classes, adapters
        self.setup, self.source, self.precision = setup, source, precision
        self.weights_digest = weights_digest
        self.device, self.normalisation, self.horizon = precision.device, setup.normalisation, setup.horizon
        self.clock = 0
        """Batches learnt from before the current one."""
        self._doubted = False

    def find(self, kind: type[A]) -> A | None:
        return next((adapter for adapter in self.adapters if isinstance(adapter, kind)), None)

    def draw(self, *purpose: str | int) -> torch.Generator:
        """A CPU generator that depends only on the seed, the purpose and the clock."""
        return generator(self.setup.seed, *purpose, self.clock)

    def run(self, x: Tensor, network: Network | None = None) -> Output:
        """A forward pass at the chosen precision, with float32 results."""
        network = network or self.network
        with self.precision.autocast():
            features, logits = network(as_input(x, network.model).clone())  # It may work in place.
        return Output(features.float(), logits.float())

    def infer(self, x: Tensor) -> Output:
        """`run`, a little faster, for a network that is never trained."""
        with torch.inference_mode():
            features, logits = self.run(x)
        return Output(features.clone(), logits.clone())

    def descend(self, optimiser: Optimizer, loss: Tensor) -> None:
        self.precision.descend(optimiser, loss)

    def batches(
        self, part: str, index: Tensor | None = None, size: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels of "val", "train" or "source" (train if given, else val), on the device."""
        return self.source.batches(part, self.device, index, size)

    def sample(self, part: str, count: int) -> Tensor:
        """Up to `count` random positions in a part."""
        return torch.randperm(len(self.source.examples(part)), generator=self.draw("sample", part))[:count]

    @torch.no_grad()
    def embed(self, part: str, index: Tensor | None = None) -> Embedded:
        """Source data through the network as it is now."""
        pieces = [(*self.run(x), y) for x, y in self.batches(part, index)]
        return Embedded(*(torch.cat(column) for column in zip(*pieces, strict=True)))

    def remember(self, name: str, compute: Callable[[], Any], keep: bool = True) -> Any:
        """Compute a statistic of the source data under the source weights once. Call it from `start`.

        It survives `reset` and is cached on disk by adapt.py, so `name` must spell out any option that it
        depends on. With `keep` it also travels in the saved state, which then resumes without the data.
        The value is tensors and numbers in dicts and lists (tuples come back as lists); do not modify it.
        """
        scope = (self.weights_digest, self.network.head_name, self.precision.name, self.setup.describe())
        return self.source.remember(name, compute, self.device, keep, repr(scope))

    def held_out(self, part: str = "val") -> Embedded:
        """A part under the source weights, checked to cover every class. Call it from `start`."""
        embedded = Embedded(*self.remember(f"embedded {part}", lambda: self.embed(part), keep=False))
        labels = embedded.labels
        if labels.min() < 0 or labels.max() >= self.classes:
            found = f"{int(labels.min())} to {int(labels.max())}"
            raise OfuError(
                f"{part} has labels from {found}, but the model's classes are 0 to {self.classes - 1}."
            )
        if len(missing := (labels.bincount(minlength=self.classes) == 0).nonzero()):
            raise OfuError(
                f"{part} has no example of class {self.name_classes(missing)}. It needs some of each."
            )
        if len(broken := (~embedded.logits.isfinite()).any(1).nonzero()):
            raise OfuError(
                f"The model's output is NaN or infinite on example {int(broken[0])} of {part}. "
                "If it is the logarithm of a zero, clamp the probabilities first."
            )
        self._doubt(embedded, part)
        return embedded

    def _doubt(self, embedded: Embedded, part: str) -> None:
        """A model that does little better than chance has most likely been set up wrongly."""
        accuracy = float((embedded.logits.argmax(1) == embedded.labels).float().mean())
        if accuracy <= min(0.5, max(0.05, 3 / self.classes)) and not self._doubted:
            self._doubted = True
            message = f"The model errs {1 - accuracy:.0%} on {part}."
            advice = "Check the order of the classes, and the inputs' mean, std and size."
            warnings.warn(f"{message} {advice}", OfuWarning, stacklevel=3)

    def name_classes(self, index: Tensor) -> str:
        names = self.setup.classes
        chosen = [repr(str(names[k])) if names is not None else str(k) for k in index.flatten().tolist()]
        return ", ".join(chosen[:10]) + (f" and {len(chosen) - 10} more" if len(chosen) > 10 else "")

    @cached_property
    def source_prior(self) -> Tensor:
        """q0, in float64: as given; else the marginal of `val` for a method that uses it; else uniform."""
        if self.setup.prior is not None:
            return self.setup.prior.to(self.device)
        if not any("val" in adapter.needs for adapter in self.adapters):
            return torch.full((self.classes,), 1 / self.classes, dtype=torch.float64, device=self.device)
        counts = self.remember("val counts", lambda: self.held_out().labels.bincount())
        return counts.double() / counts.sum()

    def snapshot(self, adapters: Sequence[Adapter]) -> dict[str, Any]:
        """The network's weights and these adapters' states, for `restore`."""
        return {"weights": copied(weights_of(self.network.model)), "states": [a.state() for a in adapters]}

    def restore(self, snapshot: dict[str, Any], adapters: Sequence[Adapter]) -> None:
        self.network.model.load_state_dict(snapshot["weights"], strict=False)
        for adapter, state in zip(adapters, snapshot["states"], strict=True):
            adapter.load_state(state)
