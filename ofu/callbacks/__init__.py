"""The pieces that methods are made of, for composing your own."""

from ofu.callbacks.cautious import CautiousReweight
from ofu.callbacks.feature_update import FeatureUpdate
from ofu.callbacks.guard import Guard
from ofu.callbacks.head_refit import HeadRefit
from ofu.callbacks.online_head import ATLAS, UOGD
from ofu.callbacks.prior_norm import PriorMatchedNorm
from ofu.callbacks.reweight import Reweight

__all__ = [
    "ATLAS",
    "UOGD",
    "CautiousReweight",
    "FeatureUpdate",
    "Guard",
    "HeadRefit",
    "PriorMatchedNorm",
    "Reweight",
]
