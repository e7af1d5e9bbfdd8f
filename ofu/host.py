"""Adaptation inside someone else's LightningModule and Trainer, through public hooks alone."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ofu.engine.adapter import Adapter
from ofu.engine.engine import Engine, Prediction, fits
from ofu.engine.examples import inputs_of
from ofu.engine.method import Method
from ofu.engine.precision import Precision
from ofu.errors import OfuError, check_choice, check_number
from ofu.methods import DEFAULT, Choice, make_method
from ofu.nn.network import Output, logits_in

STAGES = ("test", "predict")


class Adaptation(Callback):
    """Runs the Trainer's `Adapter` callbacks in `test` and `predict`, and holds their state and shared keywords.

    The host's own step runs unchanged: the output of its last linear layer is replaced by the adapted logits.
    `network` names the submodule that maps images to scores, if the LightningModule has no `forward`; `inputs`
    picks those images out of a batch. With `restore`, the host gets its weights back after each run.
    Signals go to the Trainer's loggers every `log_every` batches.
    """

    drives_adapters = True

    def __init__(
        self,
        *,
        network: str | None = None,
        inputs: Callable[[Any], Tensor] = inputs_of,
        restore: bool = False,
        log_every: int = 10,
        **keywords: Any,
    ) -> None:
        check_number("log_every", log_every, 1, whole=True)
        self.network, self.inputs, self.restore, self.log_every = network, inputs, restore, log_every
        self.method, self.shared = make_method([], keywords)
        self.engine: Engine | None = None
        self._saved: dict[str, Any] | None = None
        self._loaded = False
        self._hooks = ExitStack()
        self._busy = False
        self._forget_batch()

    @property
    def prior(self) -> Tensor:
        """The current estimate of the label marginal."""
        return self._started().prior.float()

    @property
    def signals(self) -> dict[str, float]:
        return self._started().signals()

    def export(self) -> nn.Module:
        """A plain copy of the host's network that predicts as the method now does."""
        if self.restore:
            raise OfuError(
                "With restore=True the adapted weights are gone from the host, so nothing can be exported."
            )
        return self._started().export()

    def reset(self) -> None:
        """Give the host its weights back and start anew."""
        if self.engine is not None:
            self.engine.restore_weights()
        self.engine = self._saved = None

    def _started(self) -> Engine:
        if self.engine is None or not self.engine.started:
            raise OfuError("Nothing has been adapted yet. Run trainer.test or trainer.predict first.")
        return self.engine

    def state_dict(self) -> dict[str, Any]:
        if self._saved is None and self.engine is not None:
            return self.engine.state_dict()
        return self._saved or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved, self._loaded = state_dict or None, True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage in STAGES and trainer.world_size > 1:
            raise OfuError(
                "ofu adapts on one device: DDP would split the stream among models that drift apart. Set devices=1."
            )

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.engine = self._saved = None  # Training makes a new source model.

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = self._network_of(pl_module)
        saved, loaded, self._loaded = self._saved, self._loaded, False
        if saved is not None and not loaded and not (saved["started"] and fits(saved, model.state_dict())):
            saved = None  # The host has been given other weights since the last run.
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        adapters = [callback for callback in callbacks if isinstance(callback, Adapter)]
        method: Method = self.method if adapters == self.method.adapters else make_method(adapters, {})[0]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        engine = Engine(model, method, self.shared, Precision(trainer.precision, pl_module.device, scaler))
        if saved is not None:
            engine.load_state_dict(saved)
        if not engine.started:
            engine.start_from_source()
        self.engine, self._saved = engine, None

    def _network_of(self, host: LightningModule) -> nn.Module:
        if self.network is not None:
            check_choice("network", self.network, [name for name, _ in host.named_modules()])
            return host.get_submodule(self.network)
        if type(host).forward is not LightningModule.forward:
            return host
        children = [child for child in host.children() if next(child.parameters(), None) is not None]
        if len(children) != 1:
            raise OfuError(
                "The LightningModule has no forward. Add one, or name the classifier with network=."
            )
        if self.shared.head is not None:
            name = next(name for name, child in host.named_children() if child is children[0])
            self.shared.head = self.shared.head.removeprefix(f"{name}.")
        return children[0]

    def _forget_batch(self) -> None:
        self._hooks.close()
        self._batch: Any = None
        self._x: Tensor | None = None
        self._first: tuple[Tensor, Prediction] | None = None

    def _before_batch(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: Any, **__: Any
    ) -> None:
        """Hooks are on the host only while its step runs."""
        engine = self.engine
        assert engine is not None
        self._batch = batch
        if not engine.started:
            engine.predict(self.inputs(batch), keep_graph=False)
        engine.open()
        network = engine.context.network
        last = network.model if network.head_name is None else network.head
        self._hooks.enter_context(network.model.register_forward_pre_hook(self._note_input))
        self._hooks.enter_context(last.register_forward_hook(self._replace_output))

    def _note_input(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if not self._busy and arguments and isinstance(arguments[0], Tensor):
            self._x = arguments[0]

    def _replace_output(self, module: nn.Module, arguments: tuple[Any, ...], output: Any) -> Tensor | None:
        if self._busy:
            return None
        logits = logits_in(output)
        if logits is not output or logits is None:
            raise OfuError(
                "The network has no last linear layer and returns no plain tensor. Name its head with head=."
            )
        if self._first is None:
            self._busy = True
            try:
                self._first = logits, self._predict(arguments[0], logits)
            finally:
                self._busy = False
        elif not _close(self._first[0], logits):
            raise OfuError(
                "The host calls its head twice in one batch, on different inputs. ofu adapts one pass a batch."
            )
        return self._first[1].logits.clone()

    def _predict(self, features: Tensor, logits: Tensor) -> Prediction:
        engine = self.engine
        assert engine is not None
        x = self.inputs(self._batch) if self._x is None else self._x
        # A host that bypasses the network's forward may have changed the images; compare once to find out.
        verify = self._x is None and engine.context.clock == 0
        known = None
        if not engine.alters_model and not verify:
            with engine.working():
                features = logits if engine.context.network.head_name is None else features
                known = Output(features.float().clone(), logits.float().clone())
        prediction = engine.predict(x, known)
        if (
            verify
            and not prediction.skipped
            and not engine.alters_model
            and not _close(prediction.raw, logits)
        ):
            raise OfuError(
                "The host's step changes the images before the network sees them. Give inputs=, a function that does the same."
            )
        if not engine.setup.update_first:
            return prediction
        engine.update(prediction)
        return engine.predict(x, keep_graph=False)

    def _after_batch(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        engine, first = self.engine, self._first
        assert engine is not None
        self._forget_batch()
        if first is None:
            raise OfuError(
                "The host's step never called the network's head, so nothing was adapted. Set network= or head=."
            )
        if not engine.setup.update_first:
            engine.update(first[1])
        if first[1].step is not None and engine.context.clock % self.log_every == 0 and trainer.loggers:
            signals = engine.signals() | marginal_signals("prior", engine.prior)
            for logger in trainer.loggers:
                logger.log_metrics(
                    {f"ofu/{name}": value for name, value in signals.items()}, engine.context.clock
                )

    def _finish(self, trainer: Trainer, *_: Any) -> None:
        self._forget_batch()
        if self.engine is None or self._saved is not None:
            return
        self.engine.close()
        self._saved = self.engine.state_dict()
        if self.restore:
            self.engine.restore_weights()
        for logger in trainer.loggers:
            logger.save()

    on_test_start = on_predict_start = _start
    on_test_batch_start = on_predict_batch_start = _before_batch
    on_test_batch_end = on_predict_batch_end = _after_batch
    on_test_end = on_predict_end = on_exception = _finish


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a.float(), b.float(), rtol=0.02, atol=0.01, equal_nan=True)


def marginal_signals(name: str, marginal: Tensor) -> dict[str, float]:
    """A scalar a class, for the first hundred classes."""
    return {f"{name}/{k}": share for k, share in enumerate(marginal[:100].tolist())}


def make_callbacks(method: Choice = DEFAULT, **keywords: Any) -> list[Callback]:
    """The callbacks that adapt a Trainer's model in `test` and `predict`: an `Adaptation`, then the adapters."""
    own = {
        name: keywords.pop(name) for name in ("network", "inputs", "restore", "log_every") if name in keywords
    }
    adaptation = Adaptation(**own)
    adaptation.method, adaptation.shared = make_method(method, keywords)
    return [adaptation, *adaptation.method.adapters]
