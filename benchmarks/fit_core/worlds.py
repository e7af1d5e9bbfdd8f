"""Simulated classifiers and streams: clustered classes, seen through one random layer, in shifted domains.

The ranges are meant to cover what deployments meet, and were set so that the symptoms of the simulated
streams span those of real ones.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.maths.calibration import minimise


class Domain(NamedTuple):
    means: Tensor
    modes: Tensor
    noise: float
    warp: Tensor
    lift: Tensor
    settings: Tensor
    """What all classes share, such as a background or a speaker. These form clusters that are no class."""


class Order(NamedTuple):
    """A stream's labels. The rows of one episode have this share of their variance in common."""

    labels: Tensor
    episodes: Tensor | None = None
    shared: float = 0.0


class Outputs(NamedTuple):
    features: Tensor
    logits: Tensor
    labels: Tensor


class World:
    def __init__(self, seed: int) -> None:
        self.rng = rng = np.random.default_rng(seed)
        self.leaning = leaning = 3.0 if seed % 3 == 0 else 1.0
        """It scales what moves all classes alike, and so favours some of them."""
        uniform, normal = rng.uniform, self.normal
        self.classes = classes = int(rng.choice([2, 2, 2, 2, 3, 4, 5, 6, 7, 8, 10, 10, 16, 30] * 3 + [100]))
        self.rank = rank = int(
            rng.choice([4 if classes < 5 else 8, 8, 16, 32, 64, 64] + [64] * 3 * (classes > 10))
        )
        self.spectrum = F.normalize(torch.arange(1, rank + 1.0) ** -uniform(0, 0.7), dim=0) * rank**0.5
        distance = math.exp(uniform(0.65, 1.75) + 0.25 * math.log(classes / 2) * uniform())
        self.apart = F.normalize(self.spectrum ** uniform(), dim=0) * distance
        self.means = normal(classes, rank) * self.apart * (0.3 * normal(classes, 1)).exp()
        if classes == 2:
            axis = F.normalize(self.means.diff(dim=0)) * math.exp(uniform(0.2, 1.7))
            self.means = axis * torch.tensor([[0.5], [-0.5]]) + 0.3 * normal(1, rank) * self.apart
        self.tails, self.clumping = uniform(0, 0.5) * uniform(), uniform(0.1, 0.85)
        self.modes, width = (
            normal(classes, int(rng.choice([1, 3, 8, 30])), rank),
            int(rng.choice([48, 64, 96])),
        )
        # A trained network stretches the directions in which its classes differ.
        stretch = max(0, uniform(-1, 2.5)) * F.normalize(self.means - self.means.mean(0)).T / classes**0.5
        self.layer = normal(rank, width) / rank**0.5 + stretch @ normal(classes, width)
        self.bias, self.floor = normal(width) / 2, rng.choice([0, 0, -math.inf])
        self.even = np.full(classes, 1 / classes)
        self.mix = (
            rng.dirichlet(np.full(classes, rng.choice([0.8, 3, 10, 100, 100]))) + 0.15 * self.even
        ) / 1.15
        self.settings = normal(int(rng.choice([2, 3, 6, 20])), rank) * max(0, uniform(-0.1, 0.45)) * leaning
        self.home = self.domain(0)
        self.weight, self.offset = self._trained()

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self.rng.standard_normal(shape, dtype=np.float32))

    def domain(self, size: float) -> Domain:
        """A shift weakens what the head knows of the classes, parts them in new ways, and favours one."""
        uniform, normal, classes, rank = self.rng.uniform, self.normal, self.classes, self.rank
        centre = self.means.mean(0)
        means, kept = self.means - centre, math.exp(-size * uniform(0.1, 1.8))
        span, novel = (
            torch.linalg.qr(means.T).Q[:, : min(classes - 1, rank // 2)],
            normal(classes, rank) * self.apart,
        )
        novel = novel - novel @ span @ span.T * uniform(0.7, 1)
        known = (
            means * (0.3 * size * normal(classes, 1)).exp()
            + size * uniform(0.1, 0.5) * normal(classes, rank) * self.apart
        )
        known += size * uniform(0, 0.5) * means[self.rng.permutation(classes)] * (normal(classes, 1) > 0.25)
        moved = centre + kept * known + (1 - kept**2) ** 0.5 * uniform(0, 0.9) * novel
        moved += size * uniform(0.2, 0.7) * self.leaning**0.5 * kept**0.3 * normal(rank) * self.spectrum
        moved += (
            size**1.5
            * max(0, uniform(-0.1, 0.45))
            * self.leaning
            * kept**0.25
            * means[self.rng.integers(classes)]
        )
        novelty = min(1, size * uniform())
        return Domain(
            moved,
            (1 - novelty**2) ** 0.5 * self.modes + novelty * normal(*self.modes.shape),
            math.exp(size * uniform(-0.3, 0.3)) * kept ** uniform(0, 0.6),
            torch.eye(rank) + normal(rank, rank) * size * uniform(0, 0.3) / rank**0.5,
            size * uniform(0.1, 0.6) * normal(len(self.bias)),
            self.settings + size * max(0, uniform(-0.4, 1)) * normal(*self.settings.shape),
        )

    def features(self, domain: Domain, order: Order) -> Tensor:
        labels, shared, count = order.labels, order.shared, len(order.labels)
        episodes = order.episodes if order.episodes is not None and shared else torch.arange(count)

        def noise(width: int) -> Tensor:
            share = shared ** (0.5 * self.normal(width)).exp()
            own, common = self.normal(2, count, width)
            return own * (1 - share).sqrt() + common[episodes] * share.sqrt()

        mode = torch.from_numpy(self.rng.integers(domain.modes.shape[1], size=count))[episodes]
        within = self.clumping * domain.modes[labels, mode] + (1 - self.clumping**2) ** 0.5 * noise(self.rank)
        setting = torch.from_numpy(self.rng.integers(len(domain.settings), size=count))
        stays = 1 if order.episodes is None else int(self.rng.choice([1, 50, 300]))
        within = within + domain.settings[setting[episodes if stays == 1 else torch.arange(count) // stays]]
        latent = domain.means[labels] * (1 + 0.2 * noise(1))
        latent += within * domain.noise * self.spectrum * (self.tails * noise(1)).exp()
        hidden = (latent @ domain.warp @ self.layer + self.bias + domain.lift).clamp_min(self.floor)
        return hidden + 0.1 * noise(hidden.shape[1])

    def labels(self, count: int, mix: np.ndarray) -> Tensor:
        return torch.from_numpy(self.rng.choice(self.classes, count, p=mix))

    def outputs(self, domain: Domain, order: Order) -> Outputs:
        features = self.features(domain, order)
        return Outputs(features, features @ self.weight.T + self.offset, order.labels)

    def _trained(self) -> tuple[Tensor, Tensor]:
        labels = self.labels(500 + 20 * self.classes, self.mix if self.rng.random() < 0.8 else self.even)
        features, penalty = self.features(self.home, Order(labels)), 10 ** self.rng.uniform(-3, -1.3)
        centred, shapes = features - features.mean(0), ((self.classes, features.shape[1]), (self.classes,))
        weight, bias = (torch.zeros(shape, requires_grad=True) for shape in shapes)
        with torch.enable_grad():
            minimise(
                lambda: F.cross_entropy(centred @ weight.T + bias, labels) + penalty * weight.square().sum(),
                [weight, bias],
                15,
            )
        return weight.detach(), (bias - weight @ features.mean(0)).detach()

    def val(self) -> Outputs:
        """Now and then it comes in episodes, or is too small to show where the classes lie."""
        rng, run = self.rng, int(self.rng.choice([1] * 12 + [10]))
        count = int(rng.choice([250, 500, 1000])) + 10 * self.classes
        if self.classes > 10 and rng.random() < 0.3:
            return self.outputs(self.home, Order(torch.arange(2 * self.classes) % self.classes))
        episodes = torch.arange(count) // run
        return self.outputs(
            self.home,
            Order(self.labels(count, self.mix)[episodes], episodes, rng.uniform(0.3, 0.9) * (run > 1)),
        )

    def _near(self, mix: np.ndarray, concentration: float) -> np.ndarray:
        drawn = self.rng.dirichlet(concentration * self.classes * mix + 1e-3) + 1e-9
        return drawn / drawn.sum()

    def _episodes(self, count: int, span: float) -> Tensor:
        """Each row's episode, for episodes of about `span` rows."""
        lengths = torch.from_numpy(1 + (span * self.rng.gamma(2, 0.5, count)).astype(np.int64))
        lengths = lengths[: int((lengths.cumsum(0) < count).sum()) + 1]
        return torch.arange(len(lengths)).repeat_interleave(lengths)[:count]

    def order(self) -> Order:
        """Now and then the episodes have their own pace, as the light or the weather has."""
        order, rng = self._labelled(), self.rng
        if rng.random() > (0.12 if order.episodes is None else 0.4):
            return order
        span = math.exp(rng.uniform(0.7, 5.8))
        return Order(order.labels, self._episodes(len(order.labels), span), rng.uniform(0.1, 1) ** 0.5)

    def _labelled(self) -> Order:
        """A lasting class mix, and steady draws from it, jumps about it, runs of one class, or a drift."""
        rng, count = self.rng, int(self.rng.choice([256, 512, 1024, 1024, 1280]))
        top, skewed = rng.uniform(0.75, 1), self._near(self.even, math.exp(rng.uniform(-0.7, 1.3)))
        one_class = top * np.eye(self.classes)[rng.integers(self.classes)] + (1 - top) * self.mix
        lasting = rng.choice(5, p=[0.38, 0.17, 0.25, 0.14, 0.06])
        mix = [self.mix, self.even, skewed, one_class, self._near(self.mix, 0.3)][lasting]
        kind = rng.choice(["steady", "jumps", "runs", "drift"], p=[0.42, 0.21, 0.32, 0.05])
        if kind == "steady":
            return Order(self.labels(count, mix))
        if kind == "drift":
            phase = np.sin(np.arange(count) * math.pi / rng.uniform(100, 600))[:, None] ** 2
            mixes = self._near(mix, 0.3) * phase + self._near(mix, 0.3) * (1 - phase)
            return Order(torch.from_numpy((mixes.cumsum(1)[:, :-1] < rng.random((count, 1))).sum(1)))
        span, concentration = (
            math.exp(rng.uniform(3.4 if kind == "jumps" else 0.7, 5.8)),
            math.exp(rng.uniform(-2, 0.5)),
        )
        episodes = self._episodes(count, span)
        lengths = episodes.bincount()
        if kind == "runs":
            return Order(
                self.labels(len(lengths), mix)[episodes],
                episodes,
                rng.uniform(0, 0.97) * (rng.random() < 0.75),
            )
        mix = self.mix if lasting > 1 and rng.random() < 0.5 else mix
        labels = torch.cat(
            [self.labels(length, self._near(mix, concentration)) for length in lengths.tolist()]
        )
        return Order(labels, episodes, rng.uniform(0, 0.5) * (rng.random() < 0.3))

    def streams(self, count: int) -> Iterator[tuple[Outputs, float]]:
        """Each with the size of its shift, which is 0 for one in five."""
        for _ in range(count):
            size = 0.0 if self.rng.random() < 0.22 else self.rng.uniform(0.05, 1.4)
            yield self.outputs(self.domain(size) if size else self.home, self.order()), size
