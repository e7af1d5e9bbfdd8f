"""Compare `auto` with the frozen model over a grid of streams and batch sizes.

    python benchmarks/auto_no_harm.py cifar10=runs/c10/model.ckpt fashion=runs/fashion/model.ckpt synthetic

Each model meets steady, drifting and class-sorted streams: clean, mildly and heavily corrupted. The
corruption changes from cell to cell, so that three models see all 15. `synthetic` is logits of 1,000 classes.
Errors go to results/auto_no_harm.json, in percent: the frozen model's, and auto's at each batch size.
"""

from pathlib import Path

import torch
from torch import Tensor

import ofu
from auto_common import draw, error, marginals, parser, predictions, record, trained_task
from ofu.data.corruptions import NAMES
from ofu.seeding import generator

SHIFTS = {"steady": "none", "drifting": "sinusoidal", "sorted": "class_sorted"}


def compare(name: str, adapter: ofu.Online, frozen: Tensor, x: Tensor, y: Tensor, sizes: list[int]) -> None:
    result = {"frozen": error(frozen, y), "guard_events": 0.0}
    for size in sizes:
        adapter.reset()
        result[str(size)] = error(predictions(adapter, x, size), y)
        result["guard_events"] += adapter.signals["guard_events"]
    record("auto_no_harm", name, result)


def images(name: str, ckpt: Path, first: int, length: int, sizes: list[int], seed: int) -> None:
    task = trained_task(ckpt)
    adapter, classes = task.online(), int(task.labels.max()) + 1
    for row, (kind, shift) in enumerate(SHIFTS.items()):
        index = draw(task.labels, marginals(shift, classes, length // 10, seed), 10, seed)
        mild, heavy = (NAMES[7 * (first + 2 * row + i) % len(NAMES)] for i in range(2))
        for corruption, severity in ("none", 0), (mild, 2), (heavy, 5):
            x = task.inputs(index, corruption, severity, seed)
            cell = f"{name} {kind} " + (f"{corruption} {severity}" if severity else "clean")
            compare(cell, adapter, predictions(task.model, x, 64), x, task.labels[index], sizes)


def synthetic_logits(labels: Tensor, classes: int, seed: int) -> Tensor:
    """Gaussian scores that are right about three times in four, and somewhat overconfident."""
    noise = torch.randn(len(labels), classes, generator=generator(seed, "logits", len(labels)))
    return 5 * noise.scatter_add_(1, labels[:, None], torch.full((len(labels), 1), 4.0))


def synthetic(length: int, sizes: list[int], seed: int, classes: int = 1000) -> None:
    labels = torch.arange(10 * classes) % classes
    adapter = ofu.Online(torch.nn.Identity(), val=(synthetic_logits(labels, classes, seed + 1), labels))
    for kind, shift in SHIFTS.items():
        y = labels[draw(labels, marginals(shift, classes, length // 10, seed), 10, seed)]
        x = synthetic_logits(y, classes, seed)
        compare(f"synthetic {kind}", adapter, x.argmax(1), x, y, sizes)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("models", nargs="+", help="NAME=CHECKPOINT, or synthetic")
    arguments.add_argument("--images", type=int, default=3000, help="in each stream")
    arguments.add_argument("--batches", type=int, nargs="+", default=[1, 10, 64])
    arguments.add_argument("--seed", type=int, default=0)
    given = arguments.parse_args()
    for position, model in enumerate(given.models):
        name, _, ckpt = model.partition("=")
        if model == "synthetic":
            synthetic(given.images, given.batches, given.seed)
        else:
            images(name, Path(ckpt), 6 * position, given.images, given.batches, given.seed)


if __name__ == "__main__":
    main()
