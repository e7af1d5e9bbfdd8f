"""Each corruption against an independent calculation."""

import colorsys
from io import BytesIO

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage

from ofu.data.corruptions import corrupt
from ofu.seeding import generator


def speckles(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator("speckles"))


def flat(value, *shape):
    return torch.full(shape, value, dtype=torch.uint8)


def run(images, name, severity=5, seed=0, **options):
    return corrupt(images, name, severity, generator=generator(seed), **options)


def assert_truncates(result, expected):
    """`result` is `expected`, in grey levels, clipped and truncated."""
    shortfall = np.clip(expected, 0, 255) - result.numpy()
    assert shortfall.min() > -0.05
    assert shortfall.max() < 1


@pytest.mark.parametrize(("name", "deviation"), [("gaussian_noise", 0.1), ("shot_noise", (0.4 / 50) ** 0.5)])
def test_noise_has_its_moments(name, deviation):
    noisy = (run(flat(102, 8, 3, 32, 32), name) + 0.5) / 255
    assert noisy.mean() == pytest.approx(0.4, abs=0.003)
    assert noisy.std() == pytest.approx(deviation, rel=0.02)


def test_impulses_are_half_salt_and_hit_channels_separately():
    noisy = run(flat(102, 16, 3, 32, 32), "impulse_noise")
    values, counts = noisy.unique(return_counts=True)
    assert values.tolist() == [0, 102, 255]
    assert (counts / noisy.numel()).tolist() == pytest.approx([0.035, 0.93, 0.035], abs=0.004)
    assert (noisy != 102).any(1).float().mean() == pytest.approx(1 - 0.93**3, abs=0.01)


@pytest.mark.parametrize(("radius", "sigma"), [(0.5, 0.6), (1, 0.2), (1.5, 0.1), (3, 0.5)])
@pytest.mark.parametrize("size", [(20, 27), (3, 4)])
def test_defocus_equals_scipys_filters(radius, sigma, size):
    images = speckles(1, 3, *size)
    disk = np.hypot(*np.mgrid[-4:5, -4:5]) <= radius
    kernel = ndimage.gaussian_filter(disk / disk.sum(), sigma, radius=1)
    expected = ndimage.correlate(images.double().numpy(), kernel[None, None], mode="mirror")
    assert_truncates(run(images, "defocus_blur", parameters=(radius, sigma)), expected)


@pytest.mark.parametrize("side", [28, 32, 50, 224])
def test_defocus_grows_with_severity_at_any_size(side):
    wave = (128 + 120 * torch.cos(torch.linspace(0, 10 * torch.pi, side))).byte().expand(1, 1, side, side)
    spreads = [run(wave, "defocus_blur", severity).float().std() for severity in range(1, 6)]
    assert (torch.stack(spreads).diff() < 0).all()


@pytest.mark.parametrize("reach", [1, 3])
def test_glass_equals_a_sweep_pixel_by_pixel(reach):
    images, draws = speckles(1, 3, 14, 17), generator(0)

    def blur(x):
        return ndimage.gaussian_filter(x, (0, 0.4, 0.4), mode="nearest")

    x = np.floor(blur(images[0].double().numpy()) + 0.01)
    for _ in range(2):
        offsets = torch.randint(-reach, reach, (2, 14 - 2 * reach, 17 - 2 * reach), generator=draws)
        for row in range(14 - reach, reach, -1):
            for column in range(17 - reach, reach, -1):
                down, right = offsets[:, row - reach - 1, column - reach - 1].tolist()
                x[:, row, column] = x[:, row + down, column + right]
    assert_truncates(run(images, "glass_blur", parameters=(0.4, reach, 2))[0], blur(x))


def streaked(image, radius, sigma, degrees):
    """ImageMagick's motion blur of a (C, H, W) array, tap by tap."""
    weights = np.exp(-(np.arange(2 * radius + 1) ** 2) / (2 * sigma**2))
    direction = np.array([0, np.sin(np.radians(degrees)), np.cos(np.radians(degrees))])
    taps = [
        ndimage.shift(image, -np.round(i * direction), order=0, mode="nearest") for i in range(len(weights))
    ]
    return np.floor(np.average(taps, 0, weights) + 0.01)


def test_motion_equals_a_sum_of_shifts():
    images = speckles(3, 3, 20, 27)
    angles = 90 * torch.rand(3, generator=generator(0)).numpy() - 45
    expected = [streaked(x, 9, 2.5, angle) for x, angle in zip(images.double().numpy(), angles, strict=True)]
    assert np.abs(run(images, "motion_blur").numpy() - expected).mean() < 0.01


def zoomed(image, factor):
    side = len(image)
    crop = int(np.ceil(side / factor))
    start = (side - crop) // 2
    large = ndimage.zoom(image[start : start + crop, start : start + crop], factor, order=1, mode="nearest")
    start = (len(large) - side) // 2
    return large[start : start + side, start : start + side]


def test_zoom_equals_a_mean_of_scipys_zooms():
    images = speckles(1, 1, 32, 32)
    x = images[0, 0].double().numpy()
    expected = np.mean([x] + [zoomed(x, 1 + step / 100) for step in range(16)], 0)
    assert_truncates(run(images, "zoom_blur", 3)[0, 0], expected)


def test_snow_equals_its_recipe_in_numpy():
    images, draws = speckles(1, 3, 32, 32), generator(0)
    field = zoomed(0.3 + 0.3 * torch.randn(32, 32, generator=draws).numpy(), 1.25)
    field = np.floor(255 * np.where(field < 0.65, 0, field).clip(0, 1))
    flakes = streaked(field[None], 14, 12, 90 * torch.rand(1, generator=draws).item() - 135)
    x = images[0].double().numpy()
    whitened = 0.8 * x + 0.2 * np.maximum(x, 1.5 * np.average(x, 0, [299, 587, 114]) + 127.5)
    expected = np.floor(whitened + flakes + np.rot90(flakes, 2, (1, 2))).clip(0, 255)
    assert np.abs(run(images, "snow")[0].numpy() - expected).mean() < 0.05


def test_fog_spans_its_range_and_wraps_around():
    foggy = run(flat(204, 32, 3, 32, 32), "fog").float()
    assert (foggy.amax((1, 2, 3)) == 204).all()
    assert (foggy.amin((1, 2, 3)) == int(204 * 0.8 / (0.8 + 1.5))).all()
    for dim in (2, 3):
        steps = (foggy - foggy.roll(1, dim)).abs().movedim(dim, 0).flatten(1).mean(1)
        assert steps[0] < 1.5 * steps[1:].mean() < foggy.std() / 3


def test_brightness_equals_a_shift_in_hsv():
    images = speckles(1, 3, 1, 50)
    images[..., 0] = 0
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in images[0, :, 0].T.tolist()]
    expected = [colorsys.hsv_to_rgb(h, s, min(255, v + 0.3 * 255)) for h, s, v in hsv]
    assert_truncates(run(images, "brightness")[0, :, 0].T, expected)


def test_contrast_shrinks_each_channel_to_its_own_mean():
    images = torch.tensor([[0, 200], [100, 100], [250, 50]], dtype=torch.uint8).view(1, 3, 1, 2)
    assert run(images, "contrast").flatten().tolist() == [85, 115, 100, 100, 165, 135]


def test_elastic_equals_scipys_resampling():
    images, draws = speckles(1, 1, 32, 32), generator(0)
    anchors = np.array([[26, 26], [26, 6], [6, 6]])
    moved = anchors + 0.06 * 32 * (2 * torch.rand(3, 2, generator=draws).numpy() - 1)
    inverse = np.linalg.inv(np.linalg.solve(np.c_[anchors, np.ones(3)], np.c_[moved, np.ones(3)]).T)
    x = ndimage.affine_transform(images[0, 0].double().numpy().T, inverse.round(12), order=1, mode="mirror").T
    field = 2 * torch.rand(2, 32, 32, generator=draws).double().numpy() - 1
    field = 0.08 * 32 * ndimage.gaussian_filter(field, (0, 0.06 * 32, 0.06 * 32), truncate=3)
    expected = ndimage.map_coordinates(x, np.mgrid[:32, :32] + field[::-1], order=1, mode="reflect")
    assert_truncates(run(images, "elastic_transform", 3)[0, 0], expected)


def test_pixelate_by_half_averages_blocks():
    images = speckles(2, 3, 16, 24)
    expected = F.interpolate(F.avg_pool2d(images.float(), 2), scale_factor=2)
    assert (run(images, "pixelate", parameters=0.5) - expected).abs().max() <= 1


def test_jpeg_equals_a_saved_file():
    images, file = speckles(2, 3, 20, 27), BytesIO()
    Image.fromarray(images[1].permute(1, 2, 0).numpy()).save(file, "JPEG", quality=40)
    assert np.array_equal(run(images, "jpeg_compression")[1].permute(1, 2, 0), Image.open(file))
