import pickle

import numpy as np
import pytest
import torch

from ofu.data.cifar_c import CifarC
from ofu.errors import OfuError

LABELS = np.array([3, 0, 99, 1], dtype=np.uint8)
FOG = np.random.default_rng(0).integers(256, size=(20, 32, 32, 3), dtype=np.uint8)


@pytest.fixture
def root(tmp_path):
    np.save(tmp_path / "labels.npy", np.tile(LABELS, 5))
    np.save(tmp_path / "fog.npy", FOG)
    return tmp_path


def test_labels_are_one_severitys(root):
    labels = CifarC(str(root)).labels
    assert labels.dtype == torch.int64
    assert labels.tolist() == [3, 0, 99, 1]


@pytest.mark.parametrize(("severity", "rows"), [(1, [3, 0, 3]), (3, [11, 8, 11]), (5, [19, 16, 19])])
def test_images_come_from_the_severitys_rows(root, severity, rows):
    images = CifarC(root).images("fog", severity, torch.tensor([3, 0, 3]))
    assert images.dtype == torch.uint8
    assert np.array_equal(images.numpy(), FOG[rows].transpose(0, 3, 1, 2))


@pytest.mark.parametrize("count", [0, 1])
def test_short_indices_keep_the_batch_dimension(root, count):
    assert CifarC(root).images("fog", 2, torch.arange(count)).shape == (count, 3, 32, 32)


def test_files_are_mapped_and_results_are_copies(root):
    data, first = CifarC(root), torch.tensor([0])
    data.images("fog", 1, first).zero_()
    assert data.images("fog", 1, first).any()
    on_disk = np.load(root / "fog.npy", mmap_mode="r+")
    on_disk[0] = 7
    on_disk.flush()
    assert (data.images("fog", 1, first) == 7).all()


def test_pickling_leaves_the_images_on_disk(root):
    data, index = CifarC(root), torch.tensor([1, 2])
    expected = data.images("fog", 4, index)
    pickled = pickle.dumps(data)
    assert len(pickled) < FOG.nbytes / 10
    assert torch.equal(pickle.loads(pickled).images("fog", 4, index), expected)


def test_missing_files_are_named_with_where_they_go(root):
    with pytest.raises(OfuError, match=r"elsewhere.labels\.npy is missing.*CIFAR-10-C\.tar"):
        CifarC(root / "elsewhere")
    with pytest.raises(OfuError, match=r"snow\.npy is missing.*CIFAR-10-C\.tar"):
        CifarC(root).check("snow")


@pytest.mark.parametrize("keep", [0, 40, 5000])
def test_a_cut_download_is_refused(root, keep):
    (root / "fog.npy").write_bytes((root / "fog.npy").read_bytes()[:keep])
    with pytest.raises(OfuError, match=r"fog\.npy is unreadable, cut short"):
        CifarC(root).check("fog")


def test_a_web_page_is_refused(root):
    (root / "labels.npy").write_text("<html>Too many requests</html>")
    with pytest.raises(OfuError, match=r"labels\.npy .* not a NumPy array"):
        CifarC(root)


@pytest.mark.parametrize("array", [FOG[:15], FOG / 255, FOG.transpose(0, 3, 1, 2), np.array([{}])])
def test_malformed_images_are_refused(root, array):
    np.save(root / "fog.npy", array)
    with pytest.raises(OfuError, match=r"fog\.npy"):
        CifarC(root).check("fog")


@pytest.mark.parametrize(
    "labels", [LABELS, LABELS[:0], np.zeros(20), np.zeros((5, 4), int), np.arange(20), np.full(20, -1)]
)
def test_malformed_labels_are_refused(root, labels):
    np.save(root / "labels.npy", labels)
    with pytest.raises(OfuError, match=r"labels\.npy must"):
        CifarC(root)


@pytest.mark.parametrize(
    ("name", "severity", "index", "message"),
    [
        ("fogg", 1, [0], "Did you mean 'fog'"),
        ("fog", 0, [0], "severity"),
        ("fog", 6, [0], "severity"),
        ("fog", 1, [4], "from 0 to 3"),
        ("fog", 2, [-1], "from 0 to 3"),
        ("fog", 1, [0.0], "integers"),
        ("fog", 1, 0, "vector"),
    ],
)
def test_bad_requests_are_refused(root, name, severity, index, message):
    with pytest.raises(OfuError, match=message):
        CifarC(root).images(name, severity, torch.tensor(index))
