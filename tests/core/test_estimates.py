"""Accuracy, its interval, and the comparison with the frozen model."""

import os
import subprocess
import sys

import pytest
import torch
from scipy import stats

import clusters
from clusters import Altered, accuracy, holds, online, play, sample
from ofu.core import graph, interval
from ofu.core.monitor import Monitor
from ofu.core.records import Served
from ofu.core.rows import NONE
from ofu.core.sampling import inclusion
from ofu.core.settings import Settings
from ofu.maths.repetition import repetition


@pytest.mark.parametrize("prior", [(1, 1, 1, 1), (0, 1, 0, 0), (8, 1, 1, 0)])
def test_label_shift_is_not_taken_for_a_failure(prior):
    adapter, stream = online(), sample(1500, prior=prior)
    logits, frozen = play(adapter, stream), clusters.model()(stream[0])
    signals = adapter.signals
    assert signals["accuracy"] == pytest.approx(accuracy(logits, stream), abs=0.015)
    assert signals["frozen_accuracy"] == pytest.approx(accuracy(frozen, stream), abs=0.02)
    differs = (logits.argmax(1) != frozen.argmax(1))[-1000:]
    assert signals["disagreement"] == pytest.approx(differs.float().mean().item(), abs=1e-5)


@pytest.mark.parametrize("prior", [(1, 1, 1, 1), (0, 1, 0, 0), (8, 1, 1, 0)])
def test_the_interval_holds_at_its_rate_under_label_shift(prior):
    adapter, held = online(), 0
    for seed in range(20):
        adapter.reset()
        stream = sample(1500, seed, prior)
        held += holds(adapter, accuracy(play(adapter, stream, 100), stream))
    assert held >= 17


@pytest.mark.parametrize("method", ["source", "auto"])
def test_a_shift_lowers_the_estimate_and_widens_the_interval(method):
    found = []
    for signal in (1, 0.4):
        adapter, stream = online(method), sample(1000, signal=signal)
        assert holds(adapter, accuracy(play(adapter, stream), stream))
        found.append(adapter.signals)
    clean, shifted = (signals["accuracy_high"] - signals["accuracy_low"] for signals in found)
    assert shifted > 3 * clean
    assert found[1]["accuracy"] < found[0]["accuracy"] - 0.15
    assert found[0]["labels_needed"] == 0 < found[1]["labels_needed"]


@pytest.mark.parametrize("method", ["lame", "t3a"])
@pytest.mark.parametrize("prior", [(1, 1, 1, 1), (8, 1, 1, 0)])
def test_a_method_s_own_certainty_is_not_believed(method, prior):
    adapter = online(method, val=sample(1000, 99, signal=0.6))
    stream = sample(1000, prior=prior, signal=0.6)
    truth = accuracy(play(adapter, stream), stream)
    assert holds(adapter, truth)
    assert holds(adapter, truth - accuracy(clusters.model()(stream[0]), stream), "gain")


def test_the_batch_size_does_not_matter():
    found = []
    for size in 50, 1000:
        play(adapter := online("source"), sample(1000, signal=0.5), size)
        found.append([adapter.signals[name] for name in ("accuracy", "accuracy_low", "accuracy_high")])
    assert found[0] == pytest.approx(found[1], abs=0.02)


def test_one_image_a_step_gives_the_frozen_accuracy_an_interval():
    adapter, (x, y) = online([Altered()]), sample(400, signal=0.7)
    play(adapter, (x, y), size=1)
    adapter.label(range(400), y)
    assert holds(adapter, accuracy(clusters.model()(x), (x, y)), "frozen_accuracy")
    assert adapter.signals["frozen_accuracy_high"] - adapter.signals["frozen_accuracy_low"] > 0.1


@pytest.mark.slow
def test_float64_may_be_the_default_from_before_the_import():
    program = (
        "import torch; torch.set_default_dtype(torch.float64); import clusters as c\n"
        "a = c.online('auto', coverage=0.9, max_error=0.1); c.play(a, c.sample(300), share=0.1)\n"
        "assert a.signals['accuracy'] > 0.9 and a.by_class()"
    )
    paths = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": paths})


def test_with_every_label_both_accuracies_are_exact():
    adapter, stream = online(), sample(1200, prior=(8, 1, 1, 0), signal=0.5)
    logits = play(adapter, stream, size=200)
    adapter.label(range(1199, -1, -1), stream[1].flip(0))
    signals = adapter.signals
    assert signals["accuracy_low"] == signals["accuracy_high"] == pytest.approx(accuracy(logits, stream))
    frozen = accuracy(clusters.model()(stream[0]), stream)
    assert signals["frozen_accuracy"] == pytest.approx(frozen, abs=1e-5)


def test_without_val_there_is_no_estimate_until_labels_come():
    adapter, stream = online("lame", val=None), sample(1000, signal=0.4)
    logits = play(adapter, stream)
    assert "accuracy" not in adapter.signals
    assert "disagreement" in adapter.signals
    adapter.label(range(0, 1000, 10), stream[1][::10], random=True)
    assert adapter.signals["accuracy_low"] < accuracy(logits, stream) < adapter.signals["accuracy_high"]


def test_labels_from_before_the_window_still_remove_bias():
    adapter, stream = online("source"), clusters.with_a_new_look(2500)
    truth = accuracy(play(adapter, stream, size=250), stream)
    before = adapter.signals["accuracy"]
    adapter.label(range(1500), stream[1][:1500])
    assert abs(adapter.signals["accuracy"] - truth) < abs(before - truth) / 2


@pytest.mark.slow
def test_review_does_not_bias_the_estimate_when_the_surest_are_wrong():
    """The doubtful images, which review prefers, are all right here, and three in ten of the rest wrong."""
    misses, naive, held = [], [], []
    for seed in range(25):
        draws = torch.Generator().manual_seed(seed)
        doubtful = torch.rand(1000, generator=draws) < 0.3
        right = doubtful | (torch.rand(1000, generator=draws) < 0.7)
        logits = torch.stack([torch.where(doubtful, 0.5, 3.0), torch.zeros(1000)], 1)
        features, monitor = (
            torch.randn(1000, 4, generator=draws),
            Monitor(2, None, Settings(seed=seed, adapts=False)),
        )
        monitor.record(Served(features, logits, logits, logits, logits))
        asked = monitor.review(100)
        monitor.label(asked, (~right[asked]).long())
        signals, truth = monitor.signals(), right.float().mean().item()
        misses.append(signals["accuracy"] - truth)
        naive.append(right[asked].float().mean().item() - truth)
        held.append(signals["accuracy_low"] <= truth <= signals["accuracy_high"])
    assert sum(naive) / 25 > 0.1
    assert abs(sum(misses) / 25) < 0.03
    assert sum(held) >= 19


def test_random_labels_alone_give_the_beta_interval():
    label = torch.full((100_000,), NONE)
    label[:200] = (torch.arange(200) >= 140).long()
    rows = {
        "label": label,
        "prediction": torch.zeros_like(label),
        "reviewed": label > 1,
        "sample": label >= 0,
    }
    rows |= {"chance": torch.full((100_000,), 0.5), "priority": torch.ones(100_000)}
    assert interval.accuracy(rows, {}, interval.Forecast(0, 5.0)) == pytest.approx(
        (0.7, *stats.beta(140, 60).interval(0.9)), abs=0.006
    )


def test_inclusion_matches_simulated_draws():
    priority, draws = torch.linspace(0.2, 4, 60), torch.Generator().manual_seed(0)
    drawn = torch.multinomial(priority.expand(4000, -1), 30, generator=draws)
    reviewed = torch.zeros(60, dtype=torch.bool).index_fill_(0, drawn[0], True)
    found = inclusion({"reviewed": reviewed, "priority": priority}, reviewed)
    assert torch.allclose(found, drawn.flatten().bincount() / 4000, atol=0.03)


def test_repeated_frames_count_as_fewer():
    values = torch.rand(1000, generator=torch.Generator().manual_seed(0))
    assert repetition(values) < 1.2
    assert 10 < repetition(values.repeat_interleave(10)) < 25


@pytest.mark.parametrize("width", [3, 200])
def test_the_principal_axes_are_the_singular_vectors(width):
    spreads = torch.cat([torch.tensor([16.0, 9.0, 4.0]), torch.full((width - 3,), 0.1)])
    features = 5 + spreads * torch.randn(500, width, generator=torch.Generator().manual_seed(0))
    _, values, vectors = torch.linalg.svd(features - features.mean(0), full_matrices=False)
    axes = graph.principal_axes(features, 32)
    found = (vectors[:3] @ axes.directions[:, -3:].flip(1)).abs()
    torch.testing.assert_close(found, torch.eye(3), atol=2e-3, rtol=0)
    torch.testing.assert_close(axes.variances[-3:].flip(0), values[:3] ** 2 / 500, atol=0, rtol=1e-3)


def test_the_principal_axes_of_identical_images_are_finite():
    assert all(part.isfinite().all() for part in graph.principal_axes(torch.ones(1, 50), 32))
