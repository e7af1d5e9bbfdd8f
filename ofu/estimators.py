"""Online estimators of the label marginal, for `Reweight`."""

from ofu.maths.averages import FLHFTL, FTFWH, FTH
from ofu.maths.estimator import Estimator, Evidence
from ofu.maths.likelihood import LikelihoodTracker
from ofu.maths.mlls import MLLS
from ofu.maths.rogd import ROGD

__all__ = ["FLHFTL", "FTFWH", "FTH", "MLLS", "ROGD", "Estimator", "Evidence", "LikelihoodTracker"]
