"""The likelihood tracker and MLLS, and auto over bare logits."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import ofu
import toys
from ofu.callbacks import CautiousReweight
from ofu.estimators import FTH, MLLS, Evidence, LikelihoodTracker
from ofu.methods.label_shift.likelihood import _kinds


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def labels_from(prior, count, seed):
    return torch.multinomial(torch.as_tensor(prior, dtype=torch.float64), count, True, generator=seeded(seed))


def scores(labels, classes, seed, gap=2.0):
    """The exact log posterior of Gaussian classes under a uniform prior, up to a constant."""
    noise = torch.randn(len(labels), classes, generator=seeded(seed))
    return gap * (noise + gap * nn.functional.one_hot(labels, classes))


def black_box(classes, each=200, gap=2.0, method="auto", **options):
    labels = torch.arange(classes * each) % classes
    return ofu.Online(nn.Identity(), method, val=(scores(labels, classes, 99, gap), labels), **options)


def error(predict, x, y, size=20):
    return (torch.cat([predict(part) for part in x.split(size)]).argmax(1) != y).float().mean().item()


def started(estimator, prior):
    estimator.start(torch.tensor(prior, dtype=torch.float64), 1000)
    return estimator


def show(estimator, probabilities):
    estimator.observe(Evidence(probabilities, probabilities.mean(0)))


def test_one_update_is_bayes_rule_over_the_dirichlet_priors():
    prior, posterior, hazard = np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.2, 0.7]), 0.01
    tracker = started(LikelihoodTracker(hazard), prior.tolist())
    show(tracker, torch.tensor(posterior[None]))

    kinds, ratio = _kinds(3), posterior / prior
    odds = np.array([kind[3] for kind in kinds]) / sum(kind[3] for kind in kinds)
    means = np.array([np.full(3, 1 / 3) if kind[1] == 1 else prior for kind in kinds])
    weights = odds * (means @ ratio) / (odds @ means @ ratio)
    shares = means * ratio / (means @ ratio)[:, None]
    history = (3 * prior + weights @ shares) / 4
    expected = np.zeros(3)
    for (strength, centre, memory, _), odd, weight, share in zip(kinds, odds, weights, shares, strict=True):
        mean, kept = [prior, np.full(3, 1 / 3), history][centre], np.exp(-1 / memory)
        expected += (1 - hazard) * weight * (strength * mean + kept * share) / (strength + kept)
        expected += hazard * odd * mean
    np.testing.assert_allclose(tracker.marginal, expected, rtol=1e-9)


@pytest.mark.parametrize("seed", range(6))
def test_the_marginal_stays_on_the_simplex_and_peeking_changes_nothing(seed):
    classes = (2, 7, 60)[seed % 3]
    prior = torch.rand(classes, generator=seeded(seed)).softmax(0).tolist()
    peeking, plain = started(LikelihoodTracker(), prior), started(LikelihoodTracker(), prior)
    for step, size in enumerate([1, 2, 70, 5, 300, 1, 9] * 2):
        batch = (10.0 ** (step % 4) * torch.randn(size, classes, generator=seeded(step))).double().softmax(1)
        informed = peeking.peek(batch)
        if informed is not None:
            torch.testing.assert_close(informed.sum(1), torch.ones(size).double(), atol=1e-3, rtol=0)
        show(peeking, batch)
        show(plain, batch)
        assert torch.equal(peeking.marginal, plain.marginal)
        assert plain.marginal.min() >= 0 and plain.marginal.sum().item() == pytest.approx(1)


def test_the_tracker_averages_a_steady_mix_and_follows_a_jump_within_a_few_batches():
    tracker, truth = started(LikelihoodTracker(), [0.25] * 4), torch.tensor([0.55, 0.25, 0.15, 0.05])
    for batch in scores(labels_from(truth, 2000, 0), 4, 0).double().softmax(1).split(20):
        show(tracker, batch)
    assert (tracker.marginal - truth).abs().max() < 0.05
    for batch in scores(torch.full((30,), 3), 4, 1).double().softmax(1).split(10):
        show(tracker, batch)
    assert tracker.marginal[3] > 0.8


def test_mlls_finds_the_maximum_of_the_likelihood_over_its_window():
    prior = [0.5, 0.3, 0.2]
    posterior = (
        (scores(labels_from([1, 2, 5], 300, 0), 3, 0, 1.0) + torch.tensor(prior).log()).double().softmax(1)
    )
    mlls = started(MLLS(images=200, iterations=500), prior)
    for batch in posterior.split(100):
        show(mlls, batch)
    grid = (
        np.array([(a, b, 200 - a - b) for a, b in itertools.product(range(201), repeat=2) if a + b <= 200])
        / 200
    )
    likelihood = np.log((posterior[100:].numpy() / prior) @ grid.T).sum(0)
    np.testing.assert_allclose(mlls.marginal, grid[likelihood.argmax()], atol=0.006)


@pytest.mark.parametrize(
    ("classes", "gap", "size"), [(2, 1.5, 1), (2, 1.5, 20), (10, 2.5, 20), (1000, 4.0, 64)]
)
def test_auto_gains_under_label_shift_and_loses_nothing_without(classes, gap, size):
    adapter = black_box(classes, max(5, 1000 // classes), gap)
    steady = labels_from([1] * classes, 600 if size == 1 else 2000, 0)
    x = scores(steady, classes, 1, gap)
    assert error(adapter, x, steady, size) <= error(nn.Identity(), x, steady) + 0.005
    skewed = labels_from([20 * classes] + [1] * (classes - 1), 300, 2)
    x = scores(skewed, classes, 3, gap)
    assert error(adapter, x, skewed, size) < 0.6 * error(nn.Identity(), x, skewed)
    assert adapter.prior[0] > 0.8 and adapter.signals["label_shift"] > 0.4


@pytest.mark.parametrize("source_prior", [None, [0.9, 0.1]])
def test_a_training_marginal_is_not_applied_twice(source_prior):
    bias, val = torch.tensor([0.9, 0.1]).log(), torch.arange(1000) % 2
    adapter = ofu.Online(nn.Identity(), val=(scores(val, 2, 0, 1.2) + bias, val), source_prior=source_prior)
    y = labels_from([0.9, 0.1], 6000, 1)
    x = scores(y, 2, 2, 1.2) + bias
    assert error(adapter, x, y, 50) <= error(nn.Identity(), x, y) + 0.003


def test_classes_that_look_the_same_are_named_and_leave_a_sound_marginal():
    labels = torch.arange(900) % 3
    x = scores(labels.clamp_max(1), 2, 0)[:, [0, 1, 1]]
    with pytest.warns(ofu.OfuWarning, match="classes 1, 2 apart"):
        adapter = ofu.Online(nn.Identity(), val=(x, labels))
    for batch in x[labels == 2].split(20):
        assert adapter(batch).isfinite().all()
    assert adapter.prior[1:].sum() > 0.9 and adapter.prior.sum().item() == pytest.approx(1)


def test_auto_does_not_take_unsure_and_biased_scores_for_label_shift():
    y = labels_from([1] * 5, 2000, 0)
    x = 0.6 * scores(y, 5, 1) + torch.tensor([1.5, 0, 0, 0, 0])
    frozen, adapter = error(nn.Identity(), x, y), black_box(5)
    assert error(black_box(5, method="tracker"), x, y) > frozen + 0.05
    assert error(adapter, x, y) < frozen + 0.01
    assert adapter.signals["trust"] == 0


@pytest.mark.parametrize("method", ["tracker", "auto"])
def test_the_rest_of_a_batch_counts_unless_predicting_first(method):
    x = scores(torch.zeros(40, dtype=torch.long), 3, 0)
    strict, informed = black_box(3, method=method, predict_first=True), black_box(3, method=method)
    torch.testing.assert_close(strict.predict(x)[:1], strict.predict(x[:1]))
    assert informed.predict(x).softmax(1)[:, 0].mean() > strict.predict(x).softmax(1)[:, 0].mean() + 0.05


def test_the_tracker_composes_with_a_feature_update():
    model = toys.model()
    adapter = ofu.Online(model, "tracker", val=toys.labelled(300, 1), ssl="entropy", tau=4)
    for x in toys.stream(12, 16):
        adapter(x)
    assert not torch.equal(adapter.model[0].weight, model[0].weight)
    assert adapter.prior[0] > 0.6


def test_cautious_reweighting_refuses_an_estimator_that_needs_a_confusion_matrix():
    with pytest.raises(ofu.OfuError, match="Give FTH to Reweight"):
        CautiousReweight(FTH())


@pytest.mark.parametrize(("shift", "most"), [("bernoulli", 0.052), ("sinusoidal", 0.0645)])
def test_auto_on_the_reference_streams(shared, shift, most):
    with np.load(shared / "reference/label-shift-streams.npz") as file:
        index = file[f"{shift}_index"].flatten()
        adapter = ofu.Online(nn.Identity(), val=(file["val_logits"], file["val_labels"]))
        x, y = (torch.from_numpy(file[name][index]) for name in ("pool_logits", "pool_labels"))
    assert error(adapter, x, y, 10) <= most
    assert adapter.signals["guard_events"] == 0
