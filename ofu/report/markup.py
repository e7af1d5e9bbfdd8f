"""HTML and SVG as element trees. Text is escaped when the tree is written, so no name can become markup."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

Child = Element | str | None
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def tag(kind: str, *children: Child, **attributes: str | float | None) -> Element:
    """`tag("a", "text", class_="x", stroke_width=2)`. A child or an attribute that is None is left out."""
    element = Element(kind)
    for name, value in attributes.items():
        if value is not None:
            text = _NOT_XML.sub("\ufffd", value) if isinstance(value, str) else f"{round(value, 2):g}"
            element.set(name.rstrip("_").replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + _NOT_XML.sub("\ufffd", child)
        elif child is not None:
            element.text = (element.text or "") + _NOT_XML.sub("\ufffd", child)
    return element


def table(heading: Sequence[Child], rows: Iterable[Sequence[Child]], kind: str = "numbers") -> Element:
    """`kind` is "numbers", whose columns after the first are set right, or "words"."""
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    head = tag("thead", tag("tr", *(tag("th", cell, scope="col") for cell in heading)))
    return tag("div", tag("table", head, tag("tbody", *body), class_=kind), class_="scroll")


def note(*text: Child) -> Element:
    return tag("p", *text, class_="note")


def notices(lines: Sequence[str]) -> Element | None:
    return tag("ul", *(tag("li", line) for line in lines), class_="notices") if lines else None


def folded(heading: str, *content: Child, unfolded: bool = False) -> Element:
    return tag("details", tag("summary", heading), *content, open="" if unfolded else None)


class Tile(NamedTuple):
    name: str
    value: str | None
    """None leaves the tile out."""
    alarm: bool = False


def tiles(entries: Iterable[Tile]) -> Element:
    boxes = (
        tag("div", tag("b", value), name, class_="alarm" if alarm else None)
        for name, value, alarm in entries
        if value is not None
    )
    return tag("div", *boxes, class_="tiles")


def percent(fraction: float | None, digits: int = 1) -> str | None:
    return f"{fraction:.{digits}%}" if fraction is not None and math.isfinite(fraction) else None


def counted(count: float, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{count:,.0f} {noun}{'' if count == 1 else plural}"
