"""The custom Lightning loop. This is the only file that uses Lightning's private names."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loops.prediction_loop import _PredictionLoop
from lightning.pytorch.trainer import call

from ofu.drivers.loop.deployed import Deployed
from ofu.drivers.loop.recorder import Recorder
from ofu.streams.batch import Batch, Stream


class AdaptationLoop(_PredictionLoop):
    """Streams batches through a `Deployed` module and hands each outcome to the recorder.

    SIGTERM and Ctrl-C let the current batch finish, save a checkpoint, and set `stopped_by`.
    """

    def __init__(self, trainer: Trainer, recorder: Recorder) -> None:
        super().__init__(trainer, inference_mode=False)
        self.recorder = recorder
        self.stopped_by: int | None = None

    def adapt(self, module: Deployed) -> None:
        self.trainer.predict_loop = self
        self.recorder.open(self.trainer.loggers)
        self.trainer.predict(module, _Counted(self.recorder.stream), return_predictions=False)

    def run(self) -> None:
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    handlers.callback(signal.signal, number, signal.signal(number, self._stop))
            super().run()
            self.recorder.close()

    def _stop(self, number: int, frame: Any) -> None:
        self.stopped_by = number

    def _predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int, dataloader_iter: Any) -> None:
        if self.stopped_by or self.trainer.received_sigterm:
            self.stopped_by = self.stopped_by or signal.SIGTERM
            raise StopIteration
        # Callbacks get the images alone: labels go to the recorder and nowhere else.
        call._call_callback_hooks(self.trainer, "on_predict_batch_start", batch.images, batch_idx)
        outcome = self.trainer.lightning_module.predict_step(batch)
        self.recorder.record(outcome)
        call._call_callback_hooks(
            self.trainer, "on_predict_batch_end", outcome.logits, batch.images, batch_idx
        )


class _Counted:
    """A stream with the length that it had at the start, for the progress bar."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.length = stream, stream.remaining()

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.stream)
