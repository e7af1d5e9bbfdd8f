"""One stream over the ranks of a distributed run.

Every rank gets the whole batch and makes the same update, so their states stay equal with no rule for merging
them. What can be shared out is the network's pass, which is nearly all of the cost.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ofu.errors import OfuError
from ofu.nn.network import Forward, Output

POOLINGS = ("split", "repeat")


class Gathered(NamedTuple):
    batch: Tensor
    own: Tensor
    """The positions of this rank's rows in `batch`."""
    ids: list[Any] | None


class Pool:
    """The ranks that are working on a batch together. Outside `joined`, this process works alone."""

    def __init__(self) -> None:
        self.rank, self.size = 0, 1

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Inside, every rank of the default process group must make the same calls."""
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        try:
            yield
        finally:
            self.rank, self.size = 0, 1

    def gather(self, x: Tensor | None, ids: list[Any] | None, device: torch.device) -> Gathered | None:
        """The rows of all ranks, dealt back into the order from which a distributed sampler took them.

        A rank with no batch left gives None. Once all of them do, the result is None.
        """
        forms: list[Any] = [None] * self.size
        dist.all_gather_object(forms, None if x is None else (x.shape, x.dtype, ids))
        if not (kinds := {(form[0][1:], form[1]) for form in forms if form}):
            return None
        if len(kinds) > 1:
            raise OfuError(
                f"The ranks' batches make one, so their images must be alike, but they have the shapes "
                f"{sorted(tuple(shape) for shape, _ in kinds)}. Resize them, or use one device."
            )
        ((shape, dtype),) = kinds
        sizes = [form[0][0] if form else 0 for form in forms]
        own = torch.empty(0, *shape, dtype=dtype, device=device) if x is None else x.to(device)
        turns = torch.cat([torch.arange(count) * self.size + rank for rank, count in enumerate(sizes)])
        order = turns.argsort()
        batch = torch.cat(self._exchange(own, sizes))[order]
        names = [name for form in forms if form for name in form[2] or ()]
        ids = [names[position] for position in order.tolist()] if names else None
        return Gathered(batch, (turns[order] % self.size == self.rank).nonzero()[:, 0], ids)

    def _exchange(self, own: Tensor, sizes: Sequence[int]) -> list[Tensor]:
        """Each rank's rows. A collective takes tensors of one shape, so short ones are padded."""
        padded = own.new_zeros(max(1, *sizes), *own.shape[1:])
        padded[: len(own)] = own.detach()
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return [part[:count] for part, count in zip(parts, sizes, strict=True)]

    def split(self, forward: Forward) -> Forward:
        """A pass that treats rows independently, with each rank running its share of them."""
        if self.size == 1:
            return forward

        def shared_out(x: Tensor) -> Output:
            if len(x) < self.size:
                return forward(x)
            shares = x.tensor_split(self.size)
            return Output(*(self._join(own, [len(s) for s in shares]) for own in forward(shares[self.rank])))

        return shared_out

    def _join(self, own: Tensor, sizes: Sequence[int]) -> Tensor:
        parts = self._exchange(own, sizes)
        if own.requires_grad:
            # Gradients are averaged over the ranks, and only this one has any for these rows.
            parts[self.rank] = parts[self.rank] + self.size * (own - own.detach())
        return torch.cat(parts)

    def average(self, gradients: Sequence[Tensor]) -> None:
        """Replace each gradient by its mean over the ranks."""
        if self.size > 1:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(flat)
            for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                gradient.copy_(total.view(gradient.shape) / self.size)
