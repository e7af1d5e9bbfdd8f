"""Which of a stream's weights are its own, and which are the shared model's."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ofu.nn.state import copied, weights_of


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


class Weights:
    """A stream's view of the source weights. A tensor is copied only when the stream is to change it.

    `model` and `source` are trees of the same shape. Every tensor of `model` starts as an alias of its twin.
    """

    def __init__(self, model: nn.Module, source: nn.Module) -> None:
        # Tensors are found by name, since moving a model to another device replaces its buffers.
        self.model, self._originals = model, tensors_of(source)
        self._owned: set[str] = set()
        self._settled: set[Tensor] = set()
        """The tensors that `own` has dealt with, so that a gradient step need not look them up."""
        for name, tensor in tensors_of(model).items():
            tensor.data = self._originals[name].data

    def own(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors memory of their own. Any that is not the model's is passed over."""
        if not (new := set(tensors) - self._settled):
            return
        for name, tensor in tensors_of(self.model).items():
            if tensor in new and name in self._originals and name not in self._owned:
                tensor.data = tensor.data.clone()
                self._owned.add(name)
                self._settled.add(tensor)

    def _pairs(self) -> dict[Tensor, Tensor]:
        """Each of the stream's own tensors, with its original."""
        tensors = tensors_of(self.model) if self._owned else {}
        return {tensor: self._originals[name] for name, tensor in tensors.items() if name in self._owned}

    def owned(self) -> dict[str, Tensor]:
        """The stream's own tensors, under the names that a state dict gives them."""
        named = weights_of(self.model, keep_vars=True) if (pairs := self._pairs()) else {}
        return {name: tensor for name, tensor in named.items() if tensor in pairs}

    def changed(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Copies of the weights that differ from the source's: as they were there, and as they are."""
        originals = self._pairs()
        now = {name: t for name, t in self.owned().items() if not torch.equal(originals[t].to(t), t)}
        return copied({name: originals[tensor] for name, tensor in now.items()}), copied(now)

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Set weights by name. One that the stream shares is copied only if its value is to differ."""
        named = weights_of(self.model, keep_vars=True) if weights else {}
        differing = {n: v for n, v in weights.items() if not torch.equal(named[n], v.to(named[n]))}
        self.own(named[name] for name in differing)
        for name, value in differing.items():
            named[name].copy_(value)

    @torch.no_grad()
    def restore(self) -> None:
        """Put the source's values back."""
        for tensor, original in self._pairs().items():
            tensor.copy_(original)

    @contextmanager
    def as_at_source(self) -> Iterator[None]:
        """For a block, the model has the source's weights, on the source's device."""
        with memory_kept(self.model, always=True):
            for name, tensor in tensors_of(self.model).items():
                original = self._originals.get(name, tensor).data
                tensor.data = original.clone() if name in self._owned else original
            yield


@contextmanager
def memory_kept(model: nn.Module, always: bool = False) -> Iterator[None]:
    """Point the model's tensors back at the memory that they had, if the block fails or else `always`."""
    before, finished = [(tensor, tensor.data) for tensor in tensors_of(model).values()], False
    try:
        yield
        finished = True
    finally:
        for tensor, data in before if always or not finished else ():
            tensor.data = data
