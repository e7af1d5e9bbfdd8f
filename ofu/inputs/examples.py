"""Labelled source data, in whichever form it was given, read in a fixed order."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ofu.errors import OfuError, first_line
from ofu.seeding import seeded

INPUT_KEYS = ("x", "image", "images", "img", "input", "inputs", "pixel_values", "data")
LABEL_KEYS = ("y", "label", "labels", "target", "targets")


class NoInputs(OfuError):
    """A batch holds nothing that looks like the model's input."""


def _is_table(value: Any) -> bool:
    """Whether it is rows of plain numbers, as a web service gives its scores."""
    if not isinstance(value, list) or not value or not all(isinstance(row, list) for row in value):
        return False
    return len(set(map(len, value))) == 1 and all(isinstance(v, int | float) for row in value for v in row)


def inputs_of(batch: Any) -> Tensor:
    """The images in a tensor, an array, a tuple that starts with them, or a dict."""
    if isinstance(batch, Mapping):
        tensors = [
            v for v in batch.values() if isinstance(v, Tensor) and v.is_floating_point() and v.ndim > 1
        ]
        batch = next(
            (batch[key] for key in INPUT_KEYS if key in batch), tensors[0] if len(tensors) == 1 else batch
        )
    elif isinstance(batch, tuple | list) and batch and not _is_table(batch):
        batch = batch[0]
    if _is_table(batch):
        batch = np.array(batch, dtype=np.float32)
    if isinstance(batch, np.ndarray) and batch.dtype.kind in "fiu":
        return torch.tensor(np.ascontiguousarray(batch))
    if not isinstance(batch, Tensor):
        raise NoInputs(
            f"Found no images in a {type(batch).__name__}. Give a tensor, a tuple that starts with one, or a "
            f"dict with one of the keys {', '.join(INPUT_KEYS)}."
        )
    return batch


def _labels_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in LABEL_KEYS if key in batch), None)
    return batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def _pair(batch: Any, name: str) -> tuple[Tensor, Tensor]:
    try:
        y = torch.as_tensor(_labels_of(batch))
    except (TypeError, ValueError, RuntimeError) as error:
        raise OfuError(
            f"{name} must give images and class numbers: an (x, y) pair, Dataset or DataLoader."
        ) from error
    x = inputs_of(batch)
    y = y[:, 0] if y.ndim == 2 and y.shape[1] == 1 else y
    if y.ndim != 1 or (y != y.long()).any():
        raise OfuError(f"{name}'s labels must be whole class numbers, one an image.")
    if len(x) != len(y):
        raise OfuError(f"{name} has {len(x)} images and {len(y)} labels.")
    return x, y.long().cpu()


class Examples:
    """Model inputs and their labels, by position."""

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, batches: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The examples at each tensor of positions."""
        raise NotImplementedError

    def fingerprint(self) -> str | None:
        """Changes whenever the examples do. With one, statistics of them are cached on disk."""
        return None


class _Tensors(Examples):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x.detach(), y

    def __len__(self) -> int:
        return len(self.y)

    def read(self, batches: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.x[index], self.y[index]) for index in batches)


class _Indexed(Examples):
    """A Dataset, or the part of one that a DataLoader covers, without the loader's shuffling."""

    def __init__(self, dataset: Any, positions: Iterable[int], name: str, **loading: Any) -> None:
        self.dataset, self.name, self.loading = dataset, name, loading
        self.positions = torch.tensor(sorted(int(i) for i in positions), dtype=torch.long)

    def __len__(self) -> int:
        return len(self.positions)

    def read(self, batches: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        sampler = [self.positions[index].tolist() for index in batches]
        loader = DataLoader(self.dataset, batch_sampler=sampler, generator=torch.Generator(), **self.loading)
        try:
            yield from (_pair(batch, self.name) for batch in loader)
        except (TypeError, RuntimeError) as error:
            raise OfuError(
                f"{self.name} must give tensors of one shape, preprocessed for the model: {first_line(error)}"
            ) from error


Data = Examples | tuple[Any, Any] | Dataset[Any] | Iterable[Any] | Callable[[], Any]


def as_examples(data: Data, name: str) -> Examples:
    """From an (x, y) pair, a Dataset, a DataLoader, an iterable of batches, or a function returning one."""
    examples = _convert(data, name)
    if not len(examples):
        raise OfuError(f"{name} holds no examples.")
    return examples


def _holds_batches(data: Any) -> bool:
    """Whether a list's items are batches, rather than single examples with one label each."""
    if not isinstance(data, list | tuple) or not data:
        return False
    label = _labels_of(data[0])
    return isinstance(label, Sized) and getattr(label, "ndim", 1) > 0


def _convert(data: Any, name: str) -> Examples:
    if isinstance(data, Examples):
        return data
    if isinstance(data, Mapping | Tensor | np.ndarray | str) or (
        isinstance(data, tuple | list)
        and data
        and (isinstance(data[0], Tensor | np.ndarray) or _is_table(data[0]))
    ):
        return _Tensors(*_pair(data, name))
    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size=256)
    if (
        isinstance(data, DataLoader)
        and data.batch_sampler is not None
        and not isinstance(data.dataset, IterableDataset)
    ):
        source = data.sampler if data.batch_size else (i for batch in data.batch_sampler for i in batch)
        with seeded("source sampler"):  # A weighted sampler then picks the same examples in a resumed run.
            return _Indexed(
                data.dataset, source, name, collate_fn=data.collate_fn, num_workers=data.num_workers
            )
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and not _holds_batches(data):
        return _Indexed(data, range(len(data)), name)
    if isinstance(data, Iterable):
        pairs = [_pair(batch, name) for batch in data] or [(torch.empty(0), torch.empty(0))]
        return _Tensors(*(torch.cat(part) for part in zip(*pairs, strict=True)))
    return _convert(data(), name) if callable(data) else _Tensors(*_pair(data, name))
