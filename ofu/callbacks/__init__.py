"""The pieces that methods are made of, for composing your own."""

from ofu.callbacks.cautious import CautiousReweight
from ofu.callbacks.cotta import CoTTA
from ofu.callbacks.eata import EATA
from ofu.callbacks.feature_update import FeatureUpdate
from ofu.callbacks.guard import Guard
from ofu.callbacks.head_refit import HeadRefit
from ofu.callbacks.lame import LAME
from ofu.callbacks.norm_statistics import NormStatistics
from ofu.callbacks.note import NOTE
from ofu.callbacks.ods import DistributionTracker, PredictionOptimiser, WeightedLoss
from ofu.callbacks.online_head import ATLAS, UOGD
from ofu.callbacks.prior_norm import PriorMatchedNorm
from ofu.callbacks.reweight import Reweight
from ofu.callbacks.tent import Tent
from ofu.maths.laplacian import Laplacian

__all__ = [
    "ATLAS",
    "EATA",
    "LAME",
    "NOTE",
    "UOGD",
    "CautiousReweight",
    "CoTTA",
    "DistributionTracker",
    "FeatureUpdate",
    "Guard",
    "HeadRefit",
    "Laplacian",
    "NormStatistics",
    "PredictionOptimiser",
    "PriorMatchedNorm",
    "Reweight",
    "Tent",
    "WeightedLoss",
]
