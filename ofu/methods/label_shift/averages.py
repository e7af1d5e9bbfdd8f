"""Estimators that average BBSE's estimates: over all time, a window, or a learnt span."""

from torch import Tensor

from ofu.errors import OfuError, check_number
from ofu.maths.estimator import Estimator, Evidence


class FTH(Estimator):
    """Follow the history: the mean of all estimates, each weighted by its batch's size."""

    count: Tensor

    def start(self, source_prior: Tensor, horizon: int) -> None:
        super().start(source_prior, horizon)
        self.register_buffer("count", source_prior.new_zeros(()))

    def update(self, evidence: Evidence) -> None:
        size = len(evidence.probabilities)
        self.count += size
        self.marginal = self.marginal.lerp(evidence.estimate, size / self.count)


class FTFWH(Estimator):
    """Follow the fixed-window history: FTH over the last `window` batches."""

    estimates: Tensor
    sizes: Tensor

    def __init__(self, window: int = 100) -> None:
        super().__init__()
        check_number("window", window, 1, 100_000, whole=True)
        self.window = window

    def start(self, source_prior: Tensor, horizon: int) -> None:
        super().start(source_prior, horizon)
        self.register_buffer("estimates", source_prior.new_zeros(self.window, len(source_prior)))
        self.register_buffer("sizes", source_prior.new_zeros(self.window))

    def set_extra_state(self, state: int) -> None:
        """A state of format version 1 says nothing of its window, but for the size of its buffers."""
        if len(self.sizes) != self.window:
            raise OfuError(
                f"Cannot resume: the saved window of FTFWH is {len(self.sizes)}, but now it is {self.window}."
            )
        super().set_extra_state(state)

    def update(self, evidence: Evidence) -> None:
        slot = self.steps % self.window
        self.estimates[slot] = evidence.estimate
        self.sizes[slot].fill_(len(evidence.probabilities))
        self.marginal = self.sizes @ self.estimates / self.sizes.sum()


class FLHFTL(Estimator):
    """Follow the leading history, over experts that each average the estimates since their birth.

    Each step multiplies an expert's weight by exp(−alpha ‖its mean − s‖²), and a newborn gets 1/(t + 1).
    An expert born at step r·2^k, r odd, takes one of three slots kept for that k and lives until the slot
    is needed again, 3·2^(k+1) steps later. So O(log t) experts cover every span to within a constant factor.
    """

    SLOTS, LEVELS = 3, 40
    means: Tensor
    ages: Tensor
    weights: Tensor

    def __init__(self, alpha: float = 3.0) -> None:
        super().__init__()
        check_number("alpha", alpha)
        self.alpha = alpha

    def start(self, source_prior: Tensor, horizon: int) -> None:
        super().start(source_prior, horizon)
        experts = self.SLOTS * self.LEVELS
        self.register_buffer("means", source_prior.repeat(experts, 1))
        self.register_buffer("ages", source_prior.new_zeros(experts, 1))
        self.register_buffer("weights", source_prior.new_zeros(experts))
        self.weights[0] = 1

    def assume(self, marginal: Tensor) -> None:
        super().assume(marginal)
        self.means[0] = marginal

    def update(self, evidence: Evidence) -> None:
        birth = self.steps + 2
        used = self.SLOTS * birth.bit_length()
        means, ages, weights = self.means[:used], self.ages[:used], self.weights[:used]
        level = (birth & -birth).bit_length() - 1
        slot = self.SLOTS * level + (birth >> (level + 1)) % self.SLOTS

        miss = evidence.estimate - means
        weights[slot].zero_()
        weights.copy_((weights.log() - self.alpha * miss.square().sum(1)).softmax(0))
        ages += 1
        means += miss / ages
        # The newborn has seen nothing, so it starts from what the others believe.
        self.marginal = weights @ means
        weights *= 1 - 1 / birth
        weights[slot].fill_(1 / birth)
        means[slot] = self.marginal
        ages[slot].zero_()
