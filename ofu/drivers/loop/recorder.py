"""Everything that a run keeps: scores, predictions, logs, and the checkpoint that ties them together."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from ofu import storage
from ofu.drivers.host.adaptation import marginal_signals
from ofu.drivers.loop.deployed import Outcome
from ofu.drivers.loop.predictions import PredictionFile
from ofu.drivers.loop.scores import Scores
from ofu.engine.engine import Engine
from ofu.errors import check_number
from ofu.streams.batch import Stream


class Recorder:
    """Outcomes are held until a step that logs, so the steps between never wait for a GPU.

    `protocol` is saved with the checkpoint, for a resumed run to compare itself with.
    """

    FLUSH_SECONDS = 2

    def __init__(
        self,
        out: Path,
        engine: Engine,
        stream: Stream,
        classes: Sequence[str],
        protocol: dict[str, Any],
        log_every: int | None = None,
        checkpoint_every: int | None = None,
        checkpoint_seconds: float = 30,
    ) -> None:
        self.log_every = (
            (1 if engine.precision.device.type == "cpu" else 20) if log_every is None else log_every
        )
        check_number("log_every", self.log_every, 1, whole=True)
        check_number("checkpoint_seconds", checkpoint_seconds)
        if checkpoint_every is not None:
            check_number("checkpoint_every", checkpoint_every, 1, whole=True)
        self.checkpoint_every, self.checkpoint_seconds = checkpoint_every, checkpoint_seconds
        self.path, self.engine, self.stream, self.protocol = out / "adapter.ckpt", engine, stream, protocol
        self.scores = Scores(len(classes))
        self.predictions = PredictionFile(out / "predictions.csv", classes, stream.labelled)
        self.loggers: Sequence[Logger] = []
        self.seconds = 0.0
        self._held: list[Outcome] = []
        self._saved_at = self._flushed_at = time.monotonic()

    def resume(self, state: dict[str, Any]) -> None:
        self.stream.load_state_dict(state["stream"])
        self.scores.load_state_dict(state["scores"])
        self.predictions.load_state_dict(state["predictions"])
        self.seconds = state["seconds"]

    def open(self, loggers: Sequence[Logger]) -> None:
        self.loggers = loggers
        if not self.path.exists():
            self.checkpoint()  # From here on, a kill at any moment leaves a run that resumes.
        self.predictions.open()

    def record(self, outcome: Outcome) -> None:
        self._held.append(outcome)
        done, now = outcome.batch.step + 1, time.monotonic()
        if done % self.log_every == 0:
            self._write()
        if now - self._saved_at >= self.checkpoint_seconds or (
            self.checkpoint_every and done % self.checkpoint_every == 0
        ):
            self.checkpoint()
        elif now - self._flushed_at >= self.FLUSH_SECONDS:
            self._flush_logs()

    def _write(self) -> None:
        held, self._held = self._held, []
        metrics: dict[str, float] = {}
        for batch, logits, source, estimate, seconds in held:
            self.stream.done(batch)
            if not len(logits):
                continue
            estimate = estimate.cpu()
            self.seconds += seconds
            scored = self.scores.add(batch, logits.cpu(), None if source is None else source.cpu(), estimate)
            self.predictions.write(batch, *scored)
            metrics = self.scores.running(batch.corruption) | marginal_signals("prior", estimate)
            if batch.prior is not None:
                metrics |= marginal_signals("true_prior", batch.prior)
        if metrics:
            metrics |= self.engine.signals() | {"seconds": self.seconds}
            for logger in self.loggers:
                logger.log_metrics(metrics, self.stream.position - 1)

    def _flush_logs(self) -> None:
        for logger in self.loggers:
            logger.save()
        self._flushed_at = time.monotonic()

    def checkpoint(self) -> None:
        self._write()
        self._flush_logs()
        run = {
            "protocol": self.protocol,
            "stream": self.stream.state_dict(),
            "scores": self.scores.state_dict(),
            "predictions": self.predictions.state_dict(),
            "seconds": self.seconds,
        }
        storage.write(self.engine.state_dict() | {"run": run}, self.path)
        self._saved_at = time.monotonic()

    def close(self) -> None:
        self.checkpoint()
        self.predictions.close()

    def summary(self) -> dict[str, Any]:
        unreadable = self.stream.unreadable()
        return {
            **self.scores.summary(),
            "steps": self.stream.position,
            "seconds": self.seconds,
            "skipped": len(unreadable),
            "skipped_files": unreadable,
            "prior": self.engine.prior.tolist(),
            "signals": self.engine.signals(),
        }
