"""The Python in the README, the docs and the docstrings runs.

A page's blocks run in order, in one namespace and an empty folder, after `guides/common.py` and then
`guides/<page>.py`, if there is one. A block with `>>>` in it is a doctest, so its output is checked too.
"""

import doctest
import importlib
import re
import textwrap
from pathlib import Path

import pytest
from lightning.pytorch.accelerators import CUDAAccelerator

from ofu.seeding import seeded

ROOT = Path(__file__).resolve().parents[2]
PRESUMED = Path(__file__).parent / "guides"
BLOCK = re.compile(r"^ *```(?:python|pycon)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text("utf-8"))
]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("ofu/**/*.py"))
    if ">>> " in path.read_text("utf-8")
]


def run_block(code, page, line, names):
    if ">>> " not in code:
        exec(compile("\n" * line + code, page, "exec"), names)
        return
    test = doctest.DocTestParser().get_doctest(code, names, page.name, str(page), line)
    assert not doctest.DocTestRunner(verbose=False).run(test, clear_globs=False).failed
    names |= test.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem.lower())
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: False))  # For a bare Trainer().
    names, text = {"__name__": __name__}, page.read_text("utf-8")
    with seeded("guides"):
        for script in filter(Path.exists, (PRESUMED / "common.py", PRESUMED / f"{page.stem.lower()}.py")):
            run_block(script.read_text("utf-8"), script, 0, names)
        for block in BLOCK.finditer(text):
            run_block(textwrap.dedent(block[1]), page, text.count("\n", 0, block.start(1)), names)
        if "check" in names:  # The page's own script may look at what the page has done.
            names["check"]()


@pytest.mark.parametrize("module", MODULES)
def test_the_examples_in_a_docstring_hold(module):
    failed, attempted = doctest.testmod(importlib.import_module(module), verbose=False)
    assert attempted
    assert not failed
