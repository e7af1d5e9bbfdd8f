"""Online estimators of the label marginal, for `Reweight`."""

from ofu.maths.estimator import Estimator, Evidence
from ofu.methods.label_shift.averages import FLHFTL, FTFWH, FTH
from ofu.methods.label_shift.likelihood import LikelihoodTracker
from ofu.methods.label_shift.mlls import MLLS
from ofu.methods.label_shift.rogd import ROGD

__all__ = ["FLHFTL", "FTFWH", "FTH", "MLLS", "ROGD", "Estimator", "Evidence", "LikelihoodTracker"]
