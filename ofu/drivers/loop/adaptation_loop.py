"""The custom Lightning loop. This is the only file that uses Lightning's private names."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.prediction_loop import _PredictionLoop
from lightning.pytorch.trainer import call

from ofu.drivers.loop.module import AdaptingClassifier
from ofu.drivers.loop.recorder import Recorder
from ofu.streams.batch import Batch, Stream

_REQUEUE_SIGNALS = [getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class AdaptationLoop(_PredictionLoop):
    """Streams batches through the module and hands each outcome to the recorder.

    SIGTERM and Ctrl-C let the current batch finish, save a checkpoint, and set `stopped_by`. A scheduler's
    signal to requeue also waits for the batch and a checkpoint, and then goes to whoever handles it.
    """

    def __init__(self, trainer: Trainer, recorder: Recorder) -> None:
        super().__init__(trainer, inference_mode=False)
        self.recorder = recorder
        self.stopped_by: int | None = None
        self._put_off: list[Callable[[], Any]] = []

    def adapt(self, module: AdaptingClassifier) -> None:
        self.trainer.predict_loop = self
        self.recorder.open(self.trainer.loggers)
        self.trainer.predict(module, _Sized(self.recorder.stream), return_predictions=False)

    def run(self) -> None:
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                ours: dict[Any, Any] = dict.fromkeys((signal.SIGTERM, signal.SIGINT), self._stop)
                for number in _REQUEUE_SIGNALS:
                    if callable(handler := signal.getsignal(number)):
                        ours[number] = functools.partial(self._requeue_later, handler)
                for number, handler in ours.items():
                    handlers.callback(signal.signal, number, signal.signal(number, handler))
            super().run()
            self.recorder.close()

    def _stop(self, number: int, frame: Any) -> None:
        self.stopped_by = number

    def _requeue_later(self, handler: Callable[[int, Any], Any], number: int, frame: Any) -> None:
        self._put_off.append(functools.partial(handler, number, frame))

    def _predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        while self._put_off:
            self.recorder.checkpoint()
            self._put_off.pop()()
        if self.stopped_by or self.trainer.received_sigterm:
            self.stopped_by = self.stopped_by or signal.SIGTERM
            raise StopIteration
        if not batch.samples:
            self.recorder.pause(batch)
            return
        # Callbacks get the images alone: labels go to the recorder and nowhere else.
        call._call_callback_hooks(self.trainer, "on_predict_batch_start", batch.images, batch_idx)
        outcome = self.trainer.lightning_module.predict_step(batch)
        self.recorder.record(outcome)
        call._call_callback_hooks(
            self.trainer, "on_predict_batch_end", outcome.logits, batch.images, batch_idx
        )


class _Sized:
    """A stream with a length, since Lightning reads ahead in one without. A lone image would then wait."""

    ENDLESS = 2**50

    def __init__(self, stream: Stream) -> None:
        self.stream, self.length = stream, stream.remaining()

    def __len__(self) -> int:
        return self.ENDLESS if self.length is None else self.length

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.stream)
