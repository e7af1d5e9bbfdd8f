"""Autocast and the gradient scaler."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from ofu.errors import check_choice

SPELLINGS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
AUTOCAST = {"16-mixed": torch.float16, "bf16-mixed": torch.bfloat16}
WEIGHTS = {"32-true": None, "64-true": torch.float64, "16-true": torch.float16, "bf16-true": torch.bfloat16}


class Precision:
    """One of Lightning's precision settings. As there, `16-mixed` means bf16 on a CPU unless given a scaler."""

    def __init__(self, name: str | int, device: torch.device, scaler: GradScaler | None = None) -> None:
        self.name = SPELLINGS.get(str(name), str(name))
        check_choice("precision", self.name, [*WEIGHTS, *AUTOCAST])
        if self.name == "16-mixed" and scaler is None:
            if device.type == "cpu":
                self.name = "bf16-mixed"
            else:
                scaler = GradScaler(device.type)
        self.device, self.scaler = device, scaler

    def autocast(self) -> AbstractContextManager[Any]:
        # No cache: a cast that a host made without a graph would cut our gradients off from the weights.
        dtype = AUTOCAST.get(self.name)
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None, cache_enabled=False)

    def descend(self, optimiser: Optimizer, loss: Tensor) -> None:
        """One step on `loss`. Only the optimiser's own parameters get gradients, and none is left behind."""
        parameters = [p for group in optimiser.param_groups for p in group["params"]]
        optimiser.zero_grad()
        if self.scaler is None:
            torch.autograd.backward(loss, inputs=parameters)
            optimiser.step()
        else:
            torch.autograd.backward(self.scaler.scale(loss), inputs=parameters)
            self.scaler.step(optimiser)
            self.scaler.update()
        optimiser.zero_grad()
