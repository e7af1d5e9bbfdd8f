"""Putting an engine's prediction in the place of the network's own, for one step of someone else's code."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ofu.engine.engine import Engine, Prediction
from ofu.errors import OfuError
from ofu.inputs.examples import NoInputs
from ofu.inputs.screening import ModelFailed
from ofu.nn.network import Output, alike

HINT = (
    "Name the classifier with network=, or give inputs=, a function from a batch to the classifier's input."
)


class Interception:
    """Active from its creation until `close`. `inputs` gives the batch's images, if they are needed.

    Where the step calls a module that maps the images straight to the logits, the engine's pass stands in for
    that call. Otherwise the step's own pass runs and the head's output is replaced. The engine may then have
    other images than that pass had, and `verify` spends one more pass on finding out.
    """

    def __init__(self, engine: Engine, inputs: Callable[[], Tensor], verify: bool) -> None:
        self.engine, self.inputs, self.verify = engine, inputs, verify
        self.prediction: Prediction | None = None
        self._hooks, self._busy = ExitStack(), False
        self._x: Tensor | None = None
        self._answer: Tensor | None = None
        self._seen: list[Tensor] = []
        self._obstacle = "The host's step never ran the classifier, so nothing was adapted."
        if not engine.started:
            try:
                engine.start(inputs())
            except (ModelFailed, NoInputs) as error:  # The step may yet make of it what the network takes.
                self._obstacle = str(error)
        engine.hold_eager(self._hooks)
        if engine.started:
            self._attach()
        self._hooks.enter_context(
            engine.model.register_forward_pre_hook(self._note_input, prepend=True, with_kwargs=True)
        )

    def close(self) -> None:
        self._hooks.close()

    def result(self) -> Prediction:
        if self.prediction is None:
            raise OfuError(f"{self._obstacle} {HINT}")
        return self.prediction

    def _attach(self) -> None:
        engine = self.engine
        engine.open()
        for module in map(engine.model.get_submodule, engine.survey.entries):
            self._hooks.callback(_set_forward, module, vars(module).get("forward"))
            _set_forward(module, partial(self._stand_in, module.forward))
        for layer in engine.model.modules() if self.verify else ():
            if isinstance(layer, nn.Linear):
                self._hooks.enter_context(layer.register_forward_pre_hook(self._check_final))
        last = engine.model if engine.survey.head is None else engine.context.network.head
        self._hooks.enter_context(last.register_forward_hook(self._replace_output))

    def _note_input(self, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        x = next(iter((*arguments, *keywords.values())), None)
        if self._busy or not isinstance(x, Tensor):
            return
        if not self.engine.started:
            self._as_engine(self.engine.start, x)
            self._attach()
        self._x = x.clone()

    def _check_final(self, _: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not self._busy and arguments and arguments[0] is self._answer:
            raise OfuError(
                "The host's forward gives features, which its step then classifies. Give both parts: "
                "network=torch.nn.Sequential(backbone, head)."
            )

    def _as_engine(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """The engine's own passes go through the same modules, and must be let through."""
        self._busy = True
        try:
            with self.engine.working():
                return work(*arguments)
        finally:
            self._busy = False

    def _stand_in(self, forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if self._busy or keywords or len(arguments) != 1 or not isinstance(arguments[0], Tensor):
            return forward(*arguments, **keywords)
        return self._once(arguments[0], self._predict, arguments[0])

    def _replace_output(self, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> Tensor | None:
        if self._busy or output is self._answer:
            return None
        if not isinstance(output, Tensor):
            raise OfuError("The classifier returns no plain tensor. Name its last linear layer with head=.")
        features = output if self.engine.survey.head is None else arguments[0]
        return self._once(output, self._predict_after, features, output)

    def _once(self, mark: Tensor, predict: Callable[..., Prediction], *arguments: Tensor) -> Tensor:
        """A second call gets the same answer, if it shows the same input or the same raw logits."""
        if self.prediction is None:
            self._seen = [mark.clone()]
            self.prediction = self._as_engine(predict, *arguments)
            self._seen.append(self.prediction.raw)
        elif not any(alike(mark, seen) for seen in self._seen):
            raise OfuError(
                "The host calls its classifier twice in one batch, on different inputs. ofu adapts one pass."
            )
        self._answer = self.prediction.logits.to(torch.promote_types(mark.dtype, torch.float32), copy=True)
        return self._answer

    def _predict(self, x: Tensor, known: Output | None = None) -> Prediction:
        prediction = self.engine.predict(x, known)
        if not self.engine.setup.update_first:
            return prediction
        self.engine.update(prediction)
        return self.engine.predict(x, keep_graph=False)

    def _predict_after(self, features: Tensor, logits: Tensor) -> Prediction:
        x = self.inputs() if self._x is None else self._x
        own = Output(features.float().clone(), logits.float().clone())
        if self.verify and len(x) and not self._gives(x, own):
            raise OfuError(
                f"The host's step does more than pass the batch's images to the classifier. {HINT}"
            )
        return self._predict(x, None if self.engine.alters_model else own)

    def _gives(self, x: Tensor, output: Output) -> bool:
        """Whether the network, as it stands and with no adapter around it, maps `x` to `output`."""
        try:
            plain = self.engine.context.run(x.to(output.logits.device))
        except (RuntimeError, ValueError):
            return False
        exact = self.engine.precision.name in ("32-true", "64-true")
        return all(alike(a, b, 2e-3 if exact else 0.03) for a, b in zip(plain, output, strict=True))


def _set_forward(module: nn.Module, forward: Callable[..., Any] | None) -> None:
    vars(module).pop("forward", None)
    if forward is not None:
        vars(module)["forward"] = forward
