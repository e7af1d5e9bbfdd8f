"""The ids and labels that a caller hands in."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any

from ofu.errors import OfuError, did_you_mean

Id = str | int
NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")


def check_ids(ids: Any, count: int | None = None) -> list[Id] | None:
    """`ids` as a list of plain strings and integers, which must be `count` long."""
    if ids is None:
        return None
    listed = [_plain_id(item) for item in _listed(ids, "ids")]
    if count is not None and len(listed) != count:
        raise OfuError(f"There are {len(listed)} ids for a batch of {count}. Give one for each row.")
    return listed


def key_of(name: Id) -> int:
    """64 bits that stand for an id's text: a count stands for itself, and all else for a negative hash."""
    if isinstance(name, int) and 0 <= name < 10**18:
        return name
    text = unicodedata.normalize("NFC", str(name))
    if NUMBER.fullmatch(text):
        return int(text)
    digest = hashlib.blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return -1 - (int.from_bytes(digest, "little") >> 1)


def class_numbers(labels: Any, classes: int, names: Sequence[str] | None) -> list[int]:
    """Labels given as numbers or as names. Text is read as a number only if it is not a name."""
    numbers: dict[str, list[int]] = {}
    for number, name in enumerate(names or ()):
        numbers.setdefault(_tidy(str(name)), []).append(number)
    return [_class_number(label, classes, numbers) for label in _listed(labels, "labels")]


def _listed(values: Any, what: str) -> list[Any]:
    values = _plain(values)
    if isinstance(values, set | frozenset | Mapping):
        raise OfuError(f"{what} must be in order, as in a list, not a {type(values).__name__}.")
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        return [values]
    return [_plain(value) for value in values]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _plain_id(name: Any) -> Id:
    name = fspath(name) if isinstance(name, PathLike) else name
    if isinstance(name, bool) or not isinstance(name, str | Integral):
        raise OfuError(f"An id must be a string or an integer, not {name!r}.")
    return str(name) if isinstance(name, str) else int(name)


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip())


def _class_number(label: Any, classes: int, numbers: dict[str, list[int]]) -> int:
    if isinstance(label, str):
        text = _tidy(label)
        if len(found := numbers.get(text, [])) > 1:
            raise OfuError(f"The classes {found} are all called {text!r}. Give the number of one.")
        if found:
            return found[0]
        if not NUMBER.fullmatch(text):
            hint = did_you_mean(text, numbers) if numbers else " Give classes= to label by name."
            raise OfuError(f"The label {label!r} is not the name of a class.{hint}")
        label = int(text)
    if isinstance(label, list) and len(label) == classes and label.count(0) == classes - 1 and 1 in label:
        return label.index(1)
    if not isinstance(label, Real) or not 0 <= float(label) < classes or float(label) % 1:
        raise OfuError(f"A label must be a class's name, or a number from 0 to {classes - 1}, not {label!r}.")
    return int(float(label))
