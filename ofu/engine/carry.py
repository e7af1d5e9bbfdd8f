"""What a stream keeps when its model is replaced by a new version."""

import torch
from torch import Tensor

from ofu.engine.context import Context
from ofu.engine.method import Method
from ofu.engine.saving import State


def carry_over(state: State, method: Method, context: Context) -> tuple[Tensor, list[str]]:
    """Hand each adapter its predecessor's state. The results are the class mix, and what has been dropped."""
    mix = state["prior" if "prior" in state else "mean_prediction"].to(context.source_prior)
    before, now = state["identity"].get("classes"), context.setup.describe()["classes"]
    named = before is not None and now is not None
    same_classes = before == now if named else len(mix) == context.classes
    same_method = state["identity"]["method"] == method.name and len(state["adapters"]) == len(
        method.adapters
    )
    dropped = ["the adapted weights"] if state["weights"] else []
    if same_classes and same_method:
        for adapter, saved in zip(method.adapters, state["adapters"], strict=True):
            dropped += adapter.carry_over(saved)
        return mix.clone(), dropped
    if not same_classes and not named:
        return context.source_prior.clone(), [
            *dropped,
            "the class mix and all else, since the classes differ",
        ]
    if not same_classes:
        mix = _by_name(dict(zip(before, mix.tolist(), strict=True)), now, context.source_prior)
    for adapter in method.adapters:
        adapter.assume_prior(mix)
    reason = "the method differs" if same_classes else "the classes differ"
    return mix.clone(), [*dropped, f"all but the class mix, since {reason}"]


def _by_name(shares: dict[str, float], classes: list[str], source_prior: Tensor) -> Tensor:
    """New classes get their share of the source data, and the others divide the rest as they did."""
    known = torch.tensor([name in shares for name in classes], device=source_prior.device)
    old = source_prior.new_tensor([shares.get(name, 0.0) for name in classes])
    if not old.sum() > 0:
        return source_prior.clone()
    return torch.where(known, old / old.sum() * source_prior[known].sum(), source_prior)
