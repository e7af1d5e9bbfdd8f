"""Adaptation in plain PyTorch."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ofu import storage
from ofu.engine.engine import Engine
from ofu.engine.precision import WEIGHTS, Precision
from ofu.errors import OfuError, first_line
from ofu.inputs.examples import inputs_of
from ofu.methods import DEFAULT, RECIPES, Choice, make_method
from ofu.nn.network import copy_of, device_of
from ofu.nn.weights import save_weights

WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


class Online:
    """Adapts its own copy of `model` to the batches that it is called on.

    >>> import torch, ofu
    >>> labels = torch.arange(300) % 3
    >>> scores = 3 * torch.eye(3)[labels] + torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
    >>> adapter = ofu.Online(torch.nn.Identity(), "flhftl", val=(scores, labels))
    >>> for batch in scores[labels == 2].split(10):
    ...     logits = adapter(batch)
    >>> int(adapter.prior.argmax())
    2

    `method` is a name, an `Estimator` to reweight by, or a list of adapters. The keywords are listed in
    docs/python.md. The work is done on `device`, by default the model's. `channels_last` is tried where it
    is true, and by default on CUDA.
    """

    def __init__(self, model: nn.Module, method: Choice = DEFAULT, **keywords: Any) -> None:
        self._engine = _engine(model, method, **keywords)
        self._engine.start_from_source()

    def __call__(self, x: Any) -> Tensor:
        """Predict a batch, then learn from it. The softmax of the returned logits is the prediction."""
        return self._engine.step(_batch(x)).logits

    def predict(self, x: Any) -> Tensor:
        """Predict a batch without learning from it."""
        return self._engine.predict(_batch(x), keep_graph=False).logits

    @property
    def model(self) -> nn.Module:
        """The working copy. Its own output lacks any reweighting; see `export`."""
        return self._engine.model

    @property
    def prior(self) -> Tensor:
        """The current estimate of the label marginal, shape (K,)."""
        engine = self._engine
        if engine.started:
            return engine.prior.to(torch.float32, copy=True)
        if engine.setup.prior is not None:
            return engine.setup.prior.to(engine.precision.device, torch.float32)
        classes = self._classes()
        return torch.full((classes,), 1 / classes, device=engine.precision.device)

    def _classes(self) -> int:
        """Before the first batch, from the source data if there is any, else from the model's layers."""
        engine = self._engine
        if engine.source.has("source"):
            return engine.survey_on("source").classes
        for name, layer in reversed(list(self.model.named_modules())):
            if isinstance(layer, nn.Linear) and engine.setup.head in (name, None):
                return layer.out_features
        raise OfuError("The number of classes is not known before the first batch. Give source_prior=.")

    @property
    def signals(self) -> dict[str, float]:
        """What can be watched without labels, such as `label_shift` and the count of `skipped` rows."""
        return self._engine.signals() if self._engine.started else {}

    def reset(self) -> None:
        """Become a new adapter again."""
        self._engine.reset()

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, of tensors and plain values only."""
        return self._engine.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go back or forward to a snapshot. One that is refused changes nothing."""
        self._engine.load_state_dict(state)

    def save(self, path: str | Path) -> None:
        """Write the state atomically."""
        storage.write(self.state_dict(), path)

    @classmethod
    def load(
        cls, path: str | Path, model: nn.Module, method: Choice | None = None, **keywords: Any
    ) -> "Online":
        """Go on from `save`, or from adapt.py's `adapter.ckpt`, given the model as it was before adapting.

        The options come from the file. Source data, and any object passed as `method` or `ssl`, do not.
        """
        state = storage.read(path)
        storage.check_stamp(state, "adapter", path)
        saved = dict(state.get("identity", {}))
        if (name := saved.pop("method", None)) is None:
            raise OfuError(f"{path} is damaged: it names no method.")
        if method is None and name not in RECIPES:
            raise OfuError(f"{path} was saved with your own method {name}. Pass it again as method=.")
        if isinstance(method, str) and method != name:
            saved = {}  # Loading then names the method as the difference.
        for option, value in saved.items():
            if isinstance(value, str) and value.startswith("<") and option not in keywords:
                raise OfuError(f"{path} was saved with your own {value[1:-1]}. Pass it again as {option}=.")
        keywords = {"precision": state.get("precision"), **saved, **keywords}
        adapter = cls.__new__(cls)
        adapter._engine = _engine(model, name if method is None else method, **keywords)
        adapter.load_state_dict(state)
        if not state["started"]:
            adapter._engine.start_from_source()
        return adapter

    def export(self, path: str | Path | None = None) -> nn.Module:
        """A plain model that predicts as the adapter now does, with the reweighting folded into its head.

        With `path`, its weights are also written there: as safetensors if so named, else as a state dict.
        """
        if not self._engine.started and self._engine.adapters:
            raise OfuError("Cannot export: the adapter has seen no batch yet, so nothing has been adapted.")
        model = self._engine.export() if self._engine.started else copy_of(self.model).eval()
        if path is not None:
            save_weights(model, path)
        return model


def _batch(x: Any) -> Tensor:
    """Only the first item of a list is read, which would lose all but one of a list of images."""
    first = inputs_of(x)
    several = isinstance(x, list | tuple) and len(x) > 1 and first.ndim > 2 and len(first) == 1
    if several and all(getattr(item, "shape", ())[:-2] == first.shape[:-2] for item in x):
        raise OfuError(
            "This is a list of single images. Join them into a batch, with torch.cat or torch.stack."
        )
    return first


def _home(model: nn.Module, val: Any) -> torch.device:
    """The model's device. A black box has none, and works where its validation logits are."""
    if not model.state_dict() and isinstance(val, tuple | list) and val and isinstance(val[0], Tensor):
        return val[0].device
    return device_of(model)


def _engine(
    model: nn.Module,
    method: Choice,
    precision: str | int | None = None,
    device: torch.device | str | None = None,
    channels_last: bool | None = None,
    **keywords: Any,
) -> Engine:
    if not isinstance(model, nn.Module):
        raise OfuError(
            "model must be a torch.nn.Module. For another system's logits, pass torch.nn.Identity()."
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise OfuError(
            "A TorchScript model hides its layers. Pass torch.nn.Identity() and feed it the logits."
        )
    built, setup = make_method(method, keywords)
    while isinstance(model, WRAPPERS) or "_orig_mod" in dict(model.named_children()):
        (model,) = model.children()
    try:
        device = _home(model, setup.val) if device is None else torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise OfuError(f"Cannot use device={device!r}: {first_line(error)}") from error
    chosen = Precision(precision or "32-true", device)
    with torch.inference_mode(False):
        own = copy_of(model).to(device=device, dtype=WEIGHTS.get(chosen.name))
    own.zero_grad()
    return Engine(
        own, built, setup, chosen, device.type == "cuda" if channels_last is None else channels_last
    )
