"""Files written in each format version open, and go on as they did then."""

import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import harness
import ofu
import toys
from ofu.storage import FORMAT_VERSION
from programs import refused, rows, run, summary, write_folder
from store import RUNS, STORED, TRAIN


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def expected(request, tmp_path, monkeypatch):
    """What came next when the files were written. A copy of them is the working folder."""
    monkeypatch.chdir(shutil.copytree(STORED / str(request.param), tmp_path / "stored"))
    write_folder(Path("toys"), 90)
    return torch.load("expected.pt", weights_only=True)


def test_a_model_and_its_training_run(expected):
    trained = ofu.load_model("train/model.ckpt")
    assert_close(trained.model(trained.normalisation(expected["x"])), expected["model"], atol=1e-4, rtol=0)
    before = rows("train/metrics.csv")
    run("train", *TRAIN, "trainer.max_epochs=13", "resume=true")
    epochs = [row["epoch"] for row in rows("train/metrics.csv") if row["val/accuracy"]]
    assert epochs == [str(epoch) for epoch in range(13)]
    assert rows("train/metrics.csv")[:5] == before[:5]


@pytest.mark.parametrize("name", RUNS)
def test_a_run_folder(expected, name):
    assert "left out" not in run("report", name).err
    run("adapt", *RUNS[name], "stream.steps=4", "resume=true")
    for row, then in zip(rows(f"{name}/predictions.csv"), expected[name], strict=True):
        assert float(row.pop("confidence")) == pytest.approx(float(then.pop("confidence")), abs=1e-3)
        assert row == then
    assert summary(name)["samples"] == len(expected[name])


@pytest.mark.slow
def test_the_state_of_every_method(expected):
    model, source = toys.network().eval(), {part: tuple(expected[part]) for part in ("val", "train")}
    model.load_state_dict(expected["toy"])
    paths = sorted(Path("online").iterdir())
    assert len(paths) >= 26
    for path in paths:
        logits = ofu.Online.load(path, model, **source)(expected["x"])
        assert_close(
            logits.softmax(1), expected[f"online/{path.stem}"].softmax(1), atol=1e-3, rtol=0, msg=path.stem
        )


def test_a_hosts_checkpoint(expected):
    logits = harness.predicted(
        harness.Host(toys.network()), ofu.make_callbacks("tent"), [expected["x"]], "host.ckpt"
    )
    assert_close(logits, expected["online/tent"], atol=1e-3, rtol=0)


def test_a_later_version_is_refused(expected):
    content = torch.load("train/model.ckpt", weights_only=True)
    torch.save(content | {"format_version": FORMAT_VERSION + 1}, "later.ckpt")
    assert "Upgrade ofu" in refused("adapt", "ckpt=later.ckpt")
