"""How the label marginal moves over a simulated stream."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ofu.errors import OfuError, check_number
from ofu.seeding import derive_seed, generator

End = str | int | Sequence[float]


@dataclass(frozen=True)
class Timeline:
    source_prior: Tensor
    horizon: int
    """T, which sets the pace. A stream may run on past it."""
    segments: int
    seed: int

    @property
    def classes(self) -> int:
        return len(self.source_prior)

    def segment(self, step: int) -> int:
        return step * self.segments // self.horizon

    def one_hot(self, k: int) -> Tensor:
        return (torch.arange(self.classes) == k).double()


class Shift:
    """No shift: the source marginal throughout."""

    def start(self, timeline: Timeline) -> None:
        self.timeline = timeline

    def marginal(self, step: int) -> Tensor:
        return self.timeline.source_prior


class _Events:
    """Counts events that each step has with a fixed probability. Steps asked for in order cost O(1)."""

    def __init__(self, probability: float, seed: int) -> None:
        self.probability, self.seed, self.step, self.count = probability, seed, 0, 0

    def until(self, step: int) -> int:
        if step < self.step:
            self.step = self.count = 0
        while self.step < step:
            self.step += 1
            self.count += derive_seed(self.seed, "event", self.step) < self.probability * 2**63
        return self.count


class Blend(Shift):
    """q_t = α_t q + (1 − α_t) q′. Each end is "uniform", "source", a class's number, or a list of shares."""

    def __init__(self, q: End = "uniform", q_prime: End = 0) -> None:
        self.given = q, q_prime

    def start(self, timeline: Timeline) -> None:
        super().start(timeline)
        self.period = math.isqrt(timeline.horizon)
        self.q, self.q_prime = (self._end(end) for end in self.given)

    def _end(self, end: End) -> Tensor:
        classes = self.timeline.classes
        if end == "source":
            return self.timeline.source_prior
        if isinstance(end, int) and 0 <= end < classes:
            return self.timeline.one_hot(end)
        shares = [1] * classes if end == "uniform" else end
        if isinstance(shares, list | tuple) and len(shares) == classes:
            for share in shares:
                check_number("Each share in an end of the shift", share)
            if sum(shares) > 0:
                return torch.tensor(shares, dtype=torch.float64) / sum(shares)
        raise OfuError(
            f"An end of the shift must be uniform, source, a class from 0 to {classes - 1}, or {classes} "
            f"shares, not {end!r}."
        )

    def alpha(self, step: int) -> float:
        raise NotImplementedError

    def marginal(self, step: int) -> Tensor:
        return torch.lerp(self.q_prime, self.q, self.alpha(step))


class Sinusoidal(Blend):
    def alpha(self, step: int) -> float:
        return math.sin(math.pi * (step % self.period) / self.period)


class Square(Blend):
    def alpha(self, step: int) -> float:
        return step // self.period % 2


class Monotone(Blend):
    def alpha(self, step: int) -> float:
        return min(1, step / self.timeline.horizon)


class Bernoulli(Blend):
    """α is a bit that flips with probability 1/√T."""

    def start(self, timeline: Timeline) -> None:
        super().start(timeline)
        self.flips = _Events(timeline.horizon**-0.5, timeline.seed)

    def alpha(self, step: int) -> float:
        return self.flips.until(step) % 2


class OpenWorld(Shift):
    """One class is `gamma` times as likely as each other one, and it changes with the segment."""

    def __init__(self, gamma: float = 10) -> None:
        check_number("shift.gamma", gamma, above=True)
        self.gamma = gamma

    def start(self, timeline: Timeline) -> None:
        super().start(timeline)
        self.order = torch.randperm(timeline.classes, generator=generator(timeline.seed, "major")).tolist()

    def marginal(self, step: int) -> Tensor:
        major = self.order[self.timeline.segment(step) % len(self.order)]
        return (1 + (self.gamma - 1) * self.timeline.one_hot(major)) / (self.gamma + len(self.order) - 1)


class ClassSorted(Shift):
    """One class at a time, in order, `passes` times over the horizon."""

    def __init__(self, passes: int = 1) -> None:
        check_number("shift.passes", passes, 1, whole=True)
        self.passes = passes

    def marginal(self, step: int) -> Tensor:
        timeline = self.timeline
        return timeline.one_hot(step * timeline.classes * self.passes // timeline.horizon % timeline.classes)


class DirichletJumps(Shift):
    """With probability `hazard` a step, the marginal is drawn anew from a symmetric Dirichlet."""

    def __init__(self, concentration: float = 0.3, hazard: float = 0.02) -> None:
        check_number("shift.concentration", concentration, above=True)
        check_number("shift.hazard", hazard, 0, 1)
        self.concentration, self.hazard = concentration, hazard

    def start(self, timeline: Timeline) -> None:
        super().start(timeline)
        self.jumps = _Events(self.hazard, timeline.seed)

    def marginal(self, step: int) -> Tensor:
        draw = np.random.default_rng(derive_seed(self.timeline.seed, "dirichlet", self.jumps.until(step)))
        return torch.from_numpy(draw.dirichlet([self.concentration] * self.timeline.classes))


SHIFTS: dict[str, type[Shift]] = {
    "none": Shift,
    "sinusoidal": Sinusoidal,
    "bernoulli": Bernoulli,
    "square": Square,
    "monotone": Monotone,
    "open_world": OpenWorld,
    "class_sorted": ClassSorted,
    "dirichlet": DirichletJumps,
}
