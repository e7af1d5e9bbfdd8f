"""The stream's own class structure: which images lie close in feature space, and what they are called."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.nn.network import Output

NEIGHBOURS = 6
WIDEST = 1024
"""Longer feature vectors are folded to this length."""


def _signs(width: int, device: torch.device) -> Tensor:
    return (2 * torch.randint(2, (width,), generator=torch.Generator().manual_seed(0)) - 1.0).to(device)


def folded(features: Tensor) -> Tensor:
    """At most `WIDEST` sums of features with random signs: a count sketch, which nearly keeps distances."""
    if (width := features.shape[1]) <= WIDEST:
        return features
    signed = F.pad(features * _signs(width, features.device), (0, -width % WIDEST))
    return signed.view(len(features), -1, WIDEST).sum(1)


def unfolded(weights: Tensor, width: int) -> Tensor:
    """The weights on `width` features that act as these do on the `folded` ones."""
    if width <= WIDEST:
        return weights
    return weights.repeat(1, math.ceil(width / WIDEST))[:, :width] * _signs(width, weights.device)


class Rows(NamedTuple):
    """Past images as the network saw them. bfloat16 halves the memory, and cannot overflow."""

    features: Tensor
    logits: Tensor

    @classmethod
    def of(cls, output: Output) -> "Rows":
        features, logits = (part.detach().nan_to_num(0, 0, 0) for part in output)
        return cls(folded(features).bfloat16(), (logits - logits.amax(1, keepdim=True)).bfloat16())

    @classmethod
    def joined(cls, parts: "list[Rows]", limit: int) -> "Rows":
        """The latest `limit` rows of all the parts, in memory of their own."""
        return cls(*(torch.cat(column)[-limit:].clone() for column in zip(*parts, strict=True)))


def nearest(features: Tensor) -> Tensor:
    """(N, k): each row's nearest others, by the cosine about their mean. A small sample gets fewer."""
    units = F.normalize(features - features.mean(0), dim=1)
    count = min(NEIGHBOURS, max(2, len(units) // 16), len(units) - 1)
    return (units @ units.T).fill_diagonal_(-2).topk(count).indices


def debias(scores: Tensor, prior: Tensor) -> Tensor:
    """(K,): offsets to calibrated scores that move their mean prediction one step toward `prior`.

    A shift of the images favours some classes, but so does a true change of the mix. One step, and not
    Sinkhorn's whole iteration, tells them apart: it turns unsure predictions, and leaves the sure ones.
    """
    slack = 0.1 + len(prior) / len(scores) / 2  # The mean of a few images lacks some classes by chance.
    return ((1 + slack) * prior / (scores.softmax(1).mean(0) + slack * prior)).log()


def neighbours_mean(values: Tensor, graph: Tensor) -> Tensor:
    return F.embedding_bag(graph, values, mode="mean")


def coherence(features: Tensor, scores: Tensor, prior: Tensor) -> Tensor:
    """From 0 to 1: the mutual information between an image's class and its neighbours', over log K.

    It is the objective of invariant information clustering (Ji et al., https://arxiv.org/abs/1807.06653).
    Unsure predictions lower it, and so do predictions that ignore the clusters or crowd into a few classes.
    """
    own = (scores + debias(scores, prior)).softmax(1)
    if own.shape[1] > len(own):  # The other classes hold next to nothing, and would cost K².
        own = own[:, own.sum(0).topk(len(own)).indices]
    joint = own.T @ neighbours_mean(own, nearest(features))
    joint = (joint + joint.T) / (2 * joint.sum())
    entropies = torch.special.entr(joint.sum(0)).sum(), torch.special.entr(joint).sum()
    return (2 * entropies[0] - entropies[1]) / math.log(len(prior))


def variety(probabilities: Tensor) -> Tensor:
    """The entropy of the mean prediction, over the most that so many images could show."""
    return torch.special.entr(probabilities.mean(0)).sum() / math.log(max(2, min(probabilities.shape)))


def unsureness(scores: Tensor, graph: Tensor) -> Tensor:
    """(2,): the mean probability of the classes not predicted, and the share of neighbours that disagree."""
    top, labels = scores.softmax(1).max(1)
    return torch.stack([1 - top.mean(), (labels[graph] != labels[:, None]).float().mean()])
