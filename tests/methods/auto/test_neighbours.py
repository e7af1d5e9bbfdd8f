"""What `auto` takes from the rows around each one: their votes, and how far they err alike."""

import numpy as np
import pytest
import torch
from scipy.signal import lfilter

import clusters
from ofu.core import blend, runs
from ofu.core.symptoms import symptoms


def wandering(count, width, correlation, seed):
    """Noise of unit variance, in which each row follows the one before."""
    steps = np.random.default_rng(seed).standard_normal((count, width))
    return torch.from_numpy(lfilter([(1 - correlation**2) ** 0.5], [1, -correlation], steps, 0)).float()


def errors(streams):
    """The mean errors of the frozen model and of `auto`."""
    adapter, found = clusters.online("auto"), []
    for x, labels in streams:
        adapter.reset()
        answers = clusters.model()(x), clusters.play(adapter, (x, labels), size=32)
        found.append([(logits.argmax(1) != labels).float().mean().item() for logits in answers])
    return np.mean(found, 0)


@pytest.mark.parametrize("run", [1, 50])
@pytest.mark.parametrize("correlation", [0, 0.3, 0.8])
def test_dependence_is_the_correlation_of_the_noise_however_long_the_runs_are(run, correlation):
    labels = torch.from_numpy(np.random.default_rng(0).integers(3, size=3000 // run)).repeat_interleave(run)
    scores = 10 * torch.eye(3)[labels] + wandering(3000, 3, correlation, 1)
    assert runs.dependence(scores) == pytest.approx(correlation, abs=0.05)


def independence(scores):
    return blend.independence(symptoms(scores, scores, torch.full((3,), 1 / 3), None))


def test_independent_rows_keep_the_whole_weight_of_the_mix_and_alike_ones_none():
    for count in 16, 128, 1024:
        assert np.mean([independence(wandering(count, 3, 0, seed)) for seed in range(100)]) > 0.99
    assert independence(wandering(1024, 3, 0.8, 0)) == 0
    assert independence(torch.zeros(64, 3)) == 1


@pytest.mark.parametrize(("run", "correlation"), [(1, 0), (1, 0.9), (50, 0), (50, 0.9)])
def test_persistence_compares_the_scores_with_what_a_regression_on_them_leaves(run, correlation):
    labels = torch.from_numpy(np.random.default_rng(0).integers(4, size=1000 // run)).repeat_interleave(run)
    features = clusters.MEANS[labels] + wandering(1000, clusters.WIDTH, correlation, 1)
    scores = (features @ clusters.MEANS.T).log_softmax(1)
    contrasts = (scores - scores.mean(1, keepdim=True)).double().numpy()
    design = np.column_stack([contrasts[:, 1:], np.ones(1000)])
    rest = features.numpy() - design @ np.linalg.lstsq(design, features.numpy(), rcond=None)[0]
    own, other = ((v[1:] * v[:-1]).sum() / (v * v).sum() for v in (contrasts - contrasts.mean(0), rest))
    assert runs.persistence(features, scores) == pytest.approx(own - other, abs=1e-4)


def test_rows_that_are_all_the_same_have_no_persistence():
    assert runs.persistence(torch.ones(64, 8), torch.zeros(64, 3)) == 0


@pytest.mark.parametrize(("signal", "noise", "correlation"), [(1, 1.5, 0.98), (0.5, 1, 0.95), (0.7, 1, 0.8)])
def test_a_drifting_sensor_is_corrected_and_not_taken_for_runs(signal, noise, correlation):
    """The classes come in no order, so a stretch of one answer is a stretch of mistakes."""
    labels = [clusters.sample(960, seed)[1] for seed in range(8)]
    frozen, adapted = errors(
        (signal * clusters.MEANS[own] + noise * wandering(960, clusters.WIDTH, correlation, seed), own)
        for seed, own in enumerate(labels)
    )
    assert adapted < frozen


def test_the_recent_votes_count_linearly():
    votes, lasting = wandering(40, 3, 0, 0).softmax(1), torch.tensor([0.6, 0.3, 0.1])
    weighed = blend.Blend.unadapted(lasting)._replace(of_runs=torch.tensor([0, -2.0]))
    weights = np.exp(-np.arange(39, 0, -1) / 12)
    recent = (weights @ votes[:-1].numpy() + lasting.numpy()) / (weights.sum() + 1)
    np.testing.assert_allclose(weighed.runs(votes, 1)[0], -2 * (recent - lasting.numpy()), atol=1e-5)


def test_a_shifted_stream_gains_from_its_recent_votes_when_the_mix_jumps(monkeypatch):
    def stream(seed):
        mixes = np.random.default_rng(seed).dirichlet([0.3] * clusters.CLASSES, 6)
        parts = [clusters.sample(160, 10 * seed + k, mix.tolist(), 0.4) for k, mix in enumerate(mixes)]
        x, labels = map(torch.cat, zip(*parts, strict=True))
        return x + 2 * torch.eye(clusters.WIDTH)[-1], labels

    streams = list(map(stream, range(8)))
    frozen, adapted = errors(streams)
    monkeypatch.setattr(blend, "pull", lambda *_: 0.0)
    assert adapted + 0.005 < errors(streams)[1] < frozen


@pytest.mark.parametrize("noise", [0, 0.3])
def test_a_run_that_has_ended_does_not_count_against_its_class(noise):
    """The run is a sensor that sticks, so its rows are unlike the source's and the votes get weight."""
    losses = []
    for seed in range(4):
        adapter, (x, labels) = clusters.online("auto"), clusters.sample(768, seed, signal=0.8)
        stuck = clusters.MEANS[0] + x[0] - clusters.MEANS[labels[0]] + noise * wandering(512, 12, 0, seed)
        answers = clusters.play(adapter, (torch.cat([x[:512], stuck, x[512:]]), None), size=64)
        stream = x[512:], labels[512:]
        frozen = clusters.accuracy(clusters.model()(stream[0]), stream)
        losses.append(frozen - clusters.accuracy(answers[-256:], stream))
    assert np.mean(losses) < 0.03


def test_focus_compares_how_uneven_two_mixes_are():
    recent = torch.tensor([[0.5, 0.5], [0.3, 0.7], [0.9, 0.1], [0.0, 1.0]])
    found = runs.focus(recent, torch.tensor([0.9, 0.1]))
    np.testing.assert_allclose(found[:, 0], [0, 2 * 0.2**2 / 0.4**2, 1, 1], atol=1e-6)
