"""Adaptation inside someone else's LightningModule and Trainer, through public hooks alone."""

import copy
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from ofu.drivers.host.classifier import classifier_of
from ofu.drivers.host.intercept import Interception
from ofu.engine.adapter import Adapter
from ofu.engine.engine import Engine
from ofu.engine.precision import Precision
from ofu.engine.saving import fits
from ofu.errors import OfuError, check_number
from ofu.inputs.examples import inputs_of
from ofu.inputs.screening import ModelFailed
from ofu.methods import DEFAULT, Choice, make_method
from ofu.nn.network import is_compiled
from ofu.nn.state import set_weights, weights_of
from ofu.options import defaults_of

log = logging.getLogger(__name__)
STAGES = ("test", "predict")


class Adaptation(Callback):
    """Runs the Trainer's `Adapter` callbacks in `test` and `predict`, and holds their state and keywords.

    The host's own step runs unchanged, and gets the adapted logits from its classifier. `network` is that
    classifier, or its name in the host; by default the host, or its submodules if no `forward` takes images.
    `inputs` gives the classifier's input for a batch, where ofu cannot see it. With `restore`, the host gets
    its weights back after each run. Signals go to the Trainer's loggers every `log_every` batches.
    """

    drives_adapters = True

    def __init__(
        self,
        *,
        network: str | nn.Module | None = None,
        inputs: Callable[[Any], Tensor] = inputs_of,
        restore: bool = False,
        log_every: int = 10,
        **keywords: Any,
    ) -> None:
        check_number("log_every", log_every, 1, whole=True)
        if not callable(inputs):
            raise OfuError(f"inputs must be a function from a batch to its images, not {inputs!r}.")
        self.network, self.inputs, self.restore, self.log_every = network, inputs, restore, log_every
        self.method, self.shared = make_method([], keywords)
        self.engine: Engine | None = None
        self._saved: dict[str, Any] | None = None
        """The state between runs."""
        self._from_checkpoint = self._running = False
        self._modes: list[tuple[nn.Module, bool]] = []
        self._step: Interception | None = None

    @property
    def prior(self) -> Tensor:
        """The current estimate of the label marginal."""
        return self._started().prior.float().clone()

    @property
    def signals(self) -> dict[str, float]:
        """What can be watched without labels."""
        return self._started().signals()

    def export(self) -> nn.Module:
        """A plain copy of the host's classifier that predicts as the method now does."""
        engine = self._started()
        if self._saved is None:
            return engine.export()
        if not fits(self._saved, weights_of(engine.model)):
            raise OfuError("Cannot export: the host has been given other weights since it was adapted.")
        held = {name: t.clone() for name, t in weights_of(engine.model).items() if name in engine.initial}
        try:
            set_weights(engine.model, self._saved["weights"])
            return engine.export()
        finally:
            set_weights(engine.model, held)

    def reset(self) -> None:
        """Give the host its weights back and start anew. It may be called between the batches of a run."""
        engine, saved = self.engine, self._saved
        if engine is not None and self._running:
            engine.reset()
            return
        if engine is not None and saved is not None and fits(saved, weights_of(engine.model)):
            engine.restore_weights()
        self._forget()

    def _forget(self, *_: Any, **__: Any) -> None:
        self.engine = self._saved = None

    # Training makes a new source model, and a checkpoint brings its own state or none.
    on_fit_start = on_load_checkpoint = _forget

    def _started(self) -> Engine:
        if self.engine is None or not self.engine.started:
            raise OfuError("Nothing has been adapted yet. Run trainer.test or trainer.predict first.")
        return self.engine

    def state_dict(self) -> dict[str, Any]:
        return self.engine.state_dict() if self.engine and self._running else self._saved or {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.engine, self._saved, self._from_checkpoint = None, state_dict or None, True

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage not in STAGES:
            return
        if trainer.world_size > 1 or hasattr(trainer.strategy, "parallel_devices"):
            raise OfuError(
                "ofu adapts on one device: DDP would split the stream among models that drift apart. "
                'Test and predict with Trainer(devices=1, strategy="auto").'
            )
        # Lightning is about to call eval(), and undoes that only after a run that ends well.
        self._modes = [(module, module.training) for module in pl_module.modules()]

    def _start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model, setup, saved = classifier_of(pl_module, self.network), copy.copy(self.shared), self._saved
        if setup.head is not None:  # It may be named as in the host or as in the classifier.
            layer = dict(pl_module.named_modules()).get(setup.head)
            names = [name for name, module in model.named_modules() if module is layer]
            setup.head = names[0] if names else setup.head
        if saved is not None and not self._from_checkpoint and not fits(saved, weights_of(model)):
            log.info("The host has other weights than in the last run, so adaptation starts anew.")
            saved = None
        callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
        adapters = [callback for callback in callbacks if isinstance(callback, Adapter)]
        if self.method.adapters and not adapters:
            raise OfuError("The Trainer needs the whole list that ofu.make_callbacks returns.")
        method = self.method if adapters == self.method.adapters else make_method(adapters, {})[0]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.engine = None
        engine = Engine(model, method, setup, Precision(trainer.precision, pl_module.device, scaler))
        engine.compiled |= is_compiled(pl_module)
        if saved is not None:
            engine.load_state_dict(saved)
        try:
            if not engine.started:
                engine.start_from_source()
        except ModelFailed as error:
            raise OfuError(f"{error} If the classifier is a submodule, name it with network=.") from error
        self.engine, self._saved, self._from_checkpoint, self._running = engine, None, False, True
        self._logged = engine.context.clock if engine.started else 0
        self._verified: set[int] = set()

    def _before_batch(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        assert self.engine is not None
        self._step = Interception(
            self.engine, lambda: self.inputs(batch), dataloader_idx not in self._verified
        )

    def _after_batch(
        self,
        trainer: Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        engine, step, self._step = self.engine, self._step, None
        assert engine is not None and step is not None
        step.close()
        prediction = step.result()
        if prediction.step is not None:
            self._verified.add(dataloader_idx)
        if not engine.setup.update_first:
            engine.update(prediction)
        if engine.context.clock % self.log_every == 0:
            self._log(trainer, engine)

    def _log(self, trainer: Trainer, engine: Engine) -> None:
        if trainer.loggers and engine.context.clock != self._logged:
            self._logged = engine.context.clock
            signals = engine.signals() | marginal_signals("prior", engine.prior)
            for logger in trainer.loggers:
                logger.log_metrics({f"ofu/{name}": value for name, value in signals.items()}, self._logged)

    def _finish(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._step is not None:
            self._step.close()
        engine, running, self._step, self._running = self.engine, self._running, None, False
        if engine is None or not running or not engine.started:
            return
        engine.close()
        self._saved = engine.state_dict()
        if self.restore:
            engine.restore_weights()
        engine.signals()  # This reports skipped rows that were counted on the device.
        self._log(trainer, engine)
        for logger in trainer.loggers:
            logger.save()

    on_test_start = on_predict_start = _start
    on_test_batch_start = on_predict_batch_start = _before_batch
    on_test_batch_end = on_predict_batch_end = _after_batch
    on_test_end = on_predict_end = _finish

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        modes, self._modes = self._modes, []
        try:
            self._finish(trainer, pl_module)
        finally:
            for module, training in modes:
                module.training = training

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._modes = []


def marginal_signals(name: str, marginal: Tensor) -> dict[str, float]:
    """A scalar a class, for the first hundred classes."""
    return {f"{name}/{k}": share for k, share in enumerate(marginal[:100].tolist())}


@functools.cache
def _for_both_lightnings(kind: type) -> type:
    """A `pytorch_lightning` Trainer takes only subclasses of its own Callback."""
    from pytorch_lightning import Callback as Other

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (kind,), vars(self)

    if issubclass(kind, Other):
        return kind
    return type(kind.__name__, (kind, Other), {"__reduce_ex__": reduce, "__module__": kind.__module__})


def _blank(kind: type) -> Any:
    return object.__new__(_for_both_lightnings(kind))


def make_callbacks(method: Choice = DEFAULT, **keywords: Any) -> list[Callback]:
    """The callbacks that adapt a Trainer's model in `test` and `predict`: an `Adaptation`, then the adapters.

    The keywords are those of `Adaptation` and of `Online`, but `precision` and `device` are the Trainer's.
    """
    for name in ("precision", "device"):
        if name in keywords:
            raise OfuError(f"make_callbacks takes no {name}: it uses the Trainer's.")
    adaptation = Adaptation(
        **{name: keywords.pop(name) for name in defaults_of(Adaptation) if name in keywords}
    )
    adaptation.method, adaptation.shared = make_method(method, keywords)
    callbacks: list[Callback] = [adaptation, *adaptation.method.adapters]
    if "pytorch_lightning" in sys.modules:
        for callback in callbacks:
            kind: type = type(callback)
            callback.__class__ = _for_both_lightnings(kind)
    return callbacks
