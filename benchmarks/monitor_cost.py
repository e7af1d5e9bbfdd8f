"""What monitoring adds to a step, and to a stream's state. It writes results/monitor_cost.json.

python benchmarks/monitor_cost.py --cifar10 DIR/cifar10

The monitor's calls and the sampled passes of the frozen model are timed within each run, in CPU time, and are
set against the rest of that run.
"""

import io
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import ofu
from auto_common import parser, record
from monitor import DELAY, SHARE, percent
from monitor_streams import make_case
from ofu.engine.context import Context
from ofu.monitor import Monitor

TIMED = [(Monitor, name) for name in ("refine", "record", "review", "label")] + [(Context, "frozen")]


def measure(adapter: ofu.Online, x: Tensor, labels: Tensor, batch: int, steps: int, share: float) -> Any:
    spent: Counter[str] = Counter()

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start, result = time.process_time(), function(*arguments)
            spent[function.__name__] += time.process_time() - start
            return result

        return call

    with ExitStack() as stack:
        for owner, name in TIMED:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        start, due = time.process_time(), {}
        for step, rows in enumerate(torch.arange(steps * batch).split(batch)):
            adapter(x[rows % len(x)])
            if count := int(share * batch * (step + 1)) - int(share * batch * step):
                due[step + DELAY] = adapter.review(count)
            if ids := due.pop(step, None):
                adapter.label(ids, labels[torch.tensor(ids) % len(x)])
        rest = time.process_time() - start - spent.total()
    return {
        "step_ms": round(1000 * rest / steps, 1),
        "monitor": percent((spent.total() - spent["frozen"]) / rest),
        "frozen": percent(spent["frozen"] / rest),
    }


def sizes(images: tuple[int, ...]) -> dict[int, float]:
    """Megabytes of a saved stream with 512 features and named images, of which 5% are labelled."""
    head, draws = torch.nn.Linear(512, 7), torch.Generator().manual_seed(0)
    x = torch.randn(2000, 512, generator=draws)
    labels = head(x).argmax(1)
    adapter, found = ofu.Online(torch.nn.Sequential(head), "fth", val=(x, labels)), {}
    for seen in range(0, max(images), 500):
        rows = torch.randint(2000, (500,), generator=draws)
        truth = {
            f"gate-3/frame-{seen + row:08}.jpg": label for row, label in enumerate(labels[rows].tolist())
        }
        adapter(x[rows], ids=list(truth))
        asked = [name for name in adapter.review(25) if name in truth]
        adapter.label(asked, [truth[name] for name in asked])
        if seen + 500 in images:
            torch.save(adapter.state_dict(), file := io.BytesIO())
            found[seen + 500] = round(file.tell() / 1e6, 2)
    return found


def main() -> None:
    options = parser(__doc__, resnet20=True)
    options.add_argument("--steps", type=int, default=108, help="for the ResNet-18")
    given = options.parse_args()
    logging.getLogger("ofu.monitor").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    record("monitor_cost", "megabytes", sizes((1000, 20_000, 100_000)))
    for name, method, batch, steps in (("clean", "flhftl", 10, 400), ("pacs", "auto", 16, given.steps)):
        case = make_case(name, given.shared, given.cifar10)
        adapter, (x, labels) = case.online(method), list(case.streams())[-2][1]
        for share in (0, SHARE):
            adapter.reset()
            record(
                "monitor_cost",
                f"{name}/{method}/{batch}/{share}",
                measure(adapter, x, labels, batch, steps, share),
            )


if __name__ == "__main__":
    main()
