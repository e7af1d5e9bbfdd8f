"""Run `auto` over models without BatchNorm, each trained here for a few seconds, and over bare logits.

    python benchmarks/auto_models.py runs/fashion/model.ckpt

The checkpoint gives the data and the split, and is the black box. One class is ten times as likely as each
other one, or the classes are balanced. Errors go to results/auto_models.json, in percent: frozen, then auto.
"""

from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ofu
from auto_common import Task, draw, error, marginals, parser, predictions, record, splits_of, trained_task
from ofu.seeding import seeded


class Transformer(nn.Module):
    def __init__(self, shape: torch.Size, classes: int, width: int = 48, patch: int = 7) -> None:
        super().__init__()
        self.patches = nn.Conv2d(shape[0], width, patch, patch)
        self.positions = nn.Parameter(0.3 * torch.randn(shape[1] // patch * (shape[2] // patch), width))
        blocks = [nn.TransformerEncoderLayer(width, 2, 2 * width, 0, batch_first=True) for _ in range(2)]
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(x).flatten(2).mT + self.positions).mean(1))


def build(name: str, shape: torch.Size, classes: int) -> nn.Module:
    if name == "layernorm":
        return Transformer(shape, classes)
    layers: list[nn.Module] = []
    for inputs, width in (shape[0], 16), (16, 32), (32, 48):
        norm = nn.GroupNorm(4, width) if name == "groupnorm" else nn.Identity()
        layers += [nn.Conv2d(inputs, width, 3, 2, 1), norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * 48, classes))


def train(name: str, x: Tensor, y: Tensor, steps: int = 400) -> nn.Module:
    with seeded(name):
        model = build(name, x.shape[1:], int(y.max()) + 1)
        optimiser = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps)
        for index in torch.randint(len(y), (steps, 48)):
            optimiser.zero_grad()
            F.cross_entropy(model(x[index]), y[index]).backward()
            optimiser.step()
            schedule.step()
    return model.eval()


@torch.no_grad()
def compare(name: str, task: Task, seed: int) -> None:
    def given(x: Tensor) -> Tensor:
        return torch.cat([task.model(part) for part in x.split(64)]) if name == "logits" else x

    model = nn.Identity() if name == "logits" else task.model
    adapter, result = ofu.Online(model, val=(given(task.val[0]), task.val[1])), {}
    for kind, shift in ("skewed", "open_world"), ("balanced", "none"):
        index = draw(task.labels, marginals(shift, len(adapter.prior), 8, seed, 8), 256, seed)
        clean = task.inputs(index, "none", 0, seed), task.labels[index]
        for images, (x, y) in ("clean", clean), ("corrupted", task.open_world(shift, 256, seed)):
            adapter.reset()
            x = given(x)
            result[f"{kind} {images}"] = [error(predictions(each, x, 64), y) for each in (model, adapter)]
    record("auto_models", name, result)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("ckpt", type=Path)
    arguments.add_argument("--seed", type=int, default=0)
    given = arguments.parse_args()
    task, source = trained_task(given.ckpt), splits_of(ofu.load_model(given.ckpt)).train
    x = task.normalisation(source.images(torch.arange(len(source))))
    for name in ("groupnorm", "layernorm", "norm-free"):
        compare(name, replace(task, model=train(name, x, source.labels)), given.seed)
    compare("logits", task, given.seed)


if __name__ == "__main__":
    main()
