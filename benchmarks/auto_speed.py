"""Time `auto` against frozen inference, and its tracker against a ResNet-18.

    python benchmarks/auto_speed.py --cifar10 DIR/cifar10

The two take turns batch by batch, and CPU time is summed from the first batch on, so that the costly steps
after a change count. Ratios go to results/auto_speed.json.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import ofu
from auto_common import draw, marginals, parser, record, resnet20_task
from auto_no_harm import synthetic_logits
from ofu.nn.models import resnet18


@torch.no_grad()
def seconds(call: Callable[[Tensor], Tensor], x: Tensor) -> float:
    start = time.process_time()
    call(x)
    return time.process_time() - start


def main() -> None:
    given = parser(__doc__, resnet20=True).parse_args()
    task = resnet20_task(given.shared, given.cifar10).with_less_val(1000)
    adapter, index = task.online(), draw(task.labels, marginals("sinusoidal", 10, 200, 0), 10, 0)
    streams = {name: task.inputs(index, name, 5, 0) for name in ("none", "fog")}
    streams["a new corruption every 200 images"] = task.open_world("open_world", 200, 0)[0][: len(index)]
    for name, x in streams.items():
        adapter.reset()
        times = torch.tensor(
            [[seconds(adapter, part), seconds(task.model, part)] for part in x.split(10)]
        ).sum(0)
        record("auto_speed", f"over frozen ResNet-20, B = 10, {name}", round((times[0] / times[1]).item(), 2))

    labels = torch.arange(5000) % 1000
    tracker = ofu.Online(torch.nn.Identity(), val=(synthetic_logits(labels, 1000, 0), labels))
    batches = synthetic_logits(labels[: 64 * 32], 1000, 1).split(64)
    step = sum(seconds(tracker, x) for x in batches) / len(batches)
    model = resnet18(1000).eval().to(memory_format=torch.channels_last)
    forward = min(seconds(model, streams["none"][:64]) for _ in range(2))
    record("auto_speed", "over a ResNet-18 forward pass, K = 1000, B = 64", round(step / forward, 3))


if __name__ == "__main__":
    main()
