"""Weights as people save them: bare or nested, with or without a wrapper's prefix."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from ofu import storage
from ofu.errors import OfuError

CONTAINERS = ("state_dict", "model", "model_state_dict", "net")
WRAPPERS = ("module", "_orig_mod")


def load_weights(model: nn.Module, content: Any, origin: str | Path) -> None:
    """Copy a loaded file's tensors into `model`. Anything missing, left over or misshapen is an error."""
    own = model.state_dict()
    spelling = {_unwrapped(name): name for name in own}
    needed = [name for name in spelling if not name.endswith("num_batches_tracked")]
    weights = {_unwrapped(name): tensor for name, tensor in _tensors(content, origin).items()}
    prefix = _prefix(weights, needed)
    weights = {name.removeprefix(prefix): t for name, t in weights.items() if name.startswith(prefix)}
    if missing := [name for name in needed if name not in weights]:
        raise OfuError(f"{origin} lacks the model's {_some(missing)}.")
    if extra := [name for name in weights if name not in spelling]:
        raise OfuError(f"{origin} has the {_some(extra)}, which the model lacks. Is the architecture right?")
    for name, tensor in weights.items():
        if tensor.shape != own[spelling[name]].shape:
            shapes = f"{tuple(tensor.shape)} there and {tuple(own[spelling[name]].shape)} in the model"
            raise OfuError(
                f"{origin} does not fit: {name} is {shapes}. Are the architecture and classes right?"
            )
    model.load_state_dict({spelling[name]: tensor for name, tensor in weights.items()}, strict=False)


def save_weights(model: nn.Module, path: str | Path) -> None:
    """Write a bare state dict, or safetensors if the name says so."""
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in model.state_dict().items()}
    if Path(path).suffix != ".safetensors":
        storage.write(weights, path)
        return
    with storage.replacing(path) as scratch:
        save_file(weights, scratch)


def _tensors(content: Any, origin: str | Path) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        for key in CONTAINERS:
            if isinstance(content.get(key), Mapping):
                return _tensors(content[key], origin)
        if tensors := {str(name): value for name, value in content.items() if isinstance(value, Tensor)}:
            return tensors
    raise OfuError(f"{origin} holds no named tensors, either bare or under {', '.join(CONTAINERS)}.")


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPERS)


def _prefix(weights: Mapping[str, Tensor], needed: list[str]) -> str:
    """The attribute, such as `model.`, under which a LightningModule held the network."""
    if not needed:
        return ""
    candidates = ["", *(name.removesuffix(needed[0]) for name in weights if name.endswith(f".{needed[0]}"))]
    return max(candidates, key=lambda prefix: sum(prefix + name in weights for name in needed))


def _some(names: list[str]) -> str:
    return f"tensor {names[0]}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
