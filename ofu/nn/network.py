"""Any classifier, seen as features followed by a linear head."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ofu.errors import OfuError, check_choice


class Output(NamedTuple):
    features: Tensor
    logits: Tensor


def logits_in(result: Any) -> Tensor | None:
    """The scores in what a model returns: a tensor, an object with `.logits`, or a sequence's first item."""
    if isinstance(result, dict):
        result = result.get("logits")
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    result = getattr(result, "logits", result)
    return result if isinstance(result, Tensor) else None


def as_input(x: Tensor, model: nn.Module) -> Tensor:
    """Floating-point input in the type of the model's weights. NumPy's default, for one, is float64."""
    weight = next(model.parameters(), None)
    return x.to(weight.dtype) if weight is not None and x.is_floating_point() else x


def find_head(model: nn.Module, x: Tensor, name: str | None = None) -> str | None:
    """The linear layer that runs last on `x`, if it gives the model's classes. The model must be in eval mode."""
    linear = {layer: n for n, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    if name is not None:
        check_choice("head (a torch.nn.Linear in the model)", name, list(linear.values()))
        return name
    calls: list[tuple[str, Tensor]] = []
    hooks = [m.register_forward_hook(lambda m, _, y: calls.append((linear[m], y))) for m in linear]
    try:
        with torch.no_grad():
            logits = logits_in(model(x))
    finally:
        for hook in hooks:
            hook.remove()
    if logits is None:
        return calls[-1][0] if calls else None
    matching = [n for n, y in reversed(calls) if y.shape == logits.shape and _same_scores(y, logits)]
    return matching[0] if matching else None


def _same_scores(head: Tensor, returned: Tensor) -> bool:
    """Whether a model returns the head's output as it is, or as its softmax or log-softmax."""
    head, returned = head.float(), returned.float()
    forms = (head, head.softmax(-1), head.log_softmax(-1))
    return any(torch.allclose(form, returned, rtol=0.02, atol=0.01, equal_nan=True) for form in forms)


class Network:
    """Calls a model and reports what enters and leaves its head. With no head, features are the logits."""

    def __init__(self, model: nn.Module, head_name: str | None) -> None:
        self.model = model
        self.head_name = head_name
        head = None if head_name is None else model.get_submodule(head_name)
        assert head is None or isinstance(head, nn.Linear)
        self._head = head

    @property
    def head(self) -> nn.Linear:
        if self._head is None:
            raise OfuError(
                "This method needs the model's last linear layer, and none gives its output. Name it with "
                "head=, or use a method that only reweights, such as flhftl."
            )
        return self._head

    def feature_parameters(self) -> list[nn.Parameter]:
        in_head = set(self.head.parameters())
        return [parameter for parameter in self.model.parameters() if parameter not in in_head]

    def copy(self) -> "Network":
        """An independent copy with no gradients, for teachers and frozen references."""
        # A LightningModule drops its Trainer when copied, so a host copies as cheaply as a plain module.
        return Network(copy.deepcopy(self.model).requires_grad_(False), self.head_name)

    def __call__(self, x: Tensor) -> Output:
        if self._head is None:
            logits = logits_in(self.model(x))
            if logits is None or logits.ndim != 2:
                raise OfuError("The model must return one row of class scores for each input.")
            return Output(logits, logits)
        calls: list[Output] = []
        with self._head.register_forward_hook(lambda _, inputs, y: calls.append(Output(inputs[0], y))):
            self.model(x)
        if len(calls) != 1 or calls[0].logits.ndim != 2:
            raise OfuError(
                f"The head {self.head_name!r} must run once a batch and give one row an image, but it gave "
                f"{[tuple(call.logits.shape) for call in calls]}. Name the classifier's last layer with head=."
            )
        return calls[0]


Forward = Callable[[Tensor], Output]
