"""The LightningModule that adapt.py runs: a trained classifier under an engine."""

import copy
import time
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from ofu.engine.engine import Engine
from ofu.methods.label_shift.oracle import Oracle
from ofu.nn.network import Network
from ofu.nn.normalise import Normalisation
from ofu.streams.batch import Batch


class Outcome(NamedTuple):
    batch: Batch
    logits: Tensor
    source: Tensor | None
    """The frozen model's predictions, where they are wanted."""
    estimate: Tensor
    seconds: float


class Deployed(LightningModule):
    """Build it before the engine starts, while the model still has its source weights and no hooks."""

    def __init__(self, engine: Engine, normalisation: Normalisation, score_source: bool) -> None:
        super().__init__()
        self.engine, self.model, self.normalisation = engine, engine.model, normalisation
        self.score_source = score_source
        self.frozen = copy.deepcopy(engine.model).eval() if score_source and engine.alters_model else None
        self.oracles = [adapter for adapter in engine.adapters if isinstance(adapter, Oracle)]

    def predict_step(self, batch: Batch) -> Outcome:
        engine, device = self.engine, self.engine.precision.device
        x = self.normalisation(batch.images.to(device, non_blocking=True))
        if batch.reset:
            engine.reset()
        for oracle in self.oracles:
            assert batch.prior is not None
            oracle.reveal(batch.prior, batch.labels)
        began = time.perf_counter()
        prediction = engine.step(x)
        seconds = time.perf_counter() - began
        source = prediction.raw
        if self.frozen is not None and len(x):
            with torch.no_grad():
                source = engine.context.run(x, Network(self.frozen, engine.context.network.head_name)).logits
        return Outcome(
            batch,
            prediction.logits,
            source.argmax(1) if self.score_source else None,
            engine.prior.clone(),
            seconds,
        )
