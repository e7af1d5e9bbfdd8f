"""train.py, on tiny folders."""

import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision

import ofu
import toys
from ofu.training.run import EpochCheckpoint
from programs import CLASSES, attempt, load_images, refused, rows, run, spawn


@pytest.fixture
def arguments(toy_folder, tmp_path):
    small = ["model.width=4", "batch_size=16", "trainer.max_epochs=3", "trainer.enable_progress_bar=false"]
    return ["data=folder", f"data.root={toy_folder}", f"out={tmp_path / 'out'}", *small]


def accuracy(path):
    trained, (x, y) = ofu.load_model(path), toys.labelled(300, seed=9)
    return (trained.model(trained.normalisation(x)).argmax(1) == y).float().mean()


def test_the_checkpoint_is_self_contained_and_calibrated(toy_ckpt, toy_folder):
    content = torch.load(toy_ckpt, weights_only=True)
    assert (content["format_version"], content["classes"]) == (1, CLASSES)
    assert content["source_prior"].tolist() == pytest.approx([1 / 3] * 3)
    assert [len(content["split"][part]) for part in ("test", "val")] == [60, 48]
    assert accuracy(toy_ckpt) > 0.7
    # The stored head, on images read without ofu, gives the calibrated loss that training reported.
    names, steps = content["split"]["val"], content["preprocessing"]
    x = load_images(toy_folder, names)
    x = (x - torch.tensor(steps["mean"])[:, None, None]) / torch.tensor(steps["std"])[:, None, None]
    y = torch.tensor([CLASSES.index(name.split("/")[0]) for name in names])
    logits = ofu.load_model(toy_ckpt).model(x).detach()
    assert F.cross_entropy(logits, y) == pytest.approx(content["metrics"]["val_loss"], abs=1e-4)
    assert all(F.cross_entropy(scale * logits, y) > F.cross_entropy(logits, y) for scale in (0.7, 1.4))


@pytest.mark.parametrize(
    "more",
    [
        ["ssl=none", "calibration=temperature"],
        ["ssl=entropy", "fit.optimiser=adamw", "fit.lr=0.01"],
        ["ssl=moco", "trainer.precision=bf16-mixed"],
    ],
)
def test_each_loss_learns(arguments, more, tmp_path):
    run("train", *arguments, *more)
    assert accuracy(tmp_path / "out" / "model.ckpt") > 0.55
    assert "val/accuracy" in rows(tmp_path / "out" / "metrics.csv")[0]


@pytest.mark.parametrize("ssl", ["rotation", "moco"])
def test_resumed_training_equals_uninterrupted(arguments, ssl, tmp_path):
    def stop(self, trainer, module):
        if trainer.current_epoch == 2:
            raise KeyboardInterrupt

    run("train", *arguments, f"ssl={ssl}", f"out={tmp_path / 'whole'}")
    with mock.patch.object(EpochCheckpoint, "on_train_epoch_start", stop):
        assert attempt("train", *arguments, f"ssl={ssl}").code != 0
    assert not (tmp_path / "out" / "model.ckpt").exists()
    assert "ssl loss" in refused("train", *arguments, "ssl=none", "resume=true")
    run("train", *arguments, f"ssl={ssl}", "resume=true")
    whole, resumed = (ofu.load_model(tmp_path / name / "model.ckpt").model for name in ("whole", "out"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    assert rows(tmp_path / "out" / "metrics.csv") == rows(tmp_path / "whole" / "metrics.csv")


def test_ddp_with_two_processes(arguments, tmp_path):
    process = spawn(
        "train",
        *arguments,
        "trainer.devices=2",
        "trainer.strategy=ddp",
        "trainer.accelerator=cpu",
        "batch_size=8",
    )
    out, err = process.communicate(timeout=400)
    assert process.returncode == 0, err
    assert out.count("Accuracy") == 1
    # 192 images, over two processes that take eight each.
    assert torch.load(tmp_path / "out" / "last.ckpt", weights_only=True)["global_step"] == 3 * 12
    assert accuracy(tmp_path / "out" / "model.ckpt") > 0.55


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ("modle=small", "modle"),
        ("model=resnet19", "resnet19"),
        ("ssl=jigsaw", "rotation"),
        ("data.root=nowhere", "nowhere"),
        ("batch_size=0", "batch_size"),
        ("batch_size=1000000", "limit"),
        ("data.size=100000", "limit"),
        ("fit.lr=fast", "lr"),
        ("fit.lr=1e30", "diverged"),
        ("trainer.max_epochs=-3", "max_epochs"),
        ("trainer.precision=12", "recision"),
        ("model.std=0", "std"),
        ("model.width=0", "width"),
        ("split_seed=x", "split_seed"),
        ("calibration=platt", "platt"),
    ],
)
def test_a_mistake_gets_one_line(arguments, mistake, named):
    assert named in refused("train", *arguments, mistake)


def test_weights_for_torchvisions_resnet18_get_its_name(arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), tmp_path / "w.pt")
    data = [argument for argument in arguments if argument.startswith(("data", "out"))]
    for program in ("train", "adapt"):
        line = refused(program, *data, "model=resnet18", "model.weights='~/w.pt'")
        assert "conv1.weight" in line and "model=torchvision/resnet18" in line


def test_a_message_keeps_the_spaces_in_a_name(arguments):
    assert "two  spaces" in refused("train", *arguments, "data.root='two  spaces'")


def test_unusable_data_is_named(arguments, toy_folder, tmp_path):
    root = shutil.copytree(toy_folder, tmp_path / "data")
    (root / "yellow").mkdir()
    assert "yellow" in refused("train", *arguments, f"data.root={root}")
    (root / "yellow").rmdir()
    (root / "red" / "2.png").write_bytes((root / "red" / "2.png").read_bytes()[:120])
    assert str(root / "red" / "2.png") in refused("train", *arguments, f"data.root={root}")


def test_results_are_not_overwritten(arguments, toy_ckpt, tmp_path):
    out = shutil.copytree(toy_ckpt.parent, tmp_path / "out")
    assert "overwrite=true" in refused("train", *arguments)
    assert "nowhere" in refused("train", *arguments, "overwrite=true", "data.root=nowhere")
    assert (out / "model.ckpt").read_bytes() == toy_ckpt.read_bytes()
