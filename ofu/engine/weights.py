"""Which of a stream's weights are its own, and which are the shared model's."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ofu.nn.state import weights_of


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(itertools.chain(model.named_parameters(), model.named_buffers()))


class Weights:
    """A stream's view of the source weights. A tensor is copied only when the stream is to change it.

    `model` and `source` are trees of the same shape. Every tensor of `model` starts as an alias of its twin.
    """

    def __init__(self, model: nn.Module, source: nn.Module) -> None:
        self.model, originals = model, tensors_of(source)
        self._originals = {tensor: originals[name] for name, tensor in tensors_of(model).items()}
        self._owned: set[Tensor] = set()
        for tensor, original in self._originals.items():
            tensor.data = original.data

    def own(self, tensors: Iterable[Tensor]) -> None:
        """Give these tensors memory of their own. Any that is not the model's is passed over."""
        for tensor in tensors:
            if tensor not in self._owned and tensor in self._originals:
                tensor.data = tensor.data.clone()
                self._owned.add(tensor)

    def owned(self) -> dict[str, Tensor]:
        """The stream's own tensors, under the names that a state dict gives them."""
        named = weights_of(self.model, keep_vars=True) if self._owned else {}
        return {name: tensor for name, tensor in named.items() if tensor in self._owned}

    def changed(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Copies of the weights that differ from the source's: as they were there, and as they are."""
        pairs = {name: (self._originals[t].detach(), t.detach()) for name, t in self.owned().items()}
        pairs = {name: pair for name, pair in pairs.items() if not torch.equal(pair[0].to(pair[1]), pair[1])}
        return {n: pair[0].clone() for n, pair in pairs.items()}, {
            n: pair[1].clone() for n, pair in pairs.items()
        }

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Set weights by name. One that the stream shares is copied only if its value is to differ."""
        named = weights_of(self.model, keep_vars=True) if weights else {}
        for name, value in weights.items():
            tensor = named[name]
            if tensor in self._owned or not torch.equal(tensor, value.to(tensor)):
                self.own([tensor])
                tensor.copy_(value)

    @torch.no_grad()
    def restore(self) -> None:
        """Put the source's values back."""
        for tensor in self._owned:
            tensor.copy_(self._originals[tensor])

    @contextmanager
    def as_at_source(self) -> Iterator[None]:
        """For a block, the model has the source's weights, on the source's device."""
        with memory_kept(self.model, always=True):
            for tensor, original in self._originals.items():
                tensor.data = original.data.clone() if tensor in self._owned else original.data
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
