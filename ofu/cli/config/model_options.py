"""The `model` keys that train.py and adapt.py share: the architecture, and the weights to put into it."""

import sys
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from torch import nn

from ofu import storage
from ofu.cli.program import Config, given
from ofu.errors import OfuError
from ofu.nn.models import OWN, is_import_path, torchvision_names
from ofu.nn.weights import load_weights


def register_models() -> None:
    """torchvision's names, and any timm name or import path that the command line gives as `model=`."""
    values = (item.removeprefix("model=") for item in sys.argv if item.startswith("model="))
    typed = [name for value in values for name in value.split(",") if "/" in name or is_import_path(name)]
    for name in {*torchvision_names(), *typed} - set(OWN):
        group, _, last = f"model/{name}".rpartition("/")
        ConfigStore.instance().store(last, {"name": name}, group=group, package="model")


def architecture_in(options: Config) -> dict[str, Any]:
    arguments = {**given({"width": options.get("width")}), **options["args"]}
    return {"name": str(options["name"]), "args": arguments, "iabn": bool(options["iabn"])}


def load_given_weights(model: nn.Module, options: Config) -> None:
    path, name = Path(str(options["weights"])).expanduser(), options["name"]
    weights = storage.read(path)
    try:
        load_weights(model, weights, path)
    except OfuError as error:
        if name in OWN and name in torchvision_names():
            raise OfuError(f"{error} For torchvision's, give model=torchvision/{name}.") from error
        raise
