"""What an adapter may use: the network, the source data, the clock and its fellow adapters."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from ofu.core.monitor import Monitor
from ofu.engine.pool import Pool
from ofu.engine.precision import Precision
from ofu.engine.shared import SharedModel
from ofu.engine.weights import Weights
from ofu.errors import OfuError, OfuWarning
from ofu.inputs.source import Embedded
from ofu.limits import MAX_VAL_SCORES, check_limit
from ofu.nn.foreign import Foreign
from ofu.nn.network import Network, Output, alike
from ofu.seeding import generator

A = TypeVar("A")
Study = Callable[[Tensor, Tensor], Output]
"""It gives the network's output on inputs, and may gather statistics by their labels on the way."""


class Context:
    """One stream's view of the shared model.

    `network` is the stream's own tree of modules, so hooks and modes set there touch no other stream.
    """

    monitor: Monitor
    """The stream's memory and its labels. It is made once the adapters have started."""

    def __init__(
        self, shared: SharedModel, weights: Weights, adapters: Sequence[Any], precision: Precision, pool: Pool
    ) -> None:
        self.shared, self.weights, self.adapters = shared, weights, adapters
        self.setup, self.source, self.precision, self.pool = shared.setup, shared.source, precision, pool
        self.network, self.classes = shared.survey.network(weights.model), shared.survey.classes
        self.weights_digest, self.device = shared.digest, precision.device
        self.normalisation, self.horizon = self.setup.normalisation, self.setup.horizon
        self.clock = 0
        """Batches learnt from before the current one."""
        self.fitted_rows, self.hands_back = 0, False
        """What adapters ask of the monitor as they start: see `ofu.core.settings.Settings`."""

    def find(self, kind: type[A]) -> A | None:
        return next((adapter for adapter in self.adapters if isinstance(adapter, kind)), None)

    def draw(self, *purpose: str | int) -> torch.Generator:
        """A CPU generator that depends only on the seed, the purpose and the clock."""
        return generator(self.setup.seed, *purpose, self.clock)

    def run(self, x: Tensor, network: Network | None = None) -> Output:
        """A forward pass at the chosen precision, with float32 results."""
        return self.shared.run(x, network or self.network)

    def infer(self, x: Tensor, network: Network | None = None) -> Output:
        """`run`, a little faster, for a network that is never trained."""
        if isinstance(self.network.model, Foreign):  # Outside PyTorch, inference mode only costs time.
            return self.run(x, network)
        with torch.inference_mode():
            features, logits = self.run(x, network)
        return Output(features.clone(), logits.clone())

    def frozen(self, x: Tensor) -> Output:
        """The source model's output, whatever this stream has changed."""
        return self.infer(x, self.shared.network)

    def source_network(self) -> Network:
        """A frozen reference with hooks and modes of its own. Its weights are shared: never change them."""
        return self.shared.network.sharing_copy()

    def descend(self, optimiser: Optimizer, loss: Tensor) -> None:
        """Take one step on `loss`, unless its gradient overflows."""
        parameters = [p for group in optimiser.param_groups for p in group["params"]]
        gradients = self.precision.backward(optimiser, parameters, loss)
        self.pool.average(gradients)
        self.weights.own(parameters)
        self.precision.step(optimiser, gradients)

    def batches(
        self, part: str, index: Tensor | None = None, size: int | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Inputs and labels of "val", "train" or "source" (train if given, else val), on the device."""
        return self.source.batches(part, self.device, index, size)

    def sample(self, part: str, count: int) -> Tensor:
        """Up to `count` random positions in a part."""
        return torch.randperm(len(self.source.examples(part)), generator=self.draw("sample", part))[:count]

    @torch.no_grad()
    def embed(self, part: str, index: Tensor | None = None, run: Study | None = None) -> Embedded:
        """Source data through the network as it is now, or through `run`."""
        pieces = [(*(run(x, y) if run else self.run(x)), y) for x, y in self.batches(part, index)]
        return Embedded(*(torch.cat(column) for column in zip(*pieces, strict=True)))

    def remember(self, name: str, compute: Callable[[], Any], keep: bool = True) -> Any:
        """Compute a statistic of the source data under the source weights once. Call it from `start`.

        It survives `reset`, is shared by all the model's streams, and is cached on disk by adapt.py, so
        `name` must spell out any option that it depends on. With `keep` it also travels in the saved state,
        which then resumes without the data. The value is tensors and numbers in dicts and lists (tuples come
        back as lists); do not modify it.
        """
        scope = (self.weights_digest, self.network.head_name, self.precision.name, self.setup.describe())
        with self.shared.lock:
            return self.source.remember(name, compute, self.device, keep, repr(scope))

    def can_remember(self, name: str, part: str = "val") -> bool:
        """Whether a statistic is at hand, or can be computed. An old state without `val` lacks some."""
        return name in self.source.kept or self.source.has(part)

    def held_out(self, part: str = "val", run: Study | None = None) -> Embedded:
        """A part under the source weights, checked. Call it from `start`. It may lack some classes.

        The first call makes the pass, through `run` if that is given.
        """
        if part == "val":
            self.check_val_size()
        embedded = Embedded(*self.remember(f"embedded {part}", lambda: self.embed(part, run=run), keep=False))
        if part not in self.shared.checked:
            self._check_held_out(embedded, part)
            self.shared.checked.add(part)
        return embedded

    def check_val_size(self) -> None:
        if self.source.has("val"):
            scores = len(self.source.examples("val")) * self.classes
            check_limit("The number of examples in val times the number of classes", scores, MAX_VAL_SCORES)

    def _check_held_out(self, embedded: Embedded, part: str) -> None:
        labels = embedded.labels
        if labels.min() < 0 or labels.max() >= self.classes:
            found = f"{int(labels.min())} to {int(labels.max())}"
            raise OfuError(
                f"{part} has labels from {found}, but the model's classes are 0 to {self.classes - 1}."
            )
        least, most = embedded.logits.aminmax(dim=1)
        if len(broken := (~(least.isfinite() & most.isfinite())).nonzero()):
            raise OfuError(
                f"The model's output is NaN or infinite on example {int(broken[0])} of {part}. "
                "If it is the logarithm of a zero, clamp the probabilities first."
            )
        in_unit_range = self.network.head_name is None and least.min() >= 0 and most.max() <= 1
        if in_unit_range and not alike(embedded.logits.sum(1), torch.ones_like(most), 1e-3):
            message = (
                f"All the scores on {part} lie in [0, 1], as a sigmoid's do. Give logits: p.logit(1e-7)."
            )
            warnings.warn(message, OfuWarning, stacklevel=3)
        # A model that does little better than chance has most likely been set up wrongly.
        accuracy = float((embedded.logits.argmax(1) == labels).float().mean())
        if accuracy <= min(0.5, max(0.05, 3 / self.classes)) and not self.shared.checked:
            message = f"The model errs {1 - accuracy:.0%} on {part}."
            advice = (
                "Check the order of the classes, and the inputs' mean, std and size, or train it for longer."
            )
            warnings.warn(f"{message} {advice}", OfuWarning, stacklevel=3)

    def warn_of_missing_classes(self) -> None:
        """Once for a model, however many streams it has."""
        if len(missing := (self.missing & ~self.masked).nonzero()) and "missing" not in self.shared.checked:
            self.shared.checked.add("missing")
            message = f"val has no example of class {self.name_classes(missing)}, which is left uncorrected."
            warnings.warn(message, OfuWarning, stacklevel=3)

    def name_classes(self, index: Tensor) -> str:
        names = self.setup.classes
        chosen = [repr(str(names[k])) if names is not None else str(k) for k in index.flatten().tolist()]
        return ", ".join(chosen[:10]) + (f" and {len(chosen) - 10} more" if len(chosen) > 10 else "")

    @cached_property
    def val_counts(self) -> Tensor | None:
        """(K,): the examples of each class in `val`, if the method uses it and they are known."""
        if any(adapter.uses_val for adapter in self.adapters) and self.can_remember("val counts"):
            counts: Tensor = self.remember(
                "val counts", lambda: self.held_out().labels.bincount(minlength=self.classes)
            )
            return counts
        return None

    @cached_property
    def masked(self) -> Tensor:
        """(K,) bool: the classes that the model rules out with −∞."""
        masked = torch.zeros(self.classes, dtype=torch.bool)
        masked[list(self.network.readout.masked)] = True
        return masked.to(self.device)

    @cached_property
    def missing(self) -> Tensor:
        """(K,) bool: the classes with no example in `val`, which are to be left uncorrected."""
        return self.masked if self.val_counts is None else self.val_counts == 0

    @cached_property
    def source_prior(self) -> Tensor:
        """q0, in float64: as given; else the marginal of `val` for a method that uses it; else uniform."""
        return self.prior_given(self.val_counts)

    def prior_given(self, val_counts: Tensor | None) -> Tensor:
        if self.setup.prior is not None:
            return self.setup.prior.to(self.device)
        counts = (~self.masked if val_counts is None else val_counts).double()
        # A class that val lacks is taken to be an average one. A masked class must not cause a division by 0.
        stand_in = torch.where(self.masked, 1e-6, counts.sum() / (counts > 0).sum())
        counts = counts.where(counts > 0, stand_in)
        return counts / counts.sum()

    def restore(self, snapshot: dict[str, Any], adapters: Sequence[Any]) -> None:
        self.restore_weights()
        self.weights.assign(snapshot["weights"])
        for adapter, state in zip(adapters, snapshot["states"], strict=True):
            adapter.load_state(state)

    def restore_weights(self) -> None:
        """Give the network its source weights back."""
        self.weights.restore()
