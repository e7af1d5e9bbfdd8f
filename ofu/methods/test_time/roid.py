"""ROID: learning from the certain and unusual images, with a steady pull back to the source weights."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.engine.adapter import Adapter
from ofu.engine.step import Step
from ofu.errors import OfuError, check_choice, check_number
from ofu.maths.simplex import entropy
from ofu.methods.test_time.augmentation import augmented, check_images
from ofu.methods.test_time.norm_statistics import NetworkWithRule, method_rule
from ofu.methods.test_time.tent import OPTIMISERS, Tent, class_weighted, cross_entropy
from ofu.nn.network import Network


def soft_likelihood_ratio(logits: Tensor, step: Step) -> Tensor:
    """−Σ_k u_k ln(u_k / (1 − u_k)), with u = min(p, 0.99). Its gradient stays large as p nears 1."""
    u = logits.softmax(1).clamp_max(0.99)
    return -class_weighted(u * (u / (1 - u) + 1e-5).log(), step)


def rescaled(values: Tensor) -> Tensor:
    """From 0 at the least value to 1 at the greatest. Equal values, as in a batch of one, all give 0."""
    low, high = values.aminmax()
    return (values - low) / (high - low).clamp_min(1e-12)


class ROID(Tent):
    """Trains on the images whose predictions differ most from the recent ones, weighted by their certainty.

    From Marsden, Döbler and Yang, [Universal Test-time Adaptation through Weight Ensembling, Diversity
    Weighting, and Prior Correction](https://arxiv.org/abs/2306.00650). The method `roid` is this adapter
    followed by `BatchPrior`.

    Args:
        lr: The learning rate.
        optimiser: "adam", or "sgd" with Nesterov momentum 0.9.
        pull: How far the weights move back toward the source's after each step.
        augment: Whether to add the loss that ties each prediction to that of an augmented view.

    Example:
        ```python
        adapter = ofu.Online(model, "roid", mean=mean, std=std, correction="add")
        ```
    """

    stateful = (*Tent.stateful, "recent")
    nesterov = True

    def __init__(
        self, lr: float = 1e-3, optimiser: str = "adam", pull: float = 0.01, augment: bool = True
    ) -> None:
        super().__init__(lr)
        check_choice("optimiser", optimiser, OPTIMISERS)
        check_number("pull", pull, 0, 1)
        self.algorithm, self.pull, self.augment = optimiser, pull, augment

    def start(self) -> None:
        super().start()
        context = self.context
        self.second_pass = NetworkWithRule(context, context.network, method_rule(context))
        self.origins = [parameter.detach().clone() for parameter in self.parameters]
        self.recent = torch.full((context.classes,), 1 / context.classes, device=context.device)

    def refine(self, step: Step) -> Tensor:
        if self.augment:
            check_images(step.inputs, "ROID", "augment=false")
        return step.logits

    def learn(self, step: Step) -> None:
        p = step.raw.detach().softmax(1)
        diversity = rescaled(1 - F.cosine_similarity(p, self.recent[None]))
        certainty = rescaled(-entropy(step.raw.detach()))
        kept = diversity >= diversity.mean()
        self.recent = self.recent.lerp(p.mean(0), 0.1)

        logits = step.raw[kept]
        losses = soft_likelihood_ratio(logits, step)
        if self.augment:
            view = augmented(self.context, step.inputs[kept], self.context.draw("views"), mild=True)
            other = self.second_pass(view).logits
            both_ways = cross_entropy(other, step, logits.softmax(1)) + cross_entropy(
                logits, step, other.softmax(1)
            )
            losses = losses + both_ways / 2
        self.descend((losses * (3 * diversity * certainty)[kept].exp()).sum() / len(p))
        with torch.no_grad():
            for parameter, origin in zip(self.parameters, self.origins, strict=True):
                parameter.lerp_(origin, self.pull)


class BatchPrior(Adapter):
    """ROID's correction of a prediction by the smoothed mean prediction r of its own batch.

    Args:
        correction: "multiply" scales each logit by r, as published. Its argmax is the published prediction,
            but its softmax is no useful probability. "add" is Bayes' rule: it adds ln r. "none" does nothing.
    """

    pooling = "split"

    def __init__(self, correction: str = "multiply") -> None:
        check_choice("correction", correction, ("multiply", "add", "none"))
        self.correction = correction

    def refine(self, step: Step) -> Tensor:
        if self.correction == "none":
            return step.logits
        mean, classes = step.logits.softmax(1).mean(0), step.logits.shape[1]
        smoothing = max(1 / len(step.logits), 1 / classes) / mean.max()
        prior = (mean + smoothing) / (1 + smoothing * classes)
        return step.logits * prior if self.correction == "multiply" else step.logits + prior.log()

    def export(self, network: Network) -> None:
        if self.correction != "none":
            raise OfuError(
                "Cannot export: ROID corrects each prediction from the rest of its batch. With "
                "correction=none and norm=frozen it does export."
            )
