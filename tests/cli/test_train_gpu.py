"""train.py on a CUDA device."""

import pytest

import ofu
from programs import run, write_folder

pytestmark = pytest.mark.gpu


def test_fine_tuning_follows_the_cpu(tmp_path):
    job = ["data=folder", f"data.root={write_folder(tmp_path / 'data', 90)}", "model.width=4", "fit.lr=1e-4"]
    job += ["trainer.max_epochs=1", "fit.probe=true", "fit.freeze_norm=true"]
    for device in ("cpu", "cuda"):
        run("train", *job, f"trainer.accelerator={device}", "trainer.devices=1", f"out={tmp_path / device}")
    on_cpu, on_gpu = (ofu.load_model(tmp_path / device).metrics["val_loss"] for device in ("cpu", "cuda"))
    assert on_gpu == pytest.approx(on_cpu, abs=0.02)
    assert on_gpu < 1
