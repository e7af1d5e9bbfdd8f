"""Labelled source data, in whichever form it was given, read in a fixed order."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from ofu.errors import OfuError, first_line
from ofu.inputs.labels import Labels, as_array, is_one_hot
from ofu.nn.state import plain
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


def _pair(batch: Any, labels: Labels) -> tuple[Tensor, Tensor]:
    y = labels(_labels_of(batch))
    x = plain(inputs_of(batch))
    if len(x) != len(y):
        raise OfuError(f"{labels.part} has {len(x)} images and {len(y)} labels.")
    return x, y


class Examples:
    """Model inputs and their labels, by position."""

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, batches: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The examples at each tensor of positions. A batch is cut where the images' size changes."""
        raise NotImplementedError

    def fingerprint(self) -> str | None:
        """Changes whenever the examples do. With one, statistics of them are cached on disk."""
        return None


class _Tensors(Examples):
    """Batches held in memory, as one tensor for each size of image."""

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        pairs = [(x, y) for x, y in pairs if len(y)] or [(torch.empty(0), torch.empty(0, dtype=torch.long))]
        shapes = {shape: k for k, shape in enumerate(dict.fromkeys(x.shape[1:] for x, _ in pairs))}
        self.y = torch.cat([y for _, y in pairs])
        self.group = torch.cat([torch.full_like(y, shapes[x.shape[1:]]) for x, y in pairs])
        self.row, self.x = torch.empty_like(self.y), []
        for shape, k in shapes.items():
            alike = [x for x, _ in pairs if x.shape[1:] == shape]
            self.x.append(alike[0] if len(alike) == 1 else torch.cat(alike))
            self.row[self.group == k] = torch.arange(len(self.x[k]))

    def __len__(self) -> int:
        return len(self.y)

    def read(self, batches: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for index in batches:
            groups, counts = self.group[index].unique_consecutive(return_counts=True)
            for group, run in zip(groups.tolist(), index.split(counts.tolist()), strict=True):
                yield self.x[group][self.row[run]], self.y[run]


def _collate_by_size(examples: list[Any]) -> list[Any]:
    """One batch for each run of examples whose images are of one size."""

    def shape(example: Any) -> Any:
        parts = example.values() if isinstance(example, Mapping) else example
        return [getattr(part, "shape", None) for part in parts]

    return [
        default_collate(list(map(_with_array_label, run))) for _, run in itertools.groupby(examples, shape)
    ]


def _with_array_label(example: Any) -> Any:
    """PyTorch would collate one-hot lists column by column."""
    label = _labels_of(example)
    return (inputs_of(example), as_array(label)) if isinstance(label, list | tuple) else example


class _Indexed(Examples):
    """A Dataset, or the part of one that a DataLoader covers, without the loader's shuffling."""

    def __init__(
        self,
        dataset: Any,
        positions: Iterable[int],
        labels: Labels,
        collate: Callable[[Any], Any] = default_collate,
        workers: int = 0,
    ) -> None:
        self.dataset, self.labels, self.collate, self.workers = dataset, labels, collate, workers
        self.positions = torch.tensor(sorted(int(i) for i in positions), dtype=torch.long)

    def __len__(self) -> int:
        return len(self.positions)

    def read(self, batches: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        by_size = self.collate is default_collate
        loader = DataLoader(
            self.dataset,
            batch_sampler=[self.positions[index].tolist() for index in batches],
            collate_fn=_collate_by_size if by_size else self.collate,
            num_workers=self.workers,
            generator=torch.Generator(),
        )
        try:
            for batch in itertools.chain.from_iterable(loader) if by_size else loader:
                yield _pair(batch, self.labels)
        except (TypeError, RuntimeError) as error:
            raise OfuError(
                f"{self.labels.part} must give tensors, preprocessed for the model: {first_line(error)}"
            ) from error


Data = Examples | tuple[Any, Any] | Dataset[Any] | Iterable[Any] | Callable[[], Any]


def as_examples(data: Data, name: str, classes: Sequence[str] | None = None) -> Examples:
    """From an (x, y) pair, a Dataset, a DataLoader, an iterable of batches, or a function returning one.

    `classes` are needed where the labels are names.
    """
    examples = _convert(data, Labels(name, classes))
    if not len(examples):
        raise OfuError(f"{name} holds no examples.")
    return examples


def _holds_batches(data: Any) -> bool:
    """Whether a list's items are batches, rather than single examples with one label each."""
    if not isinstance(data, list | tuple) or not data:
        return False
    label = _labels_of(data[0])
    if isinstance(label, str | bytes) or not isinstance(label, Sized) or getattr(label, "ndim", 1) == 0:
        return False
    # A row of numbers is one example's label if it stands beside one vector, or one image.
    x = inputs_of(data[0])
    if x.ndim != 3 or len(x) != len(label):
        return x.ndim not in (1, 3)
    return not all(is_one_hot(as_array(_labels_of(item))[None]) for item in data)


def _convert(data: Any, labels: Labels) -> Examples:
    if isinstance(data, Examples):
        return data
    if isinstance(data, Mapping | Tensor | np.ndarray | str) or (
        isinstance(data, tuple | list)
        and data
        and (isinstance(data[0], Tensor | np.ndarray) or _is_table(data[0]))
    ):
        return _Tensors([_pair(data, labels)])
    if isinstance(data, IterableDataset):
        data = itertools.chain.from_iterable(DataLoader(data, batch_size=256, collate_fn=_collate_by_size))
    if (
        isinstance(data, DataLoader)
        and data.batch_sampler is not None
        and not isinstance(data.dataset, IterableDataset)
    ):
        source = data.sampler if data.batch_size else (i for batch in data.batch_sampler for i in batch)
        with seeded("source sampler"):  # A weighted sampler then picks the same examples in a resumed run.
            return _Indexed(data.dataset, source, labels, data.collate_fn, data.num_workers)
    if isinstance(data, Sized) and hasattr(data, "__getitem__") and not _holds_batches(data):
        return _Indexed(data, range(len(data)), labels)
    if isinstance(data, Iterable):
        return _Tensors([_pair(batch, labels) for batch in data])
    return _convert(data(), labels) if callable(data) else _Tensors([_pair(data, labels)])
