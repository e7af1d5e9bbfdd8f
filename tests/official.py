"""Tiny generated data sets, in the layouts of the official downloads."""

import pickle
import struct
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision import datasets

CIFAR10 = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
STL10 = ["airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck"]


def accept(monkeypatch):
    """Have torchvision take the files despite their checksums, and never download."""

    def no_download(*_, **__):
        raise OSError("tests do not download")

    for module in (datasets.cifar, datasets.stl10, datasets.mnist, datasets.eurosat):
        monkeypatch.setattr(module, "download_and_extract_archive", no_download)
        if hasattr(module, "check_integrity"):
            monkeypatch.setattr(module, "check_integrity", lambda path, *_: Path(path).is_file())


def pictures(count, classes, side, seed):
    """uint8 (count, side, side, 3) and labels. Each class has its own colour, under noise."""
    labels = np.arange(count) % classes
    colours = np.random.default_rng(classes).integers(30, 200, (classes, 1, 1, 3))
    noise = np.random.default_rng(seed).integers(0, 50, (count, side, side, 3))
    return (colours[labels] + noise).astype(np.uint8), labels


def _dump(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content))


def _cifar_batch(path, count, classes, key, seed):
    images, labels = pictures(count, classes, 32, seed)
    _dump(path, {"data": images.transpose(0, 3, 1, 2).reshape(count, -1), key: labels.tolist()})


def cifar10(root):
    folder = root / "cifar-10-batches-py"
    for seed, name in enumerate([*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]):
        _cifar_batch(folder / name, 30, 10, "labels", seed)
    _dump(folder / "batches.meta", {"label_names": CIFAR10})


def cifar100(root):
    folder = root / "cifar-100-python"
    _cifar_batch(folder / "train", 300, 100, "fine_labels", 0)
    _cifar_batch(folder / "test", 100, 100, "fine_labels", 1)
    _dump(folder / "meta", {"fine_label_names": [f"kind{k:02}" for k in range(100)]})


def stl10(root):
    folder = root / "stl10_binary"
    folder.mkdir(parents=True)
    for seed, (part, count) in enumerate([("train", 50), ("test", 20), ("unlabeled", 1)]):
        images, labels = pictures(count, 10, 96, seed)
        images.transpose(0, 3, 2, 1).tofile(folder / f"{part}_X.bin")
        (labels + 1).astype(np.uint8).tofile(folder / f"{part}_y.bin")
    (folder / "class_names.txt").write_text("\n".join(STL10) + "\n")


def fashion_mnist(root):
    folder = root / "FashionMNIST" / "raw"
    folder.mkdir(parents=True)
    for seed, (part, count) in enumerate([("train", 100), ("t10k", 30)]):
        images, labels = pictures(count, 10, 28, seed)
        header = struct.pack(">4I", 2051, count, 28, 28)
        (folder / f"{part}-images-idx3-ubyte").write_bytes(header + images[..., 0].tobytes())
        header = struct.pack(">2I", 2049, count)
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(header + labels.astype(np.uint8).tobytes())


def _class_folders(folder, names, count, side, suffix, seed):
    for i, (image, label) in enumerate(zip(*pictures(count, len(names), side, seed), strict=True)):
        (folder / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / names[label] / f"{i}{suffix}")


def cinic10(root):
    for seed, (part, count) in enumerate([("train", 100), ("valid", 10), ("test", 30)]):
        _class_folders(root / "cinic10" / part, CIFAR10, count, 32, ".png", seed)


def eurosat(root):
    _class_folders(root / "eurosat" / "2750", [f"Land{k}" for k in range(10)], 100, 64, ".jpg", 0)


WRITERS = {writer.__name__: writer for writer in (cifar10, cifar100, stl10, fashion_mnist, cinic10, eurosat)}
"""Each takes the folder that `data.root` will name."""
