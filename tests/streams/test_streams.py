"""Simulated shifts against their formulas, and seeded properties of both kinds of stream."""

import numpy as np
import pytest
import torch
from PIL import Image

from ofu.data.sets import Geometry, ImageSet
from ofu.streams.files import FileStream
from ofu.streams.shifts import SHIFTS, Timeline
from ofu.streams.simulated import Corruptions, Pool, SimulatedStream

SOURCE = torch.tensor([0.1, 0.2, 0.3, 0.4], dtype=torch.float64)


def marginals(name, horizon=400, segments=4, **options):
    shift = SHIFTS[name](**options)
    shift.start(Timeline(SOURCE, horizon, segments, seed=0))
    return torch.stack([shift.marginal(t) for t in range(horizon)]).numpy()


T = np.arange(400)
ALPHAS = {"sinusoidal": np.sin(T % 20 * np.pi / 20), "square": T // 20 % 2, "monotone": T / 400}


@pytest.mark.parametrize("name", ALPHAS)
def test_blends(name):
    alpha = ALPHAS[name][:, None]
    np.testing.assert_allclose(marginals(name), alpha / 4 + (1 - alpha) * [1, 0, 0, 0], atol=1e-12)
    swapped = marginals(name, q=2, q_prime="source")
    np.testing.assert_allclose(swapped, alpha * [0, 0, 1, 0] + (1 - alpha) * SOURCE.numpy(), atol=1e-12)


def test_random_shifts_change_at_their_rates():
    def changes(q):
        return (np.diff(q, axis=0) != 0).any(1).sum()

    bernoulli = marginals("bernoulli", 10_000)
    assert {*bernoulli[:, 0]} == {0.25, 1}
    assert 70 < changes(bernoulli) < 130
    assert 70 < changes(marginals("dirichlet", 1000, hazard=0.1)) < 130


def test_open_world_and_class_sorted():
    q = marginals("open_world", gamma=5)
    np.testing.assert_allclose(np.sort(q), np.tile([1, 1, 1, 5], (400, 1)) / 8)
    majors = q.argmax(1).reshape(4, 100)
    assert sorted(majors[:, 0]) == [0, 1, 2, 3]
    assert (majors == majors[:, :1]).all()
    np.testing.assert_array_equal(marginals("class_sorted"), np.eye(4)[T // 100])


@pytest.mark.parametrize("name", SHIFTS)
def test_batches_follow_the_marginal_and_depend_only_on_seed_and_step(name):
    labels = torch.tensor([3, 0, 1, 1, 2, 3, 3, 0, 2])
    pixels = torch.arange(9, dtype=torch.uint8).view(9, 1, 1, 1).expand(9, 1, 4, 4)
    pool = Pool(ImageSet.whole(pixels, labels, list("012345678"), ""), Corruptions())

    def stream(seed):
        return SimulatedStream(pool, SHIFTS[name](), SOURCE, steps=40, horizon=40, batch_size=200, seed=seed)

    batches, other = list(stream(1)), stream(1)
    for batch in batches[::-1]:
        index = batch.images[:, 0, 0, 0].long()
        assert torch.equal(labels[index], batch.labels)
        assert batch.samples == [str(i) for i in index.tolist()] == other.batch(batch.step).samples
        assert (batch.labels.bincount(minlength=4) / 200 - batch.prior).abs().max() < 0.15
    assert stream(2).batch(7).samples != batches[7].samples


@pytest.mark.parametrize("seed", range(8))
def test_each_readable_file_comes_once_however_arrivals_and_stops_fall(seed, tmp_path):
    rng, state, handled, readable = np.random.default_rng(seed), None, [], []
    for numbers in np.array_split(rng.permutation(40), 4):
        for n in numbers:
            path = tmp_path / f"day{n % 2}" / f"{n}.png"
            path.parent.mkdir(exist_ok=True)
            path.touch()
            if rng.random() < 0.7:
                Image.new("L", (3, 5), int(n)).save(path)
                readable.append(n)
        for limit in (rng.integers(3), 100):
            size = int(rng.integers(1, 6))
            stream = FileStream(
                tmp_path, "ab", Geometry((4, 4), 1), Corruptions(), steps=None, batch_size=size, seed=0
            )
            if state:
                stream.load_state_dict(state)
            for batch in list(stream)[:limit]:
                stream.done(batch)
                shades = batch.images[:, 0, 0, 0].tolist()
                assert batch.samples == [f"day{n % 2}/{n}.png" for n in shades]
                assert shades == sorted(shades, key=lambda n: (n % 2, n))
                handled += shades
            state = stream.state_dict()
    assert sorted(handled) == sorted(readable)
    assert len(stream.unreadable()) == 40 - len(readable)


def test_a_recurring_stream_shows_the_same_images_at_each_visit():
    pixels = torch.arange(0, 240, 20, dtype=torch.uint8).view(12, 1, 1, 1).expand(12, 1, 4, 4)
    images = ImageSet.whole(pixels, torch.arange(12) % 4, list("abcdefghijkl"), "")
    pool = Pool(images, Corruptions(["gaussian_noise", "contrast", "shot_noise"]))
    options = {"steps": 6, "horizon": 6, "batch_size": 8, "seed": 0, "reset": True}
    once, thrice = (
        list(SimulatedStream(pool, SHIFTS["open_world"](), SOURCE, visits=n, **options)) for n in (1, 3)
    )
    assert [batch.step for batch in thrice] == list(range(18))
    assert [batch.step for batch in thrice if batch.reset] == list(range(2, 18, 2))
    for batch, first in zip(thrice, once * 3, strict=True):
        assert torch.equal(batch.images, first.images)
        assert (batch.samples, batch.corruption) == (first.samples, first.corruption)
