"""A classifier with everything needed to use it, and the `model.ckpt` that holds one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ofu import storage
from ofu.data.sets import Geometry
from ofu.errors import OfuError
from ofu.nn.models import build_model, is_import_path
from ofu.nn.normalise import Normalisation
from ofu.nn.weights import load_weights


@dataclass
class Trained:
    """`model` takes normalised images. For one trained by ofu, its head includes the calibration."""

    model: nn.Module
    architecture: dict[str, Any]
    classes: list[str]
    geometry: Geometry
    normalisation: Normalisation
    head: str | None = None
    source_prior: Tensor | None = None
    calibration: dict[str, Any] = field(default_factory=dict)
    ssl_weights: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    split: dict[str, list[str]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)

    def preprocessing(self) -> dict[str, Any]:
        return {
            "size": list(self.geometry.size or ()),
            "channels": self.geometry.channels,
            "crop": self.geometry.crop,
            "mean": self.normalisation.mean,
            "std": self.normalisation.std,
        }

    def save(self, path: str | Path) -> None:
        weights = {name: tensor.cpu().contiguous() for name, tensor in self.model.state_dict().items()}
        content = {name: getattr(self, name) for name in _PLAIN}
        storage.write(
            {
                **storage.stamp("model"),
                **content,
                "preprocessing": self.preprocessing(),
                "state_dict": weights,
            },
            path,
        )


_PLAIN = (
    "architecture",
    "classes",
    "head",
    "source_prior",
    "calibration",
    "ssl_weights",
    "data",
    "split",
    "metrics",
)


def assemble(architecture: dict[str, Any], classes: int, channels: int) -> nn.Module:
    """An untrained model from its description: `name`, `args`, and whether it uses `iabn`."""
    model = build_model(architecture["name"], classes, channels, **architecture["args"])
    if architecture["iabn"]:
        from ofu.nn.iabn import convert_to_iabn

        convert_to_iabn(model)
    return model


def load_model(path: str | Path, *, trust: str | None = None) -> Trained:
    """Open a `model.ckpt` from train.py.

    An architecture given by import path is code, so it is imported only if `trust` repeats that path.
    """
    content = storage.read(path)
    storage.check_stamp(content, "model", path)
    name = content["architecture"]["name"]
    if is_import_path(name) and trust != name:
        raise OfuError(
            f"{path} is built by the code at {name}. To run it, add model.name={name} (in Python, trust=)."
        )
    steps = content["preprocessing"]
    geometry = Geometry.of(steps["size"], steps["channels"], steps["crop"])
    with torch.random.fork_rng(devices=[]):
        model = assemble(content["architecture"], len(content["classes"]), geometry.channels)
    load_weights(model, content["state_dict"], path)
    return Trained(
        model.eval(),
        geometry=geometry,
        normalisation=Normalisation(steps["mean"], steps["std"]),
        **{name: content[name] for name in _PLAIN},
    )
