"""The Laplacian assignments, NOTE's memory, IABN and CoTTA's views, each against a plain calculation."""

import copy
import math
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.spatial.distance import cdist
from scipy.special import softmax
from torch import nn
from torch.testing import assert_close

from ofu import OfuError
from ofu.maths.reservoir import admit
from ofu.methods.test_time.laplacian import Laplacian
from ofu.nn.iabn import convert_to_iabn
from ofu.nn.statistics import Rule, using_rule
from ofu.nn.views import teacher_view
from ofu.seeding import generator


def random(*shape, seed=0):
    return torch.randn(shape, generator=generator(seed, *shape), dtype=torch.float64)


@pytest.mark.parametrize("options", [{}, {"symmetric": True}, {"affinity": "rbf"}, {"iterations": 2}])
def test_assignments_follow_the_iteration(options):
    logits, features = 3 * random(20, 4), random(20, 6)
    distance = np.sqrt(2 * cdist(features, features, "cosine").clip(0)) + np.diag([np.inf] * 20)
    fifth = np.sort(distance)[:, 4:5]
    graph = (distance <= fifth).astype(float)
    if "symmetric" in options:
        graph = (graph + graph.T) / 2
    if "affinity" in options:
        graph = np.exp(-0.5 * (distance / fifth.mean()) ** 2)
    z = p = softmax(logits.numpy(), 1)
    for _ in range(options.get("iterations", 100)):
        z = softmax(np.log(p) + graph @ z, 1)
    assert np.abs(z - p).max() > 0.3
    np.testing.assert_allclose(Laplacian(**options)(logits, features).exp(), z, atol=1e-5)


@pytest.mark.parametrize("affinity", ["knn", "rbf"])
@pytest.mark.parametrize(("size", "neighbours"), [(12, 0), (1, 5)])
def test_no_affinity_gives_the_source_probabilities(affinity, size, neighbours):
    logits = random(size, 4)
    assert_close(Laplacian(neighbours, affinity)(logits, random(size, 6)).exp(), logits.softmax(1))


def test_an_image_is_never_its_own_neighbour_even_among_duplicates():
    assert torch.equal(Laplacian().graph(torch.ones(4, 3)), 1 - torch.eye(4))


def test_memory_balances_a_skewed_stream():
    labels = torch.multinomial(torch.tensor([30.0, 1, 1, 1]), 2000, True, generator=generator(0)).tolist()
    held, seen = [], [0] * 4
    writes = admit(held, seen, labels, 16, generator(1))
    assert Counter(held) == dict.fromkeys(range(4), 4)
    assert [labels[writes[slot]] for slot in range(16)] == held
    assert seen == np.bincount(labels).tolist()


def test_memory_keeps_each_sample_of_a_class_equally_often():
    draw, kept = generator(0), Counter()
    for _ in range(2000):
        kept.update(admit([], [0], [0] * 12, 3, draw).values())
    np.testing.assert_allclose([kept[i] / 2000 for i in range(12)], 3 / 12, atol=0.035)


def plain_iabn(x, layer, alpha):
    maps, column = x.flatten(2), (slice(None), None)
    length = maps.shape[2]
    mean, var = layer.running_mean[column], layer.running_var[column]
    if layer.training:
        mean, var = maps.mean((0, 2))[column], maps.var((0, 2))[column]

    def shrink(value, by):
        return value.sign() * (value.abs() - by).relu()

    spread = var + layer.eps
    mean = mean + shrink(maps.mean(2, True) - mean, alpha * (spread / length).sqrt())
    var = var + shrink(maps.var(2, keepdim=True) - var, alpha * spread * math.sqrt(2 / (length - 1)))
    return ((maps - mean) / (var + layer.eps).sqrt() * layer.weight[column] + layer.bias[column]).view_as(x)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("kind", "size"), [(nn.BatchNorm1d, (30,)), (nn.BatchNorm2d, (6, 5)), (nn.BatchNorm3d, (2, 3, 4))]
)
def test_iabn_values_gradients_and_running_statistics(kind, size, training):
    plain = kind(3).double().train(training)
    plain.weight.data, plain.bias.data, plain.running_mean = random(3, 3)
    layer = convert_to_iabn(copy.deepcopy(plain), 2.0)
    offsets = random(5, 3).view(5, 3, *[1] * len(size))
    x = (random(5, 3, *size) * offsets.exp() + offsets).requires_grad_()
    ours, expected, direction = layer(x), plain_iabn(x, plain, 2.0), random(*x.shape, seed=1)
    assert_close(ours, expected)
    assert_close(
        torch.autograd.grad(ours, [x, *layer.parameters()], direction),
        torch.autograd.grad(expected, [x, *plain.parameters()], direction),
    )
    assert (plain(x) - ours).abs().max() > 0.5
    assert_close(layer.state_dict(), plain.state_dict())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_iabn_keeps_its_input_s_layout_with_and_without_gradients(layout):
    plain, direction = nn.BatchNorm2d(3).double().eval(), random(4, 3, 5, 5, seed=1)
    x = (3 * random(4, 3, 5, 5) + 2).contiguous(memory_format=layout).requires_grad_()
    layer, expected = convert_to_iabn(copy.deepcopy(plain), 2.0), plain_iabn(x, plain, 2.0)
    assert_close(torch.autograd.grad(layer(x), x, direction), torch.autograd.grad(expected, x, direction))
    with torch.no_grad():
        assert_close(layer(x), expected)
        assert layer(x).stride() == x.stride()


def test_iabn_lies_between_instance_and_batch_normalisation():
    x, layer = 2 * random(4, 3, 5, 5) + 1, nn.BatchNorm2d(3, eps=1e-12).double().eval()
    assert_close(convert_to_iabn(copy.deepcopy(layer), 1e6)(x), layer(x))
    assert_close(convert_to_iabn(layer, 0)(x), F.instance_norm(x, eps=1e-12) * math.sqrt(24 / 25))
    with pytest.raises(OfuError, match="has none"):
        convert_to_iabn(nn.GroupNorm(1, 3))


def test_a_rule_keeps_a_subclass_s_activation_and_ends_with_its_block():
    class Rectified(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    x, layer = random(4, 3, 5, 5) + 1, Rectified(3).double().eval()
    before = layer(x)
    with using_rule([layer], Rule(batch=True)):
        assert_close(layer(x), F.batch_norm(x, None, None, training=True).relu())
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 12, 20), (4, 1, 1)])
def test_views_are_seeded_images_of_the_same_shape(shape):
    x = torch.rand(2, *shape, generator=generator(0))
    first, again, other = (teacher_view(x, generator(seed)) for seed in (1, 1, 2))
    assert first.shape == x.shape and first.min() >= 0 and first.max() <= 1
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_views_flip_half_the_time_keep_grey_grey_and_add_the_stated_noise():
    ramp = torch.linspace(0.2, 0.6, 16).expand(1, 3, 16, 16)
    views = torch.cat([teacher_view(ramp, generator(seed)) for seed in range(200)])
    flipped = views[..., 0].mean((1, 2)) > views[..., -1].mean((1, 2))
    assert flipped.float().mean() == pytest.approx(0.5, abs=0.1)
    assert views.var(1).mean().sqrt() == pytest.approx(0.005, rel=0.05)
