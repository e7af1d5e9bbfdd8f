"""The LightningModule that trains a classifier on a supervised plus a self-supervised loss."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor
from torchmetrics.classification import MulticlassAccuracy

from ofu.errors import OfuError, check_choice, check_number, check_switch
from ofu.nn.augment import shift_and_flip
from ofu.nn.modes import batch_norms
from ofu.nn.network import Network, Output
from ofu.nn.normalise import Normalisation
from ofu.nn.objectives import Objective
from ofu.seeding import derive_seed, generator
from ofu.training.probe import linear_probe


class Classifier(LightningModule):
    """Minimises cross-entropy + `ssl_weight` × the objective. Batches are (uint8 images, labels).

    The objective sees `ssl_share` of each batch. The rate rises for `warmup` of the run, then falls along
    a cosine. With `probe`, the head is first fitted to the frozen features. With `freeze_norm`, BatchNorm
    keeps its statistics, which a pretrained model has measured on far more images.
    """

    def __init__(
        self,
        network: Network,
        normalisation: Normalisation,
        objective: Objective | None = None,
        layout: torch.memory_format = torch.contiguous_format,
        *,
        optimiser: str = "sgd",
        lr: float = 0.1,
        weight_decay: float = 1e-3,
        warmup: float = 0.15,
        label_smoothing: float = 0.0,
        shift: float = 0.0625,
        flip: bool = True,
        probe: bool = False,
        freeze_norm: bool = False,
        ssl_weight: float = 1.0,
        ssl_share: float = 0.25,
        seed: int = 0,
    ) -> None:
        super().__init__()
        check_choice("optimiser", optimiser, ("sgd", "adamw"))
        for name, value in {"lr": lr, "weight_decay": weight_decay, "ssl_weight": ssl_weight}.items():
            check_number(name, value)
        for name, value in {"warmup": warmup, "label_smoothing": label_smoothing, "shift": shift}.items():
            check_number(name, value, 0, 1)
        check_number("ssl_share", ssl_share, 0, 1, above=True)
        check_switch("probe", probe)
        check_switch("freeze_norm", freeze_norm)
        self.probe, self.freeze_norm, self.layout = probe, freeze_norm, layout
        self.optimiser, self.lr, self.weight_decay, self.warmup = optimiser, lr, weight_decay, warmup
        self.label_smoothing, self.shift, self.flip = label_smoothing, shift, flip
        self.ssl_weight, self.ssl_share, self.seed = ssl_weight, ssl_share, seed
        self.network, self.model, self.normalisation = network, network.model, normalisation
        self.objective = objective
        if objective is not None:
            objective.build(network)
            objective.follow(network, momentum=0)
        self.classes = max(2, network.head.out_features)
        self.accuracy = MulticlassAccuracy(self.classes, average="micro", validate_args=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self._laid_out(self.normalisation(images))).logits

    def _laid_out(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=self.layout)

    def on_fit_start(self) -> None:
        if not self.probe or self.trainer.ckpt_path is not None:
            return
        images = self.trainer.datamodule.sets["train"]  # type: ignore[attr-defined]
        matrix = linear_probe(self.network, self.normalisation, images, self.classes)
        self.network.write_head(self.trainer.strategy.broadcast(matrix.cpu()).to(self.device))

    def on_train_epoch_start(self) -> None:
        for norm in batch_norms(self.model) if self.freeze_norm else ():
            norm.eval()
        # Dropout draws from the global generator; this makes a resumed run draw the same.
        torch.manual_seed(derive_seed(self.seed, "epoch", self.current_epoch, self.global_rank))

    def training_step(self, batch: tuple[Tensor, Tensor], index: int) -> Tensor:
        images, labels = batch
        draw = generator(self.seed, "train", self.current_epoch, index, self.global_rank)
        x = self._laid_out(self.normalisation(shift_and_flip(images, draw, self.shift, self.flip)))
        count = max(2, round(self.ssl_share * len(x)))
        if self.objective is None:
            logits, auxiliary = self.network(x).logits, None
        else:
            chosen = x[:count]
            views, targets = self.objective.pose(chosen, self.normalisation, draw)
            # One pass over images and views, so that BatchNorm's statistics are those of both.
            output = self.network(x if views is chosen else self._laid_out(torch.cat([x, views])))
            posed = output if views is chosen else Output(*(part[len(x) :] for part in output))
            logits, auxiliary = output.logits[: len(x)], self.objective(posed, targets)
        loss = F.cross_entropy(logits.float(), labels, label_smoothing=self.label_smoothing)
        self.log("train/loss", loss, prog_bar=True)
        if auxiliary is None:
            return loss
        self.log("train/ssl_loss", auxiliary)
        return loss + self.ssl_weight * auxiliary

    def on_train_batch_end(self, *_: Any) -> None:
        if self.objective is not None:
            self.objective.follow(self.network)

    def validation_step(self, batch: tuple[Tensor, Tensor], index: int) -> None:
        images, labels = batch
        logits = self(images).float()
        self.accuracy.update(logits, labels)
        self.log("val/accuracy", self.accuracy, prog_bar=True)
        self.log("val/loss", F.cross_entropy(logits, labels), batch_size=len(labels), sync_dist=True)

    def on_train_epoch_end(self) -> None:
        if not all(weight.isfinite().all() for weight in self.parameters()):
            raise self.diverged(f"in epoch {self.current_epoch + 1}")

    def diverged(self, when: str) -> OfuError:
        return OfuError(f"Training diverged {when}. Lower the rate, now {self.lr}.")

    def configure_optimizers(self) -> Any:
        trained = [p for p in self.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": self.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        optimiser: torch.optim.Optimizer
        if self.optimiser == "sgd":
            optimiser = torch.optim.SGD(groups, self.lr, momentum=0.9, nesterov=True)
        else:
            optimiser = torch.optim.AdamW(groups, self.lr)
        total = max(1, self.trainer.estimated_stepping_batches)
        rising = max(1, round(self.warmup * total))

        def share(step: int) -> float:
            if step < rising:
                return (step + 1) / rising
            return (1 + math.cos(math.pi * min(1, (step - rising) / max(1, total - rising)))) / 2

        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, share)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
