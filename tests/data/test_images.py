"""Image files and class folders, as people really save them."""

import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

import official
from ofu import OfuError
from ofu.data.catalog import load_corpus
from ofu.data.images import list_images, read_image
from ofu.data.sets import Geometry
from ofu.data.splits import split

GREY = np.random.default_rng(0).integers(0, 256, (6, 10), dtype=np.uint8)
COLOUR = np.random.default_rng(1).integers(0, 256, (6, 10, 3), dtype=np.uint8)


def decoded(path, **options):
    return read_image(path, **options).permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("grey.png", Image.fromarray(GREY)),
        ("grey-alpha.png", Image.fromarray(GREY).convert("LA")),
        ("palette.png", Image.fromarray(GREY).convert("P")),
        ("palette.gif", Image.fromarray(GREY).convert("P")),
        ("16.png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        ("16.tiff", Image.fromarray(GREY.astype(np.uint16) * 257)),
        (
            "16-big-endian.tiff",
            Image.frombytes("I;16B", (10, 6), (GREY.astype(">u2") * 257).astype(">u2").tobytes()),
        ),
        ("16.pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
    ],
)
def test_grey_files(name, image, tmp_path):
    image.save(tmp_path / name)
    assert np.array_equal(decoded(tmp_path / name), GREY[..., None].repeat(3, 2))
    assert np.array_equal(decoded(tmp_path / name, channels=1), GREY[..., None])


@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.PNG"), ("CMYK", "a.tif"), ("RGB", "a.bmp")])
def test_colour_files(mode, name, tmp_path):
    Image.fromarray(COLOUR).convert(mode).save(tmp_path / name)
    assert np.array_equal(decoded(tmp_path / name), COLOUR)


@pytest.mark.parametrize(("tag", "stored"), [(3, 2), (6, 1), (8, 3)])
def test_exif_rotation_is_undone(tag, stored, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = tag
    Image.fromarray(np.rot90(COLOUR, stored)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(decoded(tmp_path / "a.png"), COLOUR)


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    for side in (10_000, 100_000):
        header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
        with pytest.raises(OfuError, match=r"a\.png.*limit"):
            read_image(tmp_path / "a.png")


@pytest.mark.parametrize("seed", range(5))
def test_files_come_in_the_order_of_their_numbers(seed, tmp_path):
    rng = np.random.default_rng(seed)
    numbers = sorted(set(rng.integers(0, 10 ** rng.integers(1, 6, 40)).tolist()))
    names = [
        f"{rng.choice(['frame', 'Frame'])}{n:0{rng.integers(1, 4)}}.{rng.choice(['png', 'JPG'])}"
        for n in numbers
    ]
    for name in rng.permutation(names):
        (tmp_path / name).touch()
    assert list_images(tmp_path) == names


def test_a_link_back_to_a_folder_lists_its_files_once(tmp_path):
    (tmp_path / "day").mkdir()
    (tmp_path / "day" / "a.png").touch()
    (tmp_path / "day" / "all").symlink_to(tmp_path)
    assert list_images(tmp_path) == ["day/a.png"]


def write(root, names, count=4):
    for k, name in enumerate(names):
        (root / name).mkdir(parents=True)
        for i in range(count):
            Image.new("RGB", (8, 8), (60 * k, 20 * i, 7)).save(root / name / f"frame{5 * i}.png")
    return root


def test_a_messy_folder_equals_a_clean_one(tmp_path):
    names = ["café au lait", "thé"]
    clean = load_corpus("folder", write(tmp_path / "clean", names), Geometry())
    messy = write(tmp_path / "messy", [unicodedata.normalize("NFD", name) for name in names])
    for folder in list(messy.iterdir()):
        (folder / "frame0.png").rename(folder / "frame0.PNG")
        Image.open(folder / "frame5.png").resize((31, 17)).convert("RGBA").save(folder / "frame5.png")
        shutil.copytree(folder, folder / ".ipynb_checkpoints")
        for clutter in (".DS_Store", "._frame5.png", "Thumbs.db", "desktop.ini"):
            (folder / clutter).write_bytes(b"\0\5\26\7")
    write(messy, [".ipynb_checkpoints", "__MACOSX"])
    (messy / "Thumbs.db").touch()
    found = load_corpus("folder", messy, Geometry())
    assert found.classes == clean.classes == names
    assert torch.equal(found.parts["train"].pixels, clean.parts["train"].pixels)
    assert found.parts["train"].labels.tolist() == [0] * 4 + [1] * 4


def test_classes_are_matched_by_name(tmp_path):
    write(tmp_path / "train", "abc")
    write(tmp_path / "test", "ac", 1)
    assert load_corpus("folder", tmp_path, Geometry()).parts["test"].labels.tolist() == [0, 2]
    write(tmp_path / "test", "d", 1)
    with pytest.raises(OfuError, match="d is not one of the model's classes"):
        load_corpus("folder", tmp_path, Geometry())


def test_the_cache_follows_the_files(tmp_path):
    write(tmp_path, "ab")
    load_corpus("folder", tmp_path, Geometry())
    Image.new("RGB", (8, 8), "white").save(tmp_path / "a" / "frame0.png")
    assert load_corpus("folder", tmp_path, Geometry()).parts["train"].pixels[0].min() == 255


def test_the_split_is_stratified_and_survives_new_files(tmp_path):
    write(tmp_path / "train", "a", 10)
    write(tmp_path / "train", "b", 5)
    write(tmp_path / "test", "ab", 1)
    first = split(load_corpus("folder", tmp_path, Geometry()))
    assert (first.train.labels.bincount().tolist(), first.val.labels.bincount().tolist()) == ([8, 4], [2, 1])
    assert not {*first.train.names} & {*first.val.names}
    Image.new("RGB", (8, 8)).save(tmp_path / "train" / "a" / "0 first.png")
    again = split(load_corpus("folder", tmp_path, Geometry()), seed=1, record=first.record())
    assert again.val.names == first.val.names


@pytest.mark.parametrize(
    ("name", "classes", "side", "seed"),
    [
        ("cifar10", 10, 32, 5),
        ("cifar100", 100, 32, 1),
        ("stl10", 10, 96, 1),
        ("fashion_mnist", 10, 28, 1),
        ("cinic10", 10, 32, 2),
    ],
)
def test_official_layouts(name, classes, side, seed, tmp_path, monkeypatch):
    official.accept(monkeypatch)
    official.WRITERS[name](tmp_path)
    corpus = load_corpus(name, tmp_path, Geometry())
    test = corpus.parts["test"]
    images, labels = official.pictures(len(test), classes, side, seed)
    images = images[..., :1].repeat(3, 3) if name == "fashion_mnist" else images
    order = test.labels.argsort(stable=True)
    assert len(corpus.classes) == classes
    assert np.array_equal(test.images(order).permute(0, 2, 3, 1), images[labels.argsort(kind="stable")])


@pytest.mark.parametrize("name", official.WRITERS)
def test_a_failed_download_says_where_the_files_go(name, tmp_path, monkeypatch):
    official.accept(monkeypatch)
    with pytest.raises(OfuError, match=str(tmp_path)):
        load_corpus(name, tmp_path, Geometry())


def test_the_bundled_data():
    parts = split(load_corpus("fashion_mini", "", Geometry(channels=1)))
    assert [len(part) for part in (parts.train, parts.val, parts.test)] == [6400, 1600, 2000]
    assert parts.test.labels.bincount().tolist() == [200] * 10
