"""The default method, and the estimators that use each image's likelihood."""

from ofu.callbacks.cautious import CautiousReweight
from ofu.callbacks.prior_norm import PriorMatchedNorm
from ofu.engine.adapter import Adapter
from ofu.maths.likelihood import LikelihoodTracker
from ofu.maths.mlls import MLLS
from ofu.methods.label_shift import Recipe, reweighting
from ofu.options import Options, defaults_of


def auto(options: Options) -> list[Adapter]:
    return [options.make(PriorMatchedNorm), options.make(CautiousReweight, options.make(LikelihoodTracker))]


RECIPES: dict[str, Recipe] = {
    "auto": auto,
    "tracker": reweighting(LikelihoodTracker, floor=defaults_of(CautiousReweight)["floor"]),
    "mlls": reweighting(MLLS),
}
