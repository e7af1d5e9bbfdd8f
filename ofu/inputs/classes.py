"""Class names, and the labels that people write for them. Nothing here imports torch."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from ofu.errors import OfuError, OfuWarning, did_you_mean

_WHOLE = re.compile(r"([0-9]{1,18})([.,]0+)?")


def canonical(name: str) -> str:
    """One spelling for accented names, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)


def whole_number(label: str) -> int | None:
    """The number in `7`, `007` or `7.0`, which is how pandas writes a column that has blanks."""
    return int(match[1]) if (match := _WHOLE.fullmatch(label)) else None


def loosely(label: str) -> str:
    """What is left of a label once a person or a spreadsheet has retyped it."""
    label = " ".join(canonical(label).split()).casefold()
    return label if (number := whole_number(label)) is None else str(number)


def distinct(names: Iterable[str], *, warn: bool = True) -> list[str]:
    """The names, with a second `crane` renamed `crane (2)`."""
    given = [canonical(name) for name in names]
    taken, result = set(given), dict[str, None]()
    for name in given:
        own, count = name, 1
        while own in result or (count > 1 and own in taken):
            count += 1
            own = f"{name} ({count})"
        result[own] = None
    if warn and (renamed := [(old, new) for old, new in zip(given, result, strict=True) if old != new]):
        warnings.warn(
            f"{len(renamed)} class name(s) are repeated. To tell them apart, the second {renamed[0][0]!r} is "
            f"called {renamed[0][1]!r}, in labels and in results.",
            OfuWarning,
            stacklevel=2,
        )
    return list(result)


class ClassIndex:
    """Finds the class that a written label means.

    A label is a class's name, in any letter case that leaves no doubt. It may also be the class's number, if
    no class has a number for its name; and for ImageNet's classes, a WordNet id such as `n01440764`.
    """

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = list(classes)
        self._exact = _wordnet_ids(classes) | {canonical(name): k for k, name in enumerate(classes)}
        self._loose: dict[str, list[int]] = defaultdict(list)
        for k, name in enumerate(classes):
            self._loose[loosely(name)].append(k)
        if all(whole_number(name) is None for name in self._loose):
            self._loose |= {str(k): [k] for k in range(len(classes))}

    def named(self, name: str) -> int | None:
        """The class of exactly this name. A folder called `2` is more likely a camera than a class number."""
        return self._exact.get(canonical(name))

    def find(self, label: str) -> int | None:
        if (exact := self.named(label)) is not None:
            return exact
        matches = self._loose.get(loosely(label), [])
        return matches[0] if len(matches) == 1 else None

    def number(self, label: str, where: str) -> int:
        """As `find`, but an unknown label is refused in a message that begins with `where`."""
        if (found := self.find(label)) is not None:
            return found
        some = ", ".join(self.classes[:20]) + (", ..." if len(self.classes) > 20 else "")
        hint = did_you_mean(label, self.classes)
        raise OfuError(f"{where}: {label!r} is not one of the model's classes ({some}).{hint}")


def _wordnet_ids(classes: Sequence[str]) -> dict[str, int]:
    if len(classes) != 1000 or not (classes[0].startswith("tench") and classes[-1].startswith("toilet")):
        return {}
    ids = Path(__file__).with_name("imagenet_ids.txt").read_text().split()
    return {name: k for k, name in enumerate(ids)}
