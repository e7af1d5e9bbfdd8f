"""The report: one HTML file that runs no script and fetches nothing."""

import os
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from ofu.errors import OfuError, check_choice
from ofu.report import charts, tables
from ofu.report.canvas import COLOURS
from ofu.report.figures import Comparison, Figure
from ofu.report.groups import Group, group_runs, shown
from ofu.report.markup import Child, counted, folded, note, notices, table, tag
from ofu.report.runs import Problem, Run, find_runs
from ofu.report.watch import Watch
from ofu.storage import replacing

OPEN_GROUPS = 4
"""With more protocols than this, their figures start folded."""
POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


class Page:
    """`figures` holds each drawing by the name that is printed under it."""

    def __init__(self, title: str, runs: Sequence[Run], problems: Sequence[Problem]) -> None:
        self.groups = group_runs(runs)
        self.figures: dict[str, Element] = {}
        paths = [run.path for run in runs] + [problem.path for problem in problems]
        self.root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
        counts = f"{counted(len(runs), 'finished run')} under {counted(len(self.groups), 'protocol')}"
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
            tag("link", rel="icon", href="data:,"),
            tag("title", f"ofu report: {title}"),
            tag("style", files(__package__).joinpath("style.css").read_text(encoding="utf-8")),
        )
        body = tag(
            "body",
            tag("header", note("ofu report"), tag("h1", title), note(counts)),
            self._problems(problems),
            self._across(),
            *(self._group(number, group) for number, group in enumerate(self.groups, 1)),
            note("To save a figure as SVG: ", tag("code", "ofu-report DIR --figure NAME"), "."),
        )
        self.html = tag("html", head, body, lang="en")

    def _where(self, path: Path) -> str:
        return str(path.absolute().relative_to(self.root))

    def _problems(self, problems: Sequence[Problem]) -> Element | None:
        if not problems:
            return None
        rows = ([self._where(problem.path), problem.reason] for problem in problems)
        heading = tag("h2", f"{counted(len(problems), 'job')} left out")
        return tag("section", heading, table(["Folder", "Why"], rows, "words"), class_="trouble")

    def _across(self) -> Element | None:
        if len(self.groups) == 1:
            return None
        overview = tables.overview(self.groups)
        return tag(
            "section",
            tag("h2", "The protocols differ"),
            note("Runs are averaged and ranked only within a protocol. Each has a numbered section below."),
            None if overview is None else tag("h3", "Error under each protocol, %"),
            overview,
            tag("h3", "What sets them apart"),
            tables.differences(self.groups),
        )

    def _grid(self, figures: Iterable[Figure], prefix: str) -> Element:
        boxes = []
        for name, svg, caption in figures:
            self.figures[prefix + name] = svg
            text = tag("figcaption", caption, " ", tag("code", prefix + name))
            boxes.append(
                tag("figure", svg, text, class_="wide" if svg.get("width") == str(charts.FULL) else None)
            )
        return tag("div", *boxes, class_="grid")

    def _group(self, number: int, group: Group) -> Element:
        alone, first = len(self.groups) == 1, group.runs[0]
        prefix, protocol = "" if alone else f"{number}-", group.protocol
        facts = (
            f"{counted(first.samples, 'image')} in {counted(first.steps, 'batch')} · "
            f"{counted(len(first.classes), 'class')} · {'' if protocol['labels'] else 'no labels · '}"
            f"{first.model} · {protocol['device']}, {protocol['precision']}"
        )
        content: list[Child] = []
        if protocol["labels"]:
            content += self._compared(Comparison(group), prefix)
        elif len(group.runs) > 1:
            content.append(tables.unlabelled_results(group))
        if len(group.runs) == 1 and (alone or not protocol["labels"]):
            content += [
                tag("h3", "Without the labels") if protocol["labels"] else note(f"Method: {first.name}")
            ]
            content += self._watched(first, prefix)
        elif "stream.path" in protocol:
            for i, variant in enumerate(group.variants, 1):
                run = variant.runs[0]
                heading = f"Without labels: {variant.label}, seed {run.seed}"
                content.append(folded(heading, *self._watched(run, f"{prefix}method-{i}-"), unfolded=i == 1))
        return tag(
            "section",
            tag("h2", group.title if alone else f"{number}. {group.title}"),
            note(facts),
            notices(tables.unevenness(group)),
            *content,
            self._appendix(group),
            id=f"protocol-{number}",
        )

    def _compared(self, comparison: Comparison, prefix: str) -> Iterator[Child]:
        yield tables.results(comparison)
        yield note(
            "Mean ± standard deviation over seeds. The difference from the frozen model is taken seed by "
            "seed, on the same images; below zero is better. Marginal distance is the mean total variation "
            "between the estimated and the true class mix."
        )
        kinds = ("error", "corruptions", "regret", "running_error", "cost", "marginal")
        figures = [figure for kind in kinds for figure in getattr(comparison, kind)()]
        confusions, many = list(comparison.confusions()), len(comparison.methods) > len(COLOURS)
        parts = [
            note(f"Curves and matrices show the {len(COLOURS)} best methods.") if many else None,
            self._grid([*figures, *confusions[:2]], prefix),
            folded("More confusion matrices", self._grid(confusions[2:], prefix)) if confusions[2:] else None,
        ]
        yield from parts if len(self.groups) <= OPEN_GROUPS else [folded("Figures", *parts)]

    def _watched(self, run: Run, prefix: str) -> list[Child]:
        watch = Watch(run)
        figures = self._grid(watch.figures(), prefix)
        return [watch.tiles(), notices(watch.findings()), watch.skipped(), figures, watch.tables()]

    def _appendix(self, group: Group) -> Element:
        runs = (
            [
                self._where(run.path),
                variant.label,
                str(run.seed),
                "" if run.error is None else f"{run.error:.2%}",
            ]
            for variant in group.variants
            for run in variant.runs
        )
        settings = ((tag("code", key), shown(value)) for key, value in group.protocol.items())
        return folded(
            "Runs and settings",
            table(["Folder", "Method", "Seed", "Error"], runs, "words"),
            table(["Setting", "Value"], settings, "words"),
        )


def write_report(folders: Sequence[str | Path], out: str | Path, figure: str | None = None) -> list[Problem]:
    """Write the report on these folders, or only its `figure` as SVG. Returns the jobs left out."""
    out, suffixes = Path(out).expanduser(), (".svg",) if figure else (".html", ".htm")
    if out.suffix.lower() not in suffixes:
        raise OfuError(f"The output must be a file that ends in {suffixes[0]}, not {out}.")
    runs, problems = find_runs(folders)
    if not runs:
        where = ", ".join(map(str, folders))
        why = "{}: {}".format(*problems[0]) if problems else "Give the `out` of adapt.py."
        raise OfuError(f"There is no finished run in {where}. {why}")
    page = Page(", ".join(Path(folder).resolve().name for folder in folders), runs, problems)
    if figure:
        check_choice("figure", figure, page.figures)
        text = tostring(page.figures[figure], "unicode")
    else:
        text = "<!DOCTYPE html>\n" + tostring(page.html, "unicode", method="html")
    with replacing(out) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")
    return problems
