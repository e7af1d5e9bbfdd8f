"""The default method, and the estimators that use each image's likelihood."""

from ofu.engine.adapter import Adapter
from ofu.methods.auto.cautious import CautiousReweight
from ofu.methods.auto.prior_norm import PriorMatchedNorm
from ofu.methods.label_shift.likelihood import LikelihoodTracker
from ofu.methods.label_shift.mlls import MLLS
from ofu.methods.label_shift.recipes import Recipe, reweighting
from ofu.options import Options, defaults_of


def auto(options: Options) -> list[Adapter]:
    return [options.make(PriorMatchedNorm), options.make(CautiousReweight, options.make(LikelihoodTracker))]


RECIPES: dict[str, Recipe] = {
    "auto": auto,
    "tracker": reweighting(LikelihoodTracker, floor=defaults_of(CautiousReweight)["floor"]),
    "mlls": reweighting(MLLS),
}
