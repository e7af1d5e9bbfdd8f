"""Run folders with chosen numbers, in the form that adapt.py writes, and a reader for the report's HTML."""

import csv
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np

BATCH = 10


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def make_run(path, name="fth", seed=0, wrong=(1,) * 20, frozen=3, classes="abc", method=None, **changes):
    """`wrong` and `frozen` are the mistakes in a batch, ours and the source's. `changes` edit the summary."""
    steps, count, samples = len(wrong), len(classes), len(wrong) * BATCH
    uniform, mistakes = [1 / count] * count, np.cumsum(wrong)
    summary = {
        "format": "ofu/summary",
        "format_version": 1,
        "samples": samples,
        "steps": steps,
        "error": sum(wrong) / samples,
        "source_error": frozen / BATCH,
        "confidence": 0.9,
        "seconds": 1.0 + len(name),
        "classes": list(classes),
        "prior": uniform,
        "source_prior": uniform,
        "predicted": [samples] + [0] * (count - 1),
        "signals": {"label_shift": 0.25},
        "skipped_files": [],
        "method": {"name": name, **(method or {})},
        "protocol": {
            "data": "toys",
            "shift": {"name": "square"},
            "corruption": {"name": "none", "severity": 5},
        },
        "config": {
            "seed": seed,
            "ckpt": "model.ckpt",
            "model": {},
            "data": {},
            "stream": {"path": None, "batch_size": BATCH},
        },
        "device": "cpu",
        "precision": "32-true",
        "weights_sha256": "a" * 64,
        "versions": {"torch": "2.14.1"},
    } | changes
    path.mkdir(parents=True)
    (path / "summary.json").write_text(json.dumps(summary))
    rows = [
        {
            "step": t,
            "samples": (t + 1) * BATCH,
            "error": f"{mistakes[t] / ((t + 1) * BATCH):.6g}",
            "source_error": frozen / BATCH,
            "prior/0": 0.5,
            "true_prior/0": t // 5 % 2,
        }
        for t in range(steps)
    ]
    write_csv(path / "metrics.csv", rows)
    return path


def drawn(svg, label):
    """The values along the line with this label, read off the y axis's ticks as a person would."""
    ticks = [text for text in svg.iter("text") if text.get("text-anchor") == "end"]
    levels = [float(text.get("y")) - 4 for text in ticks]
    values = [float(text.text.replace("−", "-").replace(",", "")) for text in ticks]
    (path,) = (path for path in svg.iter("path") if path.findtext("title") == label)
    heights = [float(number) for number in re.findall(r"-?[\d.]+", path.get("d"))[1::2]]
    return np.polyval(np.polyfit(levels, values, 1), heights)


class Report(HTMLParser):
    """The page as a browser would parse it: its `tags`, `text`, table `rows`, and `figures` by name."""

    def __init__(self, path):
        super().__init__()
        self.source = path.read_text(encoding="utf-8")
        self.tags, self.text, self.rows, self._in_cell = [], "", [], False
        self.feed(self.source)
        found = re.findall(r"(<svg.*?</svg>)<figcaption>.*?<code>(.*?)</code>", self.source, re.DOTALL)
        self.figures = {name: ElementTree.fromstring(re.sub(r' xmlns=".*?"', "", svg)) for svg, name in found}
        numbers = (value for _, given in self.tags for key, value in given.items() if key != "aria-label")
        assert not any(re.search(r"(?<![a-z])(nan|inf)(?![a-z])", value) for value in numbers)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data + "\n"
        if self._in_cell:
            self.rows[-1][-1] += data

    def row(self, first):
        return next(row for row in self.rows if row[0] == first)

    def words(self, figure):
        return [text.text for text in self.figures[figure].iter("text")]
