"""The notebooks run from top to bottom, and what their text says is true of their results."""

import logging
import warnings

import pytest
import torch

from programs import ROOT

nbformat = pytest.importorskip("nbformat")
matplotlib = pytest.importorskip("matplotlib")


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Runs a notebook's cells in this process, which saves a kernel's imports, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    lightning = logging.getLogger("lightning.pytorch")
    level = lightning.level

    def run(name):
        notebook, variables = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4), {}
        nbformat.validate(notebook)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*non-interactive")
            for cell in notebook.cells:
                if cell.cell_type == "code":
                    exec(compile(cell.source, f"{name} {cell.id}", "exec"), variables)
        assert not list(tmp_path.iterdir())
        return variables

    yield run
    lightning.setLevel(level)


def test_the_tour(execute):
    found = execute("1-label-shift")
    errors, shirts = found["errors"], {k: found[k][:50, 6].mean() for k in ("bbse", "mean_prediction")}
    assert abs(shirts["bbse"] - 0.73) < abs(shirts["mean_prediction"] - 0.73)
    assert max(errors[name] for name in ("true mix", "flhftl", "tracker")) < errors["fth"] < errors["frozen"]
    assert errors["hazy flhftl"] > errors["hazy source"] > errors["frozen"]


def test_the_lightning_project(execute):
    found = execute("2-your-lightning-project")
    errors = found["errors"]
    assert max(errors["auto"], errors["tent with ODS"]) < errors["frozen"]
    assert found["adaptation"].prior.argmax() == found["SHIRT"]
    assert torch.equal(found["resumed"], found["uninterrupted"])


def test_the_new_estimator_and_loss(execute):
    found = execute("3-your-own-method")
    assert found["errors"]["moving average"] < found["errors"]["frozen"]
    assert torch.equal(found["first"].prior, found["second"].prior)
    weights = {name: adapter.model[0].weight for name, adapter in found["adapters"].items()}
    assert torch.equal(weights["at rate 0"], weights["no update"])
    assert not torch.equal(weights["mirror loss"], weights["no update"])
