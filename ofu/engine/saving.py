"""Whether a saved state fits a method and a model. docs/formats.md lists what a state holds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ofu import storage
from ofu.engine.method import Method, check_same
from ofu.engine.shared import SharedModel
from ofu.errors import OfuError, first_line
from ofu.inputs.setup import Setup
from ofu.nn.state import weights_of

State = dict[str, Any]


class OtherModel(OfuError):
    """A state is of the right method, but was saved for another model."""


def header(method: Method, setup: Setup, precision: str) -> State:
    """The part of a state that says how to make its stream again."""
    return {
        **storage.stamp("adapter"),
        "identity": {"method": method.name, **method.settings, **setup.describe()},
        "arguments": dict(method.arguments),
        "options": setup.free_options(),
        "precision": precision,
    }


@contextmanager
def damage_reported() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        reason = f"{type(error).__name__}: {first_line(error)}"
        raise OfuError(f"Cannot resume: the state is damaged, or is of other adapters. {reason}") from error


def check(state: State, method: Method, shared: SharedModel) -> dict[str, Tensor]:
    """Refuse a state of another method, model or option, naming the difference.

    The model may have the source weights or the saved ones. In the second case, the result holds the source's
    values of those that differ.
    """
    check_same({"method": state["identity"]["method"]}, {"method": method.name})
    initial = _check_model(state, shared) if state["started"] else {}
    check_same(state["identity"], header(method, shared.setup, "")["identity"])
    # An argument that only the saved parts have is one that a later version of their class has dropped.
    saved = {name: value for name, value in state.get("arguments", {}).items() if name in method.arguments}
    check_same(saved, method.arguments)
    return initial


def _check_model(state: State, shared: SharedModel) -> dict[str, Tensor]:
    head, classes, *_ = state["model"]
    is_source = shared.digest == state["digest"]
    if not is_source and not fits(state, weights_of(shared.model)):
        now = _classes(shared, head) or classes
        other = "the state was saved for a model with other weights or layers"
        differ = f"the saved number of classes is {classes}, but now it is {now}"
        raise OtherModel(f"Cannot resume: {other if now == classes else differ}.")
    if head is None:  # A model with no weights has the digest of every other.
        check_same({"number of classes": classes}, {"number of classes": _classes(shared, head) or classes})
    if shared.setup.head is not None:
        check_same({"head": head}, {"head": shared.setup.head})
    return {} if is_source else state["initial"]


def _classes(shared: SharedModel, head: str | None) -> int | None:
    """The model's number of classes, if there is a way to know."""
    if shared.begun:
        return shared.survey.classes
    if head is not None:
        width = getattr(dict(shared.model.named_modules()).get(head), "out_features", None)
        return width and max(2, width)
    return shared.survey_on_source("source").classes if shared.source.has("source") else None


def fits(state: State, weights: Mapping[str, Tensor]) -> bool:
    """Whether `weights` are those that a saved state started from, or those that it reached."""
    if not state["started"] or storage.digest(weights) == state["digest"]:
        return True
    changed = {name: weights[name] for name in state["weights"] if name in weights}
    reached = storage.digest(changed) == storage.digest(state["weights"])
    return reached and storage.digest({**weights, **state["initial"]}) == state["digest"]
