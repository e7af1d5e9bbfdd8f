"""The tables in docs/results.md are those that the committed runs give."""

import importlib
import re

from programs import ROOT


def test_the_tables_come_from_the_result_file(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tables = importlib.import_module("papers_tables")
    page = tables.PAGE.read_text(encoding="utf-8")
    emptied, count = re.subn(r"(-->\n\n)(\|.*\n)+", r"\1|\n", page)
    assert count == 5
    assert tables.filled(emptied) == page
