"""How well `auto`'s accuracy is estimated, and what late labels teach. It writes results/monitor.json.

python benchmarks/monitor.py --cifar10 DIR/cifar10 [--parts estimates labels] [--tasks digits signs]

`auto` runs once over each stream and is recorded, which takes some ten minutes of one core. Every figure then
comes from an `ofu.Online` that replays the recording, so seeds are cheap. Figures are in percent.
"""

import logging
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import ofu
from auto_common import parser, record
from monitor_streams import make_case, recording, replay
from ofu.maths.calibration import calibrate
from ofu.maths.simplex import entropy
from ofu.monitor.teaching import mode
from ofu.seeding import generator

REAL = ("pacs", "pacs.vit", "signs", "malaria", "digits")
SHARE, DELAY, WINDOW = 0.05, 4, 1000
REFIT_STRENGTHS = (3, 10, 30)


def percent(value: Any) -> float:
    return round(100 * float(value), 2)


def play(
    adapter: ofu.Online, stream: dict[str, Any], batch: int, choice: str = "", wrong: float = 0, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """The logits and which images got a label, when `choice` is "review", "random", or empty for none."""
    draws, labels, classes = generator(seed, "labels"), stream["labels"], stream["raw"].shape[1]
    others = (labels + torch.randint(1, classes, labels.shape, generator=draws)) % classes
    given = others.where(torch.rand(len(labels), generator=draws) < wrong, labels)
    logits, due, asked, labelled = [], {}, 0, torch.zeros(len(labels), dtype=torch.bool)
    for step, x in enumerate(stream["frozen_features"].split(batch)):
        logits.append(adapter(x))
        count = int(SHARE * (step * batch + len(x))) - asked if choice else 0
        asked += count
        drawn = step * batch + torch.randperm(len(x), generator=draws)[:count]
        due[step + DELAY] = adapter.review(count) if choice == "review" else drawn.tolist()
        if ids := due.pop(step, None):
            adapter.label(ids, given[ids])
            labelled[ids] = True
    return torch.cat(logits), labelled


def calibration_error(logits: Tensor, labels: Tensor, bins: int = 15) -> float:
    confidence, predicted = logits.softmax(1).max(1)
    gaps = confidence - (predicted == labels).float()
    index = (confidence * bins).long().clamp_max(bins - 1)
    return percent(torch.zeros(bins).index_add_(0, index, gaps).abs().sum() / len(labels))


def frozen_calibration(recorded: dict[str, Any]) -> Any:
    _, logits, labels = recorded["val"]
    return calibrate(logits, labels, labels.bincount().double() / len(labels), "temperature")


def estimates(recorded: dict[str, Any], stream: dict[str, Any]) -> dict[str, Any]:
    """With no labels. ATC and the confidence are those of the corrected network, calibrated on val."""
    adapter, calibration = replay(recorded, stream), frozen_calibration(recorded)
    logits, labels = play(adapter, stream, recorded["batch"])[0], stream["labels"]
    _, val_logits, val_labels = recorded["val"]
    threshold = entropy(calibration(val_logits)).quantile((val_logits.argmax(1) == val_labels).float().mean())
    raw, signals = calibration(stream["raw"][-WINDOW:]), adapter.signals
    figures = {
        "truth": (logits.argmax(1) == labels)[-WINDOW:].float().mean(),
        "frozen_truth": (stream["frozen"].argmax(1) == labels)[-WINDOW:].float().mean(),
        "atc": (entropy(raw) <= threshold).float().mean(),
        "confidence": raw.softmax(1).amax(1).mean(),
    }
    figures |= {
        name: signals[name] for name in ("accuracy", "accuracy_low", "accuracy_high", "frozen_accuracy")
    }
    return {name: percent(value) for name, value in figures.items()} | {
        "ece": calibration_error(logits, labels),
        "frozen_ece": calibration_error(calibration(stream["frozen"]), labels),
    }


def wilson(right: float, count: int, z: float = 1.645) -> tuple[float, float]:
    """The 90% interval of some random labels alone."""
    share = right / count
    centre, reach = share + z * z / 2 / count, z * (share * (1 - share) / count + (z / 2 / count) ** 2) ** 0.5
    return (centre - reach) / (1 + z * z / count), (centre + reach) / (1 + z * z / count)


def refitted(recorded: dict[str, Any], stream: dict[str, Any], labelled: Tensor, strength: float) -> float:
    """The error of the frozen model, when its head is refitted to the labels so far with a ridge penalty."""
    batch, labels = recorded["batch"], stream["labels"]
    logits, features = frozen_calibration(recorded)(stream["frozen"]), stream["frozen_features"]
    features, predicted = features - recorded["val"][0].mean(0), []
    features = features / features.square().sum(1).mean().sqrt()
    for step, rows in enumerate(torch.arange(len(labels)).split(batch)):
        known = labelled[: max(0, step - DELAY) * batch].nonzero()[:, 0]
        kernel = strength * (features @ features[known].T + 0.1)
        weights = mode(kernel[known], logits[known], F.one_hot(labels[known], logits.shape[1]).float())
        predicted.append((logits[rows] + kernel[rows] @ weights).argmax(1))
    return percent((torch.cat(predicted) != labels).float().mean())


def with_labels(recorded: dict[str, Any], stream: dict[str, Any], seeds: int, real: bool) -> dict[str, Any]:
    """Means over the seeds: each way's error, how often its interval held the truth, and its width."""
    runs, labels = [], stream["labels"]
    ways = {"review": ("review", 0), "random": ("random", 0)} | ({"wrong": ("review", 0.1)} if real else {})
    for seed in range(seeds):
        run = {}
        for way, (choice, wrong) in ways.items():
            adapter = replay(recorded, stream, seed=seed)
            logits, labelled = play(adapter, stream, recorded["batch"], choice, wrong, seed)
            right = (logits.argmax(1) == labels).float()
            run[way], signals = percent(1 - right.mean()), adapter.signals
            intervals = {way: (signals["accuracy_low"], signals["accuracy_high"])} if not wrong else {}
            if way == "random":
                sample = right[-WINDOW:][labelled[-WINDOW:]]
                intervals["alone"] = wilson(float(sample.sum()), len(sample))
                run |= {
                    f"refit {s}": refitted(recorded, stream, labelled, s) for s in REFIT_STRENGTHS if real
                }
            for name, (low, high) in intervals.items():
                run[f"{name} held"] = percent(low <= right[-WINDOW:].mean() <= high)
                run[f"{name} width"] = percent(high - low)
        runs.append(run)
    none = percent((stream["proposed"].argmax(1) != labels).float().mean())
    return {"seeds": seeds, "none": none} | {
        name: round(fmean(run[name] for run in runs), 2) for name in runs[0]
    }


def main() -> None:
    options = parser(__doc__, resnet20=True)
    options.add_argument("--tasks", nargs="+", default=[*REAL, "corruptions", "clean"])
    options.add_argument(
        "--parts", nargs="*", default=["estimates", "labels"], choices=["estimates", "labels"]
    )
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--device", default="cpu", help="for the recording")
    options.add_argument("--recordings", type=Path, default=Path("runs/monitor"))
    options.add_argument("--stale", action="store_true", help="reuse recordings from before a method changed")
    given = options.parse_args()
    logging.getLogger("ofu.monitor").setLevel(logging.ERROR)
    for task in given.tasks:
        recorded = recording(
            task,
            lambda task=task: make_case(task, given.shared, given.cifar10),
            given.recordings,
            given.device,
            given.stale,
        )
        for name, stream in recorded["streams"].items():
            if "estimates" in given.parts:
                record("monitor", f"estimates/{task}/{name}", estimates(recorded, stream))
            if "labels" in given.parts and task != "clean":
                record(
                    "monitor",
                    f"labels/{task}/{name}",
                    with_labels(recorded, stream, given.seeds, task in REAL),
                )


if __name__ == "__main__":
    main()
