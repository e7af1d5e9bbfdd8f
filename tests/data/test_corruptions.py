"""The interface, frost's sources, and agreement with the original generator."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from ofu.data.corruptions import NAMES, corrupt
from ofu.errors import OfuError
from ofu.seeding import generator

DETERMINISTIC = ("defocus_blur", "zoom_blur", "brightness", "contrast", "pixelate", "jpeg_compression")


def speckles(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator("speckles"))


def flat(value, *shape):
    return torch.full(shape, value, dtype=torch.uint8)


def run(images, name, severity=5, seed=0, **options):
    return corrupt(images, name, severity, generator=generator(seed), **options)


def test_names_are_in_the_standard_order():
    assert " ".join(NAMES) == (
        "gaussian_noise shot_noise impulse_noise defocus_blur glass_blur motion_blur zoom_blur snow frost "
        "fog brightness contrast elastic_transform pixelate jpeg_compression"
    )


@pytest.mark.parametrize("name", NAMES)
def test_any_shape_is_kept_and_the_input_is_untouched(name):
    small = [(0, 3, 32, 32), (2, 1, 28, 28), (1, 3, 1, 1), (2, 1, 1, 5), (2, 3, 3, 2), (1, 1, 7, 1)]
    for shape in [*small, (2, 3, 37, 75), (1, 1, 224, 224)]:
        images = speckles(*shape)
        for severity in (1, 5):
            result = run(images, name, severity)
            assert (result.shape, result.dtype) == (shape, torch.uint8)
            result.zero_()
        assert torch.equal(images, speckles(*shape))


@pytest.mark.parametrize("name", NAMES)
def test_draws_come_from_the_generator_and_differ_between_images(name):
    twins = speckles(1, 3, 32, 32).expand(2, -1, -1, -1)
    global_state = torch.get_rng_state()
    result = run(twins, name)
    assert torch.equal(torch.get_rng_state(), global_state)
    with torch.autocast("cpu"):
        assert torch.equal(result, run(twins.contiguous(memory_format=torch.channels_last), name))
    assert torch.equal(result, run(twins, name, seed=1)) == (name in DETERMINISTIC)
    assert torch.equal(result[0], result[1]) == (name in DETERMINISTIC)


@pytest.mark.parametrize("name", [name for name in NAMES if "noise" not in name and name != "frost"])
def test_grey_images_are_corrupted_as_their_rgb_copies(name):
    grey = speckles(2, 1, 32, 32)
    assert (run(grey, name).float() - run(grey.expand(-1, 3, -1, -1), name)).abs().max() <= 1


@pytest.mark.parametrize("name", [name for name in NAMES[3:] if name != "jpeg_compression"])
def test_a_large_image_is_harmed_about_as_much_as_its_thumbnail(name):
    large = F.interpolate(speckles(4, 1, 8, 8).float(), size=96, mode="bilinear")
    small = F.avg_pool2d(large, 3)
    harm_small = (run(small.byte(), name) - small).abs().mean()
    harm_large = (F.avg_pool2d(run(large.byte(), name).float(), 3) - small).abs().mean()
    assert 0.45 < harm_large / harm_small < 1.5


def test_a_large_batch_equals_its_images_one_by_one():
    images = speckles(5, 1, 200, 300)
    assert torch.equal(run(images, "pixelate"), torch.cat([run(x, "pixelate") for x in images.split(1)]))


@pytest.mark.gpu
def test_a_gpu_batch_stays_there():
    images = speckles(2, 3, 32, 32)
    assert torch.equal(run(images.cuda(), "fog"), run(images, "fog").cuda())


@pytest.mark.parametrize(
    ("name", "severity", "row"),
    [("gaussian_noise", 2, 0.06), ("fog", 3, (0.75, 2.5)), ("glass_blur", 4, [0.25, 1.0, 2.0])],
)
def test_raw_parameters_replace_the_severitys_row(name, severity, row):
    images = speckles(2, 3, 16, 16)
    assert torch.equal(run(images, name, 1, parameters=row), run(images, name, severity))


@pytest.mark.parametrize(
    ("name", "parameters"),
    {
        "gaussian_noise": 0,
        "impulse_noise": 0,
        "defocus_blur": (0, 0),
        "glass_blur": (0, 1, 0),
        "motion_blur": (0, 0),
        "zoom_blur": 1,
        "snow": (0, 0, 1, 1, 0, 0, 1),
        "frost": (1, 0),
        "fog": (0, 2),
        "brightness": 0,
        "contrast": 1,
        "elastic_transform": (0, 0, 0),
        "pixelate": 1,
    }.items(),
)
def test_no_strength_changes_nothing(name, parameters):
    images = torch.cat([speckles(1, 3, 21, 30), flat(0, 1, 3, 21, 30)])
    assert torch.equal(run(images, name, parameters=parameters), images)


@pytest.mark.parametrize(
    ("name", "severity", "parameters", "message"),
    [
        ("gausian_noise", 5, None, "Did you mean 'gaussian_noise'"),
        ("fog", 0, None, "severity"),
        ("fog", 6, (1, 2), "severity"),
        ("fog", 2.5, None, "severity"),
        ("fog", 5, 0.75, r"\[amount, decay\]"),
        ("contrast", 5, (), r"\[factor\]"),
        ("fog", 5, (1, 0), "decay of fog"),
        ("gaussian_noise", 5, -0.1, "sigma"),
        ("gaussian_noise", 5, float("nan"), "sigma"),
        ("gaussian_noise", 5, "0.1", "sigma"),
        ("shot_noise", 5, 0, "photons"),
        ("jpeg_compression", 5, 40.5, "whole"),
        ("zoom_blur", 5, 1e9, "at most 4"),
    ],
)
def test_bad_settings_are_refused_even_on_an_empty_batch(name, severity, parameters, message):
    with pytest.raises(OfuError, match=message):
        run(flat(0, 0, 3, 32, 32), name, severity, parameters=parameters)


@pytest.mark.parametrize(
    "images", [torch.zeros(1, 3, 8, 8), flat(0, 3, 8, 8), flat(0, 1, 8, 8, 3), flat(0, 1, 3, 0, 8)]
)
def test_bad_images_are_refused(images):
    with pytest.raises(OfuError, match="uint8 tensor of shape"):
        run(images, "fog")


def test_procedural_frost_is_a_bluish_grain():
    ice = run(flat(0, 64, 3, 32, 32), "frost", parameters=(0, 1)) / 255
    red, green, blue = ice.mean((0, 2, 3))
    assert 0.45 < red < green < blue < 0.75
    assert 0.05 < ice.std((2, 3)).mean() < 0.13


def test_frost_crops_photographs_shrunk_to_a_fifth(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ramp = np.tile(np.arange(250, dtype=np.uint8), (200, 1))
    Image.fromarray(ramp).save(tmp_path / "ramp.png")
    ice = run(flat(0, 16, 1, 32, 32), "frost", parameters=(0, 1), frost_folder="~").int()
    assert (ice.diff(dim=3) == 5).all()
    assert len(ice[:, 0, 0, 0].unique()) > 4


def test_frost_uses_every_photograph_however_small_and_sees_changes(tmp_path):
    def colours():
        frosted = run(flat(100, 16, 3, 40, 50), "frost", frost_folder=tmp_path)
        return frosted.movedim(1, 3).reshape(-1, 3).unique(dim=0).tolist()

    Image.new("RGB", (7, 3), (200, 0, 0)).save(tmp_path / "a.png")
    Image.new("RGB", (400, 300), (0, 0, 100)).save(tmp_path / "b.png")
    assert colours() == [[75, 75, 120], [165, 75, 75]]
    Image.new("RGB", (7, 3), (0, 0, 100)).save(tmp_path / "a.png")
    os.utime(tmp_path / "a.png", (0, 0))
    assert colours() == [[75, 75, 120]]


def test_a_bad_frost_folder_is_refused_even_on_an_empty_batch(tmp_path):
    empty = flat(0, 0, 3, 32, 32)
    with pytest.raises(OfuError, match="nowhere"):
        run(empty, "frost", frost_folder=tmp_path / "nowhere")
    with pytest.raises(OfuError, match="no image"):
        run(empty, "frost", frost_folder=tmp_path)
    (tmp_path / "broken.png").write_text("<html>")
    with pytest.raises(OfuError, match=r"broken\.png"):
        run(empty, "frost", frost_folder=tmp_path)


def original(shared, key):
    with np.load(shared / "reference/corruption-samples.npz") as samples:
        return torch.from_numpy(samples[key]).movedim(-1, -3)


@pytest.mark.parametrize("name", DETERMINISTIC)
def test_deterministic_corruptions_match_the_original_generator(shared, name):
    clean = original(shared, "clean")
    for severity, expected in enumerate(original(shared, name), 1):
        assert (run(clean, name, severity).float() - expected).abs().mean() < 2


@pytest.mark.parametrize("name", [name for name in NAMES if name not in DETERMINISTIC])
def test_random_corruptions_move_pixels_as_far_as_the_original_generator(shared, name):
    clean = original(shared, "clean").repeat(4, 1, 1, 1)
    for severity, expected in enumerate(original(shared, name), 1):
        distance = (expected.repeat(4, 1, 1, 1).float() - clean).abs().mean()
        assert (run(clean, name, severity).float() - clean).abs().mean() == pytest.approx(distance, rel=0.25)
