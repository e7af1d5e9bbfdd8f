"""T3A: classifying by prototypes made from the stream's most confident features."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.engine.adapter import Adapter
from ofu.engine.step import Step
from ofu.errors import OfuError, check_number
from ofu.maths.simplex import entropy
from ofu.nn.network import Network


class Supports(NamedTuple):
    directions: Tensor
    """(N, D): features of unit length."""
    labels: Tensor
    entropies: Tensor

    def joined(self, other: "Supports") -> "Supports":
        return Supports(*map(torch.cat, zip(self, other, strict=True)))

    def surest(self, count: int) -> "Supports":
        """In each class, the `count` of least entropy."""
        order = self.entropies.argsort(stable=True)
        labels, by_class = self.labels[order].sort(stable=True)
        ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels, labels)
        kept = order[by_class][ranks < count]
        return Supports(*(column[kept] for column in self))


class T3A(Adapter):
    """Replaces the last layer by class prototypes, without any gradient. Its scores are not calibrated.

    From Iwasawa and Matsuo, [Test-Time Classifier Adjustment Module for Model-Agnostic Domain
    Generalization](https://proceedings.neurips.cc/paper/2021/hash/1415fe9fea0fa1e45dddcff5682239a0-Abstract.h
    tml).

    Args:
        supports: How many features each class's prototype is made from.

    Example:
        ```python
        adapter = ofu.Online(model, "t3a", supports=20)
        ```
    """

    stateful = ("kept",)
    pooling = "split"

    def __init__(self, supports: int = 100) -> None:
        check_number("supports", supports, 1, whole=True)
        self.supports = supports

    def start(self) -> None:
        matrix = self.context.network.head_matrix()
        if self.context.network.readout.binary:
            # The scores (0, z) say the same as (−z/2, z/2), in which neither class has a row of zeros.
            matrix = matrix - matrix.mean(0)
        rows, bias = matrix[:, :-1], matrix[:, -1]
        # Each row supports its own class, whatever the layer would call it, so that no class starts empty.
        labels = torch.arange(len(rows), device=rows.device)
        self.kept = Supports(F.normalize(rows), labels, entropy(F.linear(rows, rows, bias)))

    def refine(self, step: Step) -> Tensor:
        features, logits = step.features.detach(), step.logits
        batch = Supports(F.normalize(features), logits.argmax(1), entropy(logits))
        step.records.put(kept := self.kept.joined(batch).surest(self.supports))
        sums = features.new_zeros(self.context.classes, features.shape[1])
        return features @ F.normalize(sums.index_add_(0, kept.labels, kept.directions)).T

    def observe(self, step: Step) -> None:
        self.kept = step.records.get(Supports) or self.kept

    def export(self, network: Network) -> None:
        raise OfuError("Cannot export: T3A adds each batch to its prototypes before it predicts that batch.")
