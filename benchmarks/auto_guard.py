"""Show that the guard catches collapse and harm, and lets sound methods be.

    python benchmarks/auto_guard.py --cifar10 DIR/cifar10 [--ckpt runs/c10/model.ckpt]

The model is the outside ResNet-20, or the one given. Errors go to results/auto_guard.json, in percent.
"""

import warnings
from pathlib import Path

import torch

import ofu
from auto_common import draw, error, marginals, parser, predictions, record, resnet20_task, trained_task

BATCH = 64
RECKLESS = {"lr": 0.1}
RUNS = {
    "tent": ("tent", {}),
    "tent x100": ("tent", RECKLESS),
    "tent x100, guarded": ("tent", RECKLESS | {"guard": True}),
    **{f"{name}, guarded": (name, {"guard": True}) for name in ("tent", "auto")},
}
STREAMS = {
    "balanced clean": ("none", ["tent x100", "tent x100, guarded"]),
    "balanced fog": ("fog", ["tent x100", "tent x100, guarded", "tent, guarded"]),
    "one-class clean": ("none", ["tent", "tent, guarded", "auto, guarded"]),
    "one-class fog": ("fog", ["tent", "tent, guarded", "auto, guarded"]),
}


def main() -> None:
    arguments = parser(__doc__, resnet20=True)
    arguments.add_argument("--ckpt", type=Path)
    arguments.add_argument("--steps", type=int, default=50)
    arguments.add_argument("--seed", type=int, default=0)
    given = arguments.parse_args()
    task = trained_task(given.ckpt) if given.ckpt else resnet20_task(given.shared, given.cifar10)
    task = task.with_less_val(1000)
    warnings.simplefilter("ignore", ofu.OfuWarning)
    adapters = {name: task.online(method, **options) for name, (method, options) in RUNS.items()}
    priors = marginals("none", int(task.labels.max()) + 1, given.steps, given.seed)
    for stream, (corruption, runs) in STREAMS.items():
        one_class = torch.eye(priors.shape[1])[given.seed % priors.shape[1]].expand_as(priors)
        index = draw(task.labels, one_class if "one-class" in stream else priors, BATCH, given.seed)
        x, y = task.inputs(index, corruption, 5, given.seed), task.labels[index]
        result: dict[str, object] = {"frozen": error(predictions(task.model, x, BATCH), y)}
        for name in runs:
            adapters[name].reset()
            predicted = predictions(adapters[name], x, BATCH)
            result[name] = {
                "error": error(predicted, y),
                "alarms": adapters[name].signals.get("guard_events"),
            }
        record("auto_guard", f"{given.ckpt.parent.name if given.ckpt else 'resnet20'} {stream}", result)


if __name__ == "__main__":
    main()
