"""The base of every piece of an adaptation method."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ofu.engine.step import Step
from ofu.errors import OfuError
from ofu.nn.network import Forward, Network, Output
from ofu.nn.state import pack, unpack

if TYPE_CHECKING:
    from ofu.engine.context import Context


class Adapter(Callback):
    """One piece of a method. A method is a list of these, which the engine calls in order.

    For each batch: `forward` and `refine` make the prediction and change no state. Then `observe`, `learn`
    and `refit` run, each for all adapters before the next. Only `learn` runs with gradients on.
    """

    context: "Context"
    """Set before `start`."""
    stateful: tuple[str, ...] = ()
    """Attributes to save: tensors, modules, optimisers, networks, numbers, and lists or dicts of tensors."""
    needs: tuple[str, ...] = ()
    """Source data that must be given: "val", "train", or "source" for either."""
    needs_graph = False
    """Whether `learn` differentiates `step.raw`."""
    alters_model = False
    """Whether the network's own output may differ from the frozen model's."""

    def check(self, model: nn.Module) -> None:
        """Refuse a model that this adapter cannot work on, before anything is changed."""

    def start(self) -> None:
        """Create all state afresh. The model has its source weights, is in eval mode, and has no hooks."""

    def install(self, undo: ExitStack) -> None:
        """Add hooks, with their removal in `undo`; set modes and `requires_grad`, which are restored."""

    def forward(self, x: Tensor, proceed: Forward) -> Output:
        """Wrap the network's pass over a stream batch."""
        return proceed(x)

    def refine(self, step: Step) -> Tensor:
        """Better logits than `step.logits`."""
        return step.logits

    def observe(self, step: Step) -> None:
        """Update estimates from the batch."""

    def learn(self, step: Step) -> None:
        """Update the network's weights."""

    def refit(self, step: Step) -> None:
        """Bring the rest into line with the new weights."""

    def failed(self) -> None:
        """Called instead of the three updates when a finite batch gave no finite output at all."""

    @property
    def prior(self) -> Tensor | None:
        """The label marginal, if this adapter estimates it."""
        return None

    def signals(self) -> dict[str, Tensor | float]:
        """Scalars to log."""
        return {}

    def export(self, network: Network) -> None:
        """Change a plain copy of the current network so that it predicts as this adapter now does."""
        if type(self).refine is not Adapter.refine or type(self).forward is not Adapter.forward:
            raise OfuError(
                f"Cannot export: {type(self).__name__} changes predictions, and puts none of it in weights."
            )

    def state(self) -> dict[str, Any]:
        return {name: pack(getattr(self, name)) for name in self.stateful}

    def load_state(self, state: dict[str, Any]) -> None:
        for name in self.stateful:
            setattr(self, name, unpack(state[name], getattr(self, name), self.context.device))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if not any(getattr(callback, "drives_adapters", False) for callback in callbacks):
            raise OfuError(
                f"{type(self).__name__} needs an ofu.Adaptation among the Trainer's callbacks to run it. "
                "ofu.make_callbacks([...]) adds one."
            )
