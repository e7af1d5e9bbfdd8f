"""NOTE's instance-aware BatchNorm (IABN) as a lasting part of a model.

With reference statistics μ̄, v̄ (the batch's in training, else the running ones), a sample's own μ, v over
its L positions, and soft shrinkage ψ, the layer normalises by

    μ* = μ̄ + ψ(μ − μ̄; α √((v̄ + ε) / L)),    v* = v̄ + ψ(v − v̄; α (v̄ + ε) √(2 / (L − 1))).
"""

from torch import nn

from ofu.errors import OfuError, check_number
from ofu.nn.modes import batch_norms
from ofu.nn.statistics import ForwardWithRule, Rule

ALPHA = 4.0


def convert_to_iabn(model: nn.Module, alpha: float = ALPHA) -> nn.Module:
    """Turn every BatchNorm layer into IABN, in place. Classes and state-dict keys stay as they are.

    A layer that sees one position a sample goes on as plain BatchNorm.
    """
    check_number("alpha", alpha)
    if not (layers := batch_norms(model)):
        raise OfuError("IABN takes the place of BatchNorm layers, and this model has none.")
    for layer in layers:
        vars(layer)["forward"] = ForwardWithRule(layer, Rule(alpha=alpha))
    return model
