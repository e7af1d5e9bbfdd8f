"""The two small networks that are fitted on simulated streams, by `python -m benchmarks.fit_core`.

The gate weighs the terms of `auto`'s scores. The forecast says how far accuracy may lie from confidence.
Their inputs are squashed and their outputs bounded, since a free network fails badly on an unfamiliar stream.
"""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ofu.core import heads
from ofu.core.interval import Forecast
from ofu.core.symptoms import Symptoms

WEIGHTS = Path(__file__).with_name("fitted.json")
TERMS = (*heads.NAMES, "runs", "lasting votes", "lasting mix", "change of mix")
GATE_OUTPUTS = len(TERMS) + 3


def _weights(**named: float) -> Tensor:
    return torch.tensor([named.get(term.replace(" ", "_"), 0.0) for term in TERMS], dtype=torch.float32)


UNADAPTED = _weights(calibrated=1)
BAYES = _weights(calibrated=1, lasting_mix=1, change_of_mix=1)
"""The right answer if only the class mix has changed."""
UNGATED = _weights(uncalibrated=0.5, debiased_discriminant=0.5, change_of_mix=1)
"""What takes the gate's place when that is switched off."""
HEDGE = 0.25
"""The heads' weights are moved this far toward `UNGATED`, since the gate is surer than real streams allow.
The lasting mix gives way by as much, or it would add to the mix of training in the uncalibrated head."""


class Network(NamedTuple):
    """One hidden layer. The last column of each matrix is its bias."""

    inputs: list[str]
    hidden: Tensor
    output: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        hidden = (2 * (values / 2).tanh() @ self.hidden[:, :-1].T + self.hidden[:, -1]).tanh()
        return hidden @ self.output[:, :-1].T + self.output[:, -1]

    def on(self, symptoms: Symptoms) -> Tensor:
        return self(torch.tensor([symptoms.get(name, 0.0) for name in self.inputs]).nan_to_num(0))


@functools.cache
def network(name: str) -> Network:
    saved = json.loads(WEIGHTS.read_text())[name]
    return Network(
        saved["inputs"], *(torch.tensor(saved[part], dtype=torch.float32) for part in ("hidden", "output"))
    )


def gate_weights(outputs: Tensor, hedge: float = HEDGE) -> tuple[Tensor, Tensor]:
    """The weights of `TERMS`, and the factor that calibrates their sum.

    The heads' weights are convex, up to a bounded scale. The whole then leans toward `BAYES`, by the chance
    that the inputs have not shifted.
    """
    count = len(heads.NAMES)
    own, offsets, scale, unshifted, factor = outputs.split([count, len(TERMS) - count, 1, 1, 1], -1)
    own = own.softmax(-1).lerp(UNGATED[:count], hedge) * (0.2 + 1.6 * scale.sigmoid())
    weights = torch.cat([own, 1.4 * offsets.sigmoid()], -1) * (1 - _weights(lasting_mix=hedge))
    unshifted = unshifted.sigmoid()
    return weights.lerp(BAYES, unshifted), (1.5 * factor.tanh() * (1 - unshifted.detach())).exp()


def gate(symptoms: Symptoms) -> tuple[Tensor, float, float]:
    """The results of `gate_weights`, and the chance that the inputs have not shifted."""
    outputs = network("gate").on(symptoms)
    weights, factor = gate_weights(outputs)
    return weights, float(factor), float(outputs[-2].sigmoid())


def forecast_moments(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The offset and the spread of a `Forecast`."""
    return outputs[..., 0], 0.05 + 2 * outputs[..., 1].sigmoid()


def forecast(symptoms: Symptoms, confidence: float, blended: bool) -> Forecast:
    """For answers of this mean confidence. Those that are `blended` allow for the shift already."""
    odds = math.log(max(confidence, 0.003) / max(1 - confidence, 0.003))
    outputs = network("forecast").on(symptoms | {"confidence": odds / 2 - 1, "blended": float(blended)})
    return Forecast(*map(float, forecast_moments(outputs)))
