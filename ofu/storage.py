"""Files that survive a kill, load without running code, and say which format they are in."""

import functools
import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ofu.errors import OfuError

FORMAT_VERSION = 1
KINDS = {
    "model": "a trained model",
    "training": "the state of a training run",
    "adapter": "the state of an adapter",
    "summary": "the summary of a run",
}


@contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` only if the block finishes."""
    path = Path(path)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise OfuError(f"Cannot write {path}: {error.strerror or error}.") from error


def write(content: Mapping[str, Any], path: str | Path) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        torch.save(content, file)


def read(path: str | Path) -> Any:
    """Load tensors and plain containers onto the CPU, from a torch or a safetensors file."""
    if not Path(path).is_file():
        raise OfuError(f"{path} does not exist, or is not a file.")
    try:
        if Path(path).suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise OfuError(
            f"Cannot load {path}: it is damaged, is no checkpoint, or holds objects other than tensors "
            "and plain values, which ofu does not unpickle. Of a whole model, save its state_dict()."
        ) from error


def stamp(kind: str) -> dict[str, Any]:
    return {"format": f"ofu/{kind}", "format_version": FORMAT_VERSION}


def check_stamp(content: Any, kind: str, origin: str | Path) -> None:
    """Refuse content of another kind, or from a later release."""
    found = str(content.get("format")).removeprefix("ofu/") if isinstance(content, Mapping) else ""
    if found != kind:
        instead = f" It holds {KINDS[found]}." if found in KINDS else ""
        raise OfuError(f"{origin} is not {KINDS[kind]} written by ofu.{instead}")
    if content["format_version"] > FORMAT_VERSION:
        raise OfuError(
            f"{origin} has format version {content['format_version']}, and this ofu reads up to "
            f"{FORMAT_VERSION}. Upgrade ofu."
        )


def digest(tensors: Mapping[str, Tensor]) -> str:
    """SHA-256 of named tensors, whatever their device and memory layout."""
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name}{tuple(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()


def cache_folder() -> Path:
    """Where decoded images and validation statistics are kept. Deleting it loses only time."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "ofu"
    return Path(os.environ.get("OFU_CACHE", default)).expanduser()


@functools.cache
def code_digest() -> str:
    """Changes with ofu's source and with torch, so that no cached statistic outlives its code."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sources + torch.__version__.encode()).hexdigest()
