"""ofu keeps a deployed image classifier accurate as its classes and images drift, without labels."""

from ofu import callbacks, estimators
from ofu.drivers.host.adaptation import Adaptation, make_callbacks
from ofu.drivers.online import Online
from ofu.engine.adapter import Adapter
from ofu.engine.step import Step
from ofu.errors import OfuError, OfuWarning
from ofu.nn.objectives import Objective
from ofu.trained import load_model

__all__ = [
    "Adaptation",
    "Adapter",
    "Objective",
    "OfuError",
    "OfuWarning",
    "Online",
    "Step",
    "callbacks",
    "estimators",
    "load_model",
    "make_callbacks",
]
