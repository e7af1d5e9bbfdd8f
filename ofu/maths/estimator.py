"""What an online estimator of the label marginal receives, and what it must do."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ofu.options import RecordsArguments


class Evidence(NamedTuple):
    """One unlabeled batch, in float64."""

    probabilities: Tensor
    """(B, K): the calibrated posterior under the source marginal, before any reweighting."""
    estimate: Tensor
    """(K,): BBSE's unbiased estimate s of the batch's mix, which can be negative. An estimator that sets
    `uses_confusion = False` gets the mean probability here."""


class Estimator(RecordsArguments, nn.Module):
    """Evidence in, label marginal out. All state lives in buffers, and in `steps`.

    The simplest subclass overrides only `update`, and there assigns `self.marginal`.
    """

    uses_confusion = True
    uses_examples = False
    """Whether `fit` is to be called."""

    of_the_model: tuple[str, ...] = ()
    """The buffers that describe the model rather than the stream, which a new model version does not take."""

    source_prior: Tensor
    marginal: Tensor
    """(K,): the estimate for the next batch. It is projected onto the simplex before use."""
    steps: int
    """Batches before the one that `update` is given."""

    def start(self, source_prior: Tensor, horizon: int) -> None:
        """Forget everything. `horizon` is the nominal length of the stream."""
        self.register_buffer("source_prior", source_prior)
        self.register_buffer("marginal", source_prior.clone())
        self.steps = 0

    def fit(self, probabilities: Tensor, labels: Tensor) -> None:
        """Take in held-out source predictions, at the start and whenever the model has been refitted."""

    def update(self, evidence: Evidence) -> None:
        raise NotImplementedError

    def observe(self, evidence: Evidence) -> None:
        self.update(evidence)
        self.steps += 1

    def peek(self, probabilities: Tensor) -> Tensor | None:
        """A marginal on the simplex, (K,) or (B, K), that lets a batch inform its own prediction.

        It changes no state. None means predicting with `marginal`.
        """
        return None

    @property
    def peeks(self) -> bool:
        """Whether `peek` is worth calling. By default, whether the class has one of its own."""
        return type(self).peek is not Estimator.peek

    def carry_over(self, saved: dict[str, Any]) -> bool:
        """Go on from the state dict of another model's estimator, if it is of this one's size."""
        own = self.state_dict()
        taken = {
            name: value for name, value in saved.items() if name not in ("source_prior", *self.of_the_model)
        }
        if saved.keys() != own.keys() or any(
            isinstance(value, Tensor) and own[name].numel() and value.shape != own[name].shape
            for name, value in taken.items()
        ):
            return False
        for name, _ in self.named_buffers(recurse=False):
            if name in taken:  # A buffer that starts empty has grown.
                setattr(self, name, taken[name])
        self.load_state_dict(own | taken)
        return True

    def assume(self, marginal: Tensor) -> None:
        """Set out from this marginal, with no history behind it."""
        self.marginal = marginal

    def get_extra_state(self) -> int:
        return self.steps

    def set_extra_state(self, state: int) -> None:
        self.steps = state
