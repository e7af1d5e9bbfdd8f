"""The frame of every page: one HTML file that runs no script and fetches nothing."""

from collections.abc import Iterable
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from ofu.report import charts
from ofu.report.figures import Figure
from ofu.report.markup import Child, note, tag

POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def document(title: str, subtitle: str, *content: Child, refresh: int | None = None) -> str:
    """With `refresh`, a browser loads the page again after that many seconds."""
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", http_equiv="refresh", content=refresh) if refresh else None,
        tag("link", rel="icon", href="data:,"),
        tag("title", f"ofu report: {title}"),
        tag("style", files(__package__).joinpath("style.css").read_text(encoding="utf-8")),
    )
    body = tag("body", tag("header", note("ofu report"), tag("h1", title), note(subtitle)), *content)
    return "<!DOCTYPE html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


class Figures(dict[str, Element]):
    """Each drawing on a page, by the name that is printed under it."""

    def grid(self, figures: Iterable[Figure | None], prefix: str = "") -> Element | None:
        boxes = []
        for name, svg, caption in filter(None, figures):
            self[prefix + name] = svg
            text = tag("figcaption", caption, " ", tag("code", prefix + name))
            wide = svg.get("width") == str(charts.FULL)
            boxes.append(tag("figure", svg, text, class_="wide" if wide else None))
        return tag("div", *boxes, class_="grid") if boxes else None
