"""The streams of the monitor's benchmarks, and a way to play them again without the network."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import ofu
from auto_common import draw, marginals, resnet20_task
from leaderboard_tasks import Pair, real_tasks
from ofu.methods import make_method
from ofu.nn.network import Output


@dataclass
class Case:
    """A model, its validation data, and streams of its inputs."""

    name: str
    model: nn.Module
    val: Pair
    streams: Callable[[], Iterator[tuple[str, Pair]]]
    batch: int = 32
    keywords: dict[str, Any] | None = None

    def online(self, method: Any = "auto", **keywords: Any) -> ofu.Online:
        return ofu.Online(self.model, method, val=self.val, **(self.keywords or {}) | keywords)


def make_case(name: str, shared: Path, cifar10: Path) -> Case:
    """A real task, or the ResNet-20 on "corruptions" or on "clean" streams under label shift."""
    if name not in ("corruptions", "clean"):
        task = real_tasks().Task(name)
        return Case(
            name, task.model(), task.val(), task.streams, 32, {k: task.about[k] for k in ("mean", "std")}
        )
    task = resnet20_task(shared, cifar10)

    def corruptions() -> Iterator[tuple[str, Pair]]:
        data = np.load(shared / "reference/open-world-stream.npz")
        x = task.normalisation(torch.from_numpy(data["images"]).permute(0, 3, 1, 2))
        pairs = zip(x.chunk(15), torch.from_numpy(data["labels"]).long().chunk(15), strict=True)
        yield from zip(map(str, dict.fromkeys(data["corruptions"].tolist())), pairs, strict=True)

    def clean() -> Iterator[tuple[str, Pair]]:
        chosen = {f"class {k}": (task.labels == k).nonzero()[:, 0] for k in (0, 3, 5, 8)}
        for shift in ("sinusoidal", "bernoulli"):
            chosen[shift] = draw(task.labels, marginals(shift, 10, 200, 0), 10, 0)
        for label, index in chosen.items():
            yield label, (task.inputs(index, "none", 0, 0), task.labels[index])

    return Case(name, task.model, task.val, clean if name == "clean" else corruptions, 64)


class Tap(ofu.Adapter):
    """Put after a method's adapters, it keeps what they hand to the monitor."""

    def start(self) -> None:
        self.rows: list[tuple[Tensor, ...]] = []

    def observe(self, step: ofu.Step) -> None:
        space = max(adapter.feature_space(step) for adapter in self.context.adapters)
        spaces = torch.full((len(step.raw),), space)
        self.rows.append((step.features.cpu(), step.raw.detach().cpu(), step.logits.cpu(), spaces))


class Replay(ofu.Adapter):
    """Answers as the recorded method did, when the stream's inputs are the frozen model's features."""

    needs, alters_model, changes_weights, calibrated_by_monitor = ("val",), True, False, True

    def __init__(self, stream: dict[str, Any]) -> None:
        self.stream = stream

    def _now(self, name: str, count: int) -> Tensor:
        return self.stream[name][self.context.position :][:count]

    def forward(self, x: Tensor, proceed: Any) -> Output:
        return Output(self._now("features", len(x)), self._now("raw", len(x)))

    def refine(self, step: ofu.Step) -> Tensor:
        return self._now("proposed", len(step.raw))

    def feature_space(self, step: ofu.Step) -> int:
        return int(self._now("space", 1))

    def has_altered(self, step: ofu.Step) -> bool:
        return not torch.allclose(step.raw, self._now("frozen", len(step.raw)), atol=1e-3)


@torch.no_grad()
def record(case: Case, device: str = "cpu") -> dict[str, Any]:
    """Run `auto` and the frozen model over each stream, once."""
    head = [layer for layer in case.model.modules() if isinstance(layer, nn.Linear)][-1]
    tap, streams = Tap(), {}
    adapter = case.online([*make_method("auto", {})[0].adapters, tap], device=device)

    def frozen(x: Tensor) -> Pair:
        seen = []
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].cpu())):
            logits = torch.cat([case.model.to(device)(part.to(device)).cpu() for part in x.split(case.batch)])
        return torch.cat(seen), logits

    for name, (x, labels) in case.streams():
        adapter.reset()
        for part in x.split(case.batch):
            adapter(part)
        columns = map(torch.cat, zip(*tap.rows, strict=True))
        streams[name] = dict(zip(("features", "raw", "proposed", "space"), columns, strict=True))
        streams[name] |= dict(zip(("frozen_features", "frozen"), frozen(x), strict=True)) | {"labels": labels}
    val = (*frozen(case.val[0]), case.val[1])
    weights = {name: value.cpu() for name, value in head.state_dict().items()}
    return {"val": val, "head": weights, "batch": case.batch, "streams": streams}


def recording(name: str, make: Callable[[], Case], folder: Path, device: str, stale: bool) -> dict[str, Any]:
    """From `folder`, if it has one made by today's methods, or with `stale` by any."""
    sources = sorted((Path(ofu.__file__).parent / "methods").rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    path = folder / f"{name}.pt"
    if not path.exists() or not ((found := torch.load(path))["digest"] == digest or stale):
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(found := record(make(), device) | {"digest": digest}, path)
    return found


def head_of(recorded: dict[str, Any]) -> nn.Module:
    head = nn.Linear(*reversed(recorded["head"]["weight"].shape))
    head.load_state_dict(recorded["head"])
    return nn.Sequential(head)


def replay(recorded: dict[str, Any], stream: dict[str, Any], **keywords: Any) -> ofu.Online:
    """An adapter to call on `stream["frozen_features"]`. Its labels cannot change what `auto` chose."""
    features, _, labels = recorded["val"]
    return ofu.Online(head_of(recorded), [Replay(stream)], val=(features, labels), **keywords)
