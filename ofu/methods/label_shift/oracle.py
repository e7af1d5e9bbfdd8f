"""Upper bounds that are told the truth. They run only on adapt.py's simulated streams."""

from torch import Tensor

from ofu.engine.adapter import Adapter
from ofu.maths.estimator import Estimator, Evidence
from ofu.methods.label_shift.reweight import Reweight


class Oracle(Adapter):
    def reveal(self, prior: Tensor, labels: Tensor) -> None:
        """Called before each batch with its true marginal and labels."""
        raise NotImplementedError


class _Told(Estimator):
    uses_confusion = False

    def update(self, evidence: Evidence) -> None:
        pass


class TrueMarginal(Reweight, Oracle):
    """Reweights by the marginal that the batch was drawn from."""

    def __init__(self, calibration: str = "bias") -> None:
        super().__init__(_Told(), floor=0.0, calibration=calibration)

    def reveal(self, prior: Tensor, labels: Tensor) -> None:
        self.marginal = self.estimator.marginal = prior.to(self.marginal, copy=True)
