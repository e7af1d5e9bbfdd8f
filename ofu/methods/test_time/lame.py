"""LAME: each prediction is pulled toward those of the batch's similar images."""

from torch import Tensor

from ofu.engine.adapter import Adapter
from ofu.engine.step import Step
from ofu.errors import OfuError
from ofu.methods.test_time.laplacian import Laplacian
from ofu.nn.network import Network


class LAME(Adapter):
    """Pulls each prediction toward those of the batch's similar images. It has no state.

    From Boudiaf et al., [Parameter-free Online Test-time Adaptation](https://arxiv.org/abs/2201.05718).

    Args:
        laplacian: The graph of similar images, and its solver.

    Example:
        ```python
        adapter = ofu.Online(model, "lame", neighbours=5)
        ```
    """

    pooling = "split"

    def __init__(self, laplacian: Laplacian | None = None) -> None:
        self.laplacian = laplacian or Laplacian()

    def refine(self, step: Step) -> Tensor:
        return self.laplacian(step.logits, step.features)

    def export(self, network: Network) -> None:
        raise OfuError("Cannot export: LAME predicts an image from the others in its batch, not by weights.")
