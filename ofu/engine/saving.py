"""An engine's saved state: what it holds, whether it fits, and loading it whole or not at all, and export."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ofu import storage
from ofu.engine.method import check_same
from ofu.errors import OfuError, first_line
from ofu.inputs.screening import Survey, to_layout
from ofu.nn.network import HeadNeeded, device_of
from ofu.nn.state import copied, set_weights, weights_of

if TYPE_CHECKING:
    from ofu.engine.engine import Engine


def _identity(engine: "Engine") -> dict[str, Any]:
    return {"method": engine.method.name, **engine.method.settings, **engine.setup.describe()}


def save(engine: "Engine") -> dict[str, Any]:
    """Of the weights, the state holds only those that have changed, before and after."""
    state = {
        **storage.stamp("adapter"),
        "identity": _identity(engine),
        "started": engine.started,
        "precision": engine.precision.name,
    }
    if not engine.started:
        return state
    context, weights, scaler = engine.context, weights_of(engine.model), engine.precision.scaler
    changed = [name for name, before in engine.initial.items() if not torch.equal(before, weights[name])]
    return state | {
        "model": copied(engine.survey),
        "digest": context.weights_digest,
        "initial": {name: engine.initial[name].clone() for name in changed},
        "weights": {name: weights[name].clone() for name in changed},
        "statistics": copied(engine.source.kept),
        "adapters": [adapter.state() for adapter in engine.adapters],
        "counts": [context.clock, int(engine.skipped), engine.seen],
        "mean_prediction": engine.mean_prediction.clone(),
        "scaler": scaler.state_dict() if scaler else None,
    }


def load(engine: "Engine", state: dict[str, Any]) -> None:
    storage.check_stamp(state, "adapter", "The state")
    try:
        _check(engine, state)
        _replace(engine, state)
    except torch.OutOfMemoryError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise OfuError(f"Cannot resume: the state is damaged, or is of other adapters. {reason}") from error


def _check(engine: "Engine", state: dict[str, Any]) -> None:
    check_same({"method": state["identity"]["method"]}, {"method": engine.method.name})
    if state["started"]:
        head, classes, *_ = state["model"]
        check_same({"number of classes": classes}, {"number of classes": _classes(engine, head) or classes})
        if not fits(state, weights_of(engine.model) | engine.initial):
            raise OfuError("Cannot resume: the state was saved for a model with other weights or layers.")
        if engine.setup.head is not None:
            check_same({"head": head}, {"head": engine.setup.head})
    check_same(state["identity"], _identity(engine))


def _classes(engine: "Engine", head: str | None) -> int | None:
    """The number of classes of the engine's model, if there is a way to know."""
    if engine.started:
        return engine.context.classes
    if head is not None:
        return getattr(dict(engine.model.named_modules()).get(head), "out_features", None)
    return engine.survey_on("source").classes if engine.source.has("source") else None


def fits(state: dict[str, Any], weights: dict[str, Tensor]) -> bool:
    """Whether `weights` are those that a saved state started from, or those that it reached."""
    if not state["started"] or storage.digest(weights) == state["digest"]:
        return True
    changed = {name: weights[name] for name in state["weights"] if name in weights}
    reached = storage.digest(changed) == storage.digest(state["weights"])
    return reached and storage.digest(weights | state["initial"]) == state["digest"]


def _replace(engine: "Engine", state: dict[str, Any]) -> None:
    """Load, and go back if that fails half-way, as it does when source data is missing."""
    engine.close()
    before, weights, kept = save(engine), copied(weights_of(engine.model)), engine.source.kept
    try:
        _fill(engine, state)
    except BaseException:
        set_weights(engine.model, weights)
        engine.started, engine.initial, engine.source.kept = False, {}, kept
        if before["started"]:
            _fill(engine, before)
        raise


def _fill(engine: "Engine", state: dict[str, Any]) -> None:
    if not state["started"]:
        engine.reset()
        return
    device = engine.precision.device
    engine.restore_weights()
    set_weights(engine.model, state["initial"])
    engine.source.kept = copied(state["statistics"], device)
    engine.begin(Survey(*state["model"]))
    set_weights(engine.model, state["weights"])
    for adapter, saved in zip(engine.adapters, state["adapters"], strict=True):
        adapter.load_state(saved)
    engine.context.clock, engine.skipped, engine.seen = state["counts"]
    engine.mean_prediction = copied(state["mean_prediction"], device)
    if engine.precision.scaler and state["scaler"]:
        engine.precision.scaler.load_state_dict(state["scaler"])


def export(engine: "Engine") -> nn.Module:
    network = engine.context.network.copy()
    network.model.to(engine.precision.device)  # A Trainer moves its model to the CPU when it ends.
    for exported, own in zip(network.model.parameters(), engine.model.parameters(), strict=True):
        exported.requires_grad_(own.requires_grad)
    try:
        for adapter in engine.adapters:
            adapter.export(network)
    except HeadNeeded as error:
        raise OfuError("Cannot export: the model has no last linear layer to reweight.") from error
    if engine.survey.channels_last:
        to_layout(network.model, torch.contiguous_format)
    return network.model.to(device_of(engine.model)).eval()
