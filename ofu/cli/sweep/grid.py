"""From a preset's axes and the command line to the overrides of each job in a sweep."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser

from ofu.errors import OfuError

Point = dict[str, str]
"""One job's overrides: each key, with any `+` or `~`, and its value as Hydra writes it."""


def points(overrides: Sequence[str], parser: OverridesParser) -> list[Point]:
    """Every combination of the overrides' values, the last key changing fastest."""
    values = {}
    for override in parser.parse_overrides(list(overrides)):
        key = override.get_key_element()
        if not override.is_sweep_override():
            values[key] = [override.get_value_element_as_str()]
        elif override.is_discrete_sweep():
            values[key] = list(override.sweep_string_iterator())
        else:
            raise OfuError(f"Cannot sweep {override.input_line}: list its values, or use range().")
    return [dict(zip(values, chosen, strict=True)) for chosen in itertools.product(*values.values())]


def expand(axes: Mapping[str, Sequence[str]], asked: Sequence[str], parser: OverridesParser) -> list[Point]:
    """The product of the axes, each a list of command lines, narrowed or changed by the user's overrides."""
    choices = [[point for line in lines for point in points(line.split(), parser)] for lines in axes.values()]
    preset = [_merged(parts) for parts in itertools.product(*choices)]
    offered: dict[str, set[str]] = {}
    for key, value in itertools.chain.from_iterable(point.items() for point in preset):
        offered.setdefault(key, set()).add(value)
    return [
        # A job that leaves a preset's key alone is a baseline, as `auto` is for `ssl`, and stays one.
        point | {key: value for key, value in wish.items() if key in point or key not in offered}
        for wish in points(asked, parser)
        for point in preset
        if all(point.get(key, value) == value for key, value in wish.items() if value in offered.get(key, ()))
    ]


def deferred(argument: str) -> str:
    """An option of a method or a shift as a sweep over its one value, which Hydra leaves to the jobs.

    Otherwise `method=tent,eata method.lr=0.01` fails, since Hydra first tries `lr` on the default method.
    """
    return re.sub(r"^((?:method|shift)\.\w+)=(?!null$)([\w.+-]+)$", r"\1=choice(\2)", argument)


def as_overrides(point: Point) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]


def _merged(parts: Iterable[Point]) -> Point:
    return {key: value for part in parts for key, value in part.items()}
