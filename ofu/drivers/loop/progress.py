"""The progress bar of an adaptation run."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm.auto import tqdm

from ofu.drivers.loop.scores import Scores


class Progress(Callback):
    """Shows the running errors, or the confidence where there are no labels."""

    def __init__(self, scores: Scores, batches: int | None) -> None:
        self.scores, self.batches = scores, batches

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar = tqdm(desc="Adapting", total=self.batches, unit="batch", mininterval=0.5)

    def on_predict_batch_end(self, *_: Any, **__: Any) -> None:
        if self.bar.update():
            running = self.scores.running("")
            shown: list[str] = [key for key in ("error", "source_error") if key in running] or ["confidence"]
            self.bar.set_postfix({key: f"{running.get(key, 0):.1%}" for key in shown})

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
