"""train.py, on tiny folders."""

import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torchvision

import ofu
import toys
from ofu.data.files import list_images
from ofu.training.run import EpochCheckpoint
from programs import CLASSES, attempt, load_images, refused, rows, run, spawn, write_folder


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


class Viewing(torch.nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.fc = torch.nn.Conv2d(3, 4, 3, 2), torch.nn.Linear(36, num_classes)

    def forward(self, x):
        assert x.view(x.size(0), -1).shape[1] == 3 * 8 * 8
        x = self.conv(x).relu()
        return self.fc(x.view(x.size(0), -1))


@pytest.mark.parametrize("ssl", ["rotation", "moco"])
def test_a_model_that_calls_view_trains_and_adapts(ssl, arguments, tmp_path):
    model = f"{__name__}:Viewing"
    keys = [key for key in arguments if "width" not in key]
    run("train", *keys, f"model={model}", f"ssl={ssl}", "fit.lr=0.02")
    assert ofu.load_model(tmp_path / "out", trust=model).metrics["test_accuracy"] > 0.55
    run(
        "adapt", f"ckpt={tmp_path / 'out'}", f"model={model}", "stream.steps=2", f"out={tmp_path / 'adapted'}"
    )


def test_a_table_trains_as_its_folder_does(arguments, toy_folder, tmp_path, threads):
    files = [f"{name}/{file}" for name in CLASSES for file in list_images(toy_folder / name)]
    table = tmp_path / "labels.csv"
    table.write_text("Label;Path\n" + "".join(f"{f.split('/')[0]};{toy_folder / f}\n" for f in files))
    run("train", *arguments, "trainer.max_epochs=1", f"out={tmp_path / 'folder'}")
    run("train", *arguments, "trainer.max_epochs=1", f"data.root={table}")
    theirs, ours = (ofu.load_model(tmp_path / name) for name in ("folder", "out"))
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), atol=0, rtol=0)
    run("adapt", f"ckpt={tmp_path / 'out'}", "stream.steps=2", f"out={tmp_path / 'adapted'}")


def test_a_class_with_no_validation_image_gets_a_warning(arguments, tmp_path):
    write_folder(tmp_path / "data" / "train", 60)
    shutil.rmtree(write_folder(tmp_path / "data" / "val", 30, seed=1) / "green")
    with pytest.warns(ofu.OfuWarning, match="No validation image of class 'green'"):
        run("train", *arguments, f"data.root={tmp_path / 'data'}")
    bias = ofu.load_model(tmp_path / "out").calibration["bias"]
    assert bias[1] == pytest.approx(0, abs=1e-6)


def test_an_unwritable_cache_means_no_cache(arguments, tmp_path, monkeypatch, threads):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OFU_CACHE", str(tmp_path / "file" / "cache"))  # Permissions would not stop root.
    assert run("train", *arguments, "trainer.max_epochs=1").err.count("without a cache") == 1
    run("adapt", f"ckpt={tmp_path / 'out'}", "stream.steps=2", f"out={tmp_path / 'adapted'}")


def test_a_full_disk_gets_one_line_and_keeps_the_last_checkpoint(arguments, tmp_path):
    resource = pytest.importorskip("resource")
    run("train", *arguments, "trainer.max_epochs=1")
    last, limits = (tmp_path / "out" / "last.ckpt").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(last) // 2, limits[1]))
    try:
        line = refused("train", *arguments, "resume=true")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write" in line and "last.ckpt" in line
    assert (tmp_path / "out" / "last.ckpt").read_bytes() == last
    assert not list((tmp_path / "out").glob("*.part"))


def one_logit():
    return torch.nn.Sequential(*toys.network()[:-1], torch.nn.Linear(72, 1), torch.nn.Flatten(0))


def test_a_model_with_one_logit_is_trained_and_calibrated(arguments, toy_folder, tmp_path):
    root = shutil.copytree(toy_folder, tmp_path / "data", ignore=shutil.ignore_patterns("green"))
    model, keys = f"{__name__}:one_logit", [key for key in arguments if "width" not in key]
    run("train", *keys, f"data.root={root}", f"model={model}", "fit.probe=true", "fit.lr=0.01")
    trained = ofu.load_model(tmp_path / "out", trust=model)
    logits = trained.model(trained.preprocess([root / name for name in trained.split["val"]]))
    red = torch.tensor([float(name.startswith("red")) for name in trained.split["val"]])
    loss = F.binary_cross_entropy_with_logits(logits, red).item()
    assert loss == pytest.approx(trained.metrics["val_loss"], abs=1e-4)
    assert loss < 0.5
