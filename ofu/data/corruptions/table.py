"""Each corruption's parameters: names, ranges, and values at CIFAR-10-C's five severities."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ofu.data.corruptions import blur, digital, frost, noise, weather
from ofu.errors import OfuError, check_choice, check_number

SEVERITIES = 5


@dataclass(frozen=True)
class Parameter:
    name: str
    values: tuple[float, float, float, float, float]
    low: float = 0
    high: float = 1
    whole: bool = False


class Corruption:
    """`apply(x, generator, *values)` takes floats in [0, 1], leaves them unchanged, and need not clip."""

    def __init__(self, apply: Callable[..., Tensor], *parameters: Parameter) -> None:
        self.apply = apply
        self.parameters = parameters


_IN_ORDER = (
    Corruption(noise.gaussian_noise, Parameter("sigma", (0.04, 0.06, 0.08, 0.09, 0.1), high=10)),
    Corruption(noise.shot_noise, Parameter("photons", (500, 250, 100, 75, 50), low=0.01, high=1e6)),
    Corruption(noise.impulse_noise, Parameter("fraction", (0.01, 0.02, 0.03, 0.05, 0.07))),
    Corruption(
        blur.defocus_blur,
        Parameter("radius", (0.3, 0.4, 0.5, 1, 1.5), high=32),
        Parameter("sigma", (0.4, 0.5, 0.6, 0.2, 0.1), high=32),
    ),
    Corruption(
        blur.glass_blur,
        Parameter("sigma", (0.05, 0.25, 0.4, 0.25, 0.4), high=32),
        Parameter("reach", (1, 1, 1, 1, 1), low=1, high=15, whole=True),
        Parameter("passes", (1, 1, 1, 2, 2), high=100, whole=True),
    ),
    Corruption(
        blur.motion_blur,
        Parameter("radius", (6, 6, 6, 8, 9), high=32),
        Parameter("sigma", (1, 1.5, 2, 2, 2.5), high=32),
    ),
    Corruption(blur.zoom_blur, Parameter("largest", (1.06, 1.11, 1.15, 1.2, 1.25), low=1, high=4)),
    Corruption(
        weather.snow,
        Parameter("mean", (0.1, 0.1, 0.15, 0.25, 0.3)),
        Parameter("deviation", (0.2, 0.2, 0.3, 0.3, 0.3)),
        Parameter("zoom", (1, 1, 1.75, 2.25, 1.25), low=1, high=32),
        Parameter("cut", (0.6, 0.5, 0.55, 0.6, 0.65)),
        Parameter("radius", (8, 10, 10, 12, 14), high=32),
        Parameter("sigma", (3, 4, 4, 6, 12), high=32),
        Parameter("keep", (0.95, 0.9, 0.9, 0.85, 0.8)),
    ),
    Corruption(
        frost.frost,
        Parameter("keep", (1, 1, 0.9, 0.85, 0.75)),
        Parameter("amount", (0.2, 0.3, 0.4, 0.4, 0.45)),
    ),
    Corruption(
        weather.fog,
        Parameter("amount", (0.2, 0.5, 0.75, 1, 1.5), high=100),
        Parameter("decay", (3, 3, 2.5, 2, 1.75), low=1, high=100),
    ),
    Corruption(weather.brightness, Parameter("amount", (0.05, 0.1, 0.15, 0.2, 0.3))),
    Corruption(digital.contrast, Parameter("factor", (0.75, 0.5, 0.4, 0.3, 0.15))),
    Corruption(
        digital.elastic_transform,
        Parameter("alpha", (0, 0.05, 0.08, 0.1, 0.1), high=10),
        Parameter("sigma", (0, 0.2, 0.06, 0.04, 0.03)),
        # From half of digital.ANCHOR, the three jittered points can fall on one line.
        Parameter("jitter", (0.08, 0.07, 0.06, 0.05, 0.03), high=0.15),
    ),
    Corruption(digital.pixelate, Parameter("scale", (0.95, 0.9, 0.85, 0.75, 0.65), low=0.01)),
    Corruption(
        digital.jpeg_compression, Parameter("quality", (80, 65, 58, 50, 40), low=1, high=100, whole=True)
    ),
)
CORRUPTIONS = {corruption.apply.__name__: corruption for corruption in _IN_ORDER}


def check_severity(severity: int) -> None:
    check_number("The corruption's severity", severity, 1, SEVERITIES, whole=True)


def choose_parameters(name: str, severity: int, raw: float | Sequence[float] | None) -> list[float]:
    """The severity's values, or the checked raw values that replace them."""
    check_choice("corruption", name, CORRUPTIONS)
    check_severity(severity)
    parameters = CORRUPTIONS[name].parameters
    standard = [parameter.values[severity - 1] for parameter in parameters]
    if raw is None:
        return standard
    values = list(raw) if isinstance(raw, Sequence) and not isinstance(raw, str) else [raw]
    if len(values) != len(parameters):
        names = ", ".join(parameter.name for parameter in parameters)
        raise OfuError(f"The parameters of {name} are [{names}], such as {standard}, not {raw!r}.")
    return [_checked(name, parameter, value) for parameter, value in zip(parameters, values, strict=True)]


def _checked(name: str, parameter: Parameter, value: float) -> float:
    if parameter.whole and isinstance(value, float) and value.is_integer():
        value = int(value)
    what = f"The parameter {parameter.name} of {name}"
    check_number(what, value, parameter.low, parameter.high, whole=parameter.whole)
    return value
