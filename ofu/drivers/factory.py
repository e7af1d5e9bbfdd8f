"""The one place where a model, a method and keywords become an engine. Every driver builds its own here."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler

from ofu.engine.engine import Engine
from ofu.engine.method import Method
from ofu.engine.precision import WEIGHTS, Precision
from ofu.errors import OfuError, first_line
from ofu.inputs.screening import suits_channels_last
from ofu.inputs.setup import Setup
from ofu.methods import DEFAULT, RECIPES, Choice, make_method
from ofu.nn.network import copy_of, device_of

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def make_engine(
    model: nn.Module,
    method: Choice = DEFAULT,
    *,
    precision: str | int | None = None,
    device: torch.device | str | None = None,
    channels_last: bool | None = None,
    scaler: GradScaler | None = None,
    oracles: bool = False,
    copy: bool = True,
    siblings: bool | None = None,
    **keywords: Any,
) -> Engine:
    """An engine that has not started, on a copy of `model`, or without `copy` on the model itself.

    `siblings` lets it make further streams, as it does by default for a method that is given by name.
    """
    model = _unwrapped(model)
    built, setup = make_method(method, keywords, oracles=oracles)
    try:
        device = _home(model, setup.val) if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise OfuError(f"Cannot use device={device!r}: {first_line(error)}") from error
    chosen = Precision(precision or "32-true", device, scaler)
    with torch.inference_mode(False):
        own = (copy_of(model) if copy else model).to(device=device, dtype=WEIGHTS.get(chosen.name))
    own.zero_grad()
    if channels_last is None:
        channels_last = suits_channels_last(own, device)
    engine = assemble(own, built, setup, chosen, channels_last)
    if isinstance(method, str) if siblings is None else siblings:
        engine.blueprint = built.copy()
    return engine


def assemble(
    model: nn.Module, method: Method, setup: Setup, precision: Precision, channels_last: bool = False
) -> Engine:
    """The last step of `make_engine`, for a host, whose model is placed and whose method is built already."""
    if any(parameter.is_inference() for parameter in model.parameters()):
        raise OfuError(
            "The model was made under torch.inference_mode(). Build or load it outside that block."
        )
    return Engine(model, method, setup, precision, channels_last)


def saved_choices(
    state: Mapping[str, Any], origin: str | Path, method: Choice | None, keywords: Mapping[str, Any]
) -> tuple[Choice, dict[str, Any]]:
    """The method and keywords that make the stream of a saved state again, with those given now on top."""
    saved = dict(state.get("identity", {}))
    if (name := saved.pop("method", None)) is None:
        raise OfuError(f"{origin} is damaged: it names no method.")
    if method is None and name not in RECIPES:
        raise OfuError(f"{origin} has your own method {name}. Pass it again as method=, or register it.")
    if isinstance(method, str) and method != name:
        saved = {}  # Loading then names the method as the difference.
    for option, value in saved.items():
        first = value[0] if isinstance(value, list) and value else value
        if isinstance(first, str) and first.startswith("<") and option not in (*keywords, "classes"):
            raise OfuError(f"{origin} has your own {first[1:-1]}. Pass it again as {option}=.")
    chosen = {"precision": state.get("precision"), **state.get("options", {}), **saved, **keywords}
    return name if method is None else method, chosen


def successor(engine: Engine, model: nn.Module, method: Choice | None, **keywords: Any) -> Engine:
    """An engine for a new version of a model, with the method, keywords and source data of the old one's."""
    setup, header = engine.setup, engine.header()
    kept: dict[str, Any] = {"on_alert": setup.on_alert, "device": engine.precision.device}
    if "val" not in keywords:
        kept |= {part: engine.source.examples(part) for part in ("val", "train") if engine.source.has(part)}
    if setup.head in dict(model.named_modules()):
        kept["head"] = setup.head
    if list(keywords.get("classes") or ()) not in ([], header["identity"]["classes"]):
        header["identity"]["source_prior"] = None
    choice, chosen = saved_choices(header, "The adapter", method, kept | keywords)
    return make_engine(model, choice, **chosen)


def _unwrapped(model: nn.Module) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise OfuError(
            "model must be a torch.nn.Module. For another system's logits, pass torch.nn.Identity()."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise OfuError(
            "A TorchScript model hides its layers. Pass torch.nn.Identity() and feed it the logits."
        )
    while isinstance(model, WRAPPERS) or "_orig_mod" in dict(model.named_children()):
        (model,) = model.children()
    return model


def _home(model: nn.Module, val: Any) -> torch.device:
    """The model's device. A black box has none, and works where its validation logits are."""
    if not model.state_dict() and isinstance(val, tuple | list) and val and isinstance(val[0], Tensor):
        return val[0].device
    return device_of(model)
