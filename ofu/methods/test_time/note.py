"""NOTE: entropy minimisation on a memory that is balanced by predicted class."""

from dataclasses import replace

import torch
from torch import Tensor

from ofu.engine.step import Step
from ofu.errors import check_number
from ofu.limits import MAX_BATCH
from ofu.maths.reservoir import admit
from ofu.methods.test_time.norm_statistics import NetworkWithRule, method_rule
from ofu.methods.test_time.tent import Tent, cross_entropy


class NOTE(Tent):
    """Entropy minimisation on a memory of images that is balanced by predicted class.

    From Gong et al., [NOTE: Robust Continual Test-time Adaptation Against Temporal
    Correlation](https://arxiv.org/abs/2208.05117). The method `note` adds instance-aware BatchNorm.

    Args:
        lr: Adam's rate, on the normalisation layers.
        memory: How many images are kept.
        period: The number of stream images between updates. An update is one step on the memory's entropy.
        momentum: How far an update moves BatchNorm's running statistics toward the memory's.

    Example:
        ```python
        adapter = ofu.Online(model, "note", ods="do")
        ```
    """

    needs_graph = False
    stateful = (*Tent.stateful, "images", "held", "seen", "waiting")

    def __init__(self, lr: float = 1e-4, memory: int = 64, period: int = 64, momentum: float = 0.01) -> None:
        super().__init__(lr)
        check_number("memory", memory, 1, MAX_BATCH, whole=True)
        check_number("period", period, 1, whole=True)
        check_number("momentum", momentum, 0, 1)
        self.memory, self.period, self.momentum = memory, period, momentum

    def start(self) -> None:
        super().start()
        rule = replace(method_rule(self.context), batch=True, momentum=self.momentum)
        self.rehearse = NetworkWithRule(self.context, self.context.network, rule)
        self.waiting = 0
        self._empty(torch.empty(0, device=self.context.device))

    def _empty(self, like: Tensor) -> None:
        self.images = like.new_zeros(self.memory, *like.shape[1:])
        self.held: list[int] = []
        self.seen = [0] * self.context.classes

    def learn(self, step: Step) -> None:
        if self.images.shape[1:] != step.inputs.shape[1:]:
            self._empty(step.inputs)  # Images of another size cannot share a pass with these.
        # The network's own classes: refined ones would lean toward the class that dominates the stream.
        labels, draw, done = step.raw.argmax(1).tolist(), self.context.draw("memory"), 0
        while done < len(labels):
            end = min(len(labels), done + self.period - self.waiting)
            if writes := admit(self.held, self.seen, labels[done:end], self.memory, draw):
                index = torch.tensor([list(writes), list(writes.values())])
                slots, rows = index.to(self.images.device, non_blocking=True)
                self.images[slots] = step.inputs[done + rows].to(self.images.dtype)
            self.waiting, done = (self.waiting + end - done) % self.period, end
            if not self.waiting:
                logits = self.rehearse(self.images[: len(self.held)]).logits
                self.descend(cross_entropy(logits, step).mean())
