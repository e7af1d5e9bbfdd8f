"""Any classifier, seen as features followed by a linear head."""

import copy
import itertools
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ofu.errors import OfuError, OfuWarning, check_choice, first_line


class HeadNeeded(OfuError):
    """The model has no last linear layer, and something needs one."""


class Output(NamedTuple):
    features: Tensor
    logits: Tensor


def _returned(result: Any) -> list[Tensor]:
    """The tensors that may be the scores, in a tensor, a sequence, a dict or an object with `.logits`."""
    if isinstance(result, Mapping):
        result = [result["logits"]] if "logits" in result else list(result.values())
    result = getattr(result, "logits", result)
    return [t for t in (result if isinstance(result, tuple | list) else [result]) if isinstance(t, Tensor)]


def logits_in(result: Any) -> Tensor | None:
    """The first tensor that a model returns, or the one that it calls logits."""
    return next(iter(_returned(result)), None)


def alike(a: Tensor, b: Tensor, tolerance: float = 1e-4) -> bool:
    """Whether two tensors differ by no more than this share of their largest value, apart from NaNs."""
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    tolerance = max(
        tolerance, *(4 * torch.finfo(t.dtype).eps if t.is_floating_point() else 0 for t in (a, b))
    )
    a, b = (t.double().nan_to_num(0, 0, 0) for t in (a, b))
    return bool((a - b).abs().max() <= tolerance * b.abs().max())


def device_of(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device


def is_compiled(model: nn.Module) -> bool:
    """Whether any part has been through `torch.compile`: as a wrapper, in place, or in a Trainer."""
    marks = ("_orig_mod", "_compiled_call_impl", "_compiler_ctx")
    return any(getattr(module, mark, None) is not None for module in model.modules() for mark in marks)


def copy_of(model: nn.Module) -> nn.Module:
    """A LightningModule drops its Trainer when copied, so a host copies as cheaply as a plain module."""
    # deepcopy refuses a tensor with a graph, which weight_norm or a stored activation leaves on a module.
    memo: dict[int, Any] = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in vars(module).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    try:
        return copy.deepcopy(model, memo)
    except torch.OutOfMemoryError:
        raise
    except (TypeError, RuntimeError) as error:
        raise OfuError(
            f"The model cannot be copied: {first_line(error)} "
            "Give the classifier alone (in a Trainer, network=)."
        ) from error


def as_input(x: Tensor, model: nn.Module) -> Tensor:
    """Floating-point input in the type of the model's weights. NumPy's default, for one, is float64."""
    weight = next(model.parameters(), None)
    return x.to(weight.dtype) if weight is not None and x.is_floating_point() else x


def find_head(model: nn.Module, x: Tensor, name: str | None = None) -> str | None:
    """The linear layer that runs last on `x`, if it gives the classes. The model must be in eval mode."""
    linear = {layer: n for n, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    if name is not None:
        check_choice("head (a torch.nn.Linear in the model)", name, list(linear.values()))
    calls: dict[str, Tensor] = {}
    with ExitStack() as hooks, torch.no_grad():
        for layer in linear:
            hooks.enter_context(
                layer.register_forward_hook(lambda m, _, y: calls.update({linear[m]: y.clone()}))
            )
        result = model(x)
    if name is not None:
        if (
            name in calls
            and isinstance(result, Tensor)
            and result.ndim == 2
            and calls[name].shape != result.shape
        ):
            raise OfuError(f"head={name!r} is not the last layer: the model gives {result.shape[1]} scores.")
        return name
    if not (returned := [t for t in _returned(result) if t.ndim == 2 and t.is_floating_point()]):
        # The model returns decisions, such as an argmax.
        return next(reversed(calls), None)
    givers = (next((n for n in reversed(calls) if _same_scores(calls[n], t)), None) for t in returned)
    heads = list(dict.fromkeys(n for n in givers if n is not None))
    if len(heads) > 1:
        message = (
            f"The model returns the outputs of {', '.join(heads)}. The first is taken; choose with head=."
        )
        warnings.warn(message, OfuWarning, stacklevel=2)
    return next(iter(heads), None)


def _same_scores(head: Tensor, returned: Tensor) -> bool:
    """Whether a model returns the head's output as it is, or as its softmax or log-softmax."""
    return head.ndim == 2 and any(alike(f, returned) for f in (head, head.softmax(1), head.log_softmax(1)))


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
            raise HeadNeeded(
                "This method needs the model's last linear layer, and none gives its output. Name it with "
                "head=, or use a method that only reweights, such as flhftl."
            )
        return self._head

    def feature_parameters(self) -> list[nn.Parameter]:
        in_head = set(self.head.parameters())
        return [parameter for parameter in self.model.parameters() if parameter not in in_head]

    def copy(self) -> "Network":
        """An independent copy with no gradients, for teachers and frozen references."""
        return Network(copy_of(self.model).requires_grad_(False), self.head_name)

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
                f"{[tuple(call.logits.shape) for call in calls]}. Name the last layer with head=."
            )
        return calls[0]


Forward = Callable[[Tensor], Output]
