"""Each class's count, recall and precision."""

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import precision_recall_fscore_support

import clusters
from clusters import online, play, sample
from ofu.core import counts
from ofu.core.records import Estimate
from ofu.core.rows import NONE, OTHER, shorten
from ofu.core.sampling import picked_by_class


def test_with_every_label_the_figures_are_exact():
    adapter, (x, y) = online(), sample(600, prior=(8, 2, 1, 1), signal=0.5)
    answers = play(adapter, (x, y), size=200).argmax(1)
    adapter.label(range(600), y)
    for last in 600, 250:
        records = adapter.by_class(last)
        precision, recall, _, count = precision_recall_fscore_support(y[-last:], answers[-last:])
        for name, wanted in ("precision", precision), ("recall", recall), ("count", count):
            found = np.array([getattr(record, name) for record in records])
            assert found == pytest.approx(wanted[:, None].repeat(3, 1), abs=1e-3)
    assert [record.name for record in records] == clusters.NAMES
    assert [record.predicted for record in records] == answers[-250:].bincount().tolist()


def test_a_share_has_wilsons_interval():
    found = counts._share(torch.tensor([0.15]), torch.tensor([0.15 * 0.85 / 40]))[0]
    assert found[1:].tolist() == pytest.approx(stats.binomtest(6, 40).proportion_ci(0.9, "wilson"), abs=1e-4)


def test_labels_correct_the_counts_and_the_intervals_hold():
    held, misses = [], []
    for seed in range(60):
        x, y = clusters.with_a_new_look(1000, seed)
        logits = clusters.model()(x).detach()
        chosen = torch.rand(1000, generator=torch.Generator().manual_seed(seed + 100)) < 0.15
        rows = {"prediction": logits.argmax(1), "label": y.where(chosen, NONE), "sample": chosen}
        rows |= {"reviewed": chosen, "priority": torch.ones(1000), **shorten(logits, "answer")}
        records = counts.by_class([counts.tally(rows, 4, Estimate(0.8, 0.4, 0.95))], clusters.NAMES)
        (value, low, high), truth = torch.tensor([record.count for record in records]).T, y.bincount()
        assert value.sum() == pytest.approx(1000, abs=0.1)
        held += ((low <= truth) & (truth <= high)).tolist()
        misses.append([float((each - truth).abs().sum()) for each in (value, logits.argmax(1).bincount())])
    corrected, counted = np.mean(misses, 0)
    assert np.mean(held) >= 0.87
    assert corrected < counted / 3


def test_doubt_alone_does_not_move_images_to_the_rare_classes():
    logits = 8 * torch.eye(2)[(torch.arange(1000) < 50).long()]
    never = torch.zeros(1000, dtype=torch.bool)
    rows = {"prediction": logits.argmax(1), "label": torch.full((1000,), NONE), "sample": never}
    rows |= {"reviewed": never, "priority": torch.ones(1000), **shorten(logits, "answer")}
    rare = counts.by_class([counts.tally(rows, 2, Estimate(0.85, 0.5, 0.98))], "ab")[1].count
    assert rare.value == pytest.approx(50, abs=2)
    assert rare.high > 150


def test_the_recall_that_a_rare_class_loses_to_reweighting_is_shown():
    recalls, (x, y) = [], sample(3000, prior=(49, 49, 0, 2), signal=0.7)
    for method in "source", "fth":
        adapter = online(method, val=sample(2000, 99, signal=0.7))
        truth = (play(adapter, (x, y), size=250).argmax(1) == 3)[y == 3].float().mean()
        adapter.label(range(0, 3000, 3), y[::3], random=True)
        recalls.append(adapter.by_class()[3].recall)
        assert recalls[-1].low <= truth <= recalls[-1].high
    assert recalls[1].value < recalls[0].value - 0.1


def test_mistakes_that_come_back_are_not_counted_twice():
    adapter, (x, y) = online("source"), sample(1000)
    answers = play(adapter, (x, y), size=250).argmax(1)
    wrong = (answers != y).nonzero()[:, 0]
    adapter.label(wrong, y[wrong])
    found = np.mean([record.precision.value for record in adapter.by_class()])
    assert found == pytest.approx(1 - len(wrong) / 1000, abs=0.02)


@pytest.mark.parametrize("reviewed", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_labelling_only_one_class_does_not_inflate_its_count(reviewed, seed):
    adapter, (x, y) = online("auto"), sample(1000, seed, signal=0.5)
    for part in x.split(100):
        adapter(part)
        ids = [name for name in (adapter.review(20) if reviewed else adapter.last.ids) if y[name] == 0]
        adapter.label(ids, y[ids])
    count, truth = adapter.by_class()[0].count, int((y == 0).sum())
    assert count.value == pytest.approx(truth, rel=0.1)
    assert count.low - 0.01 <= truth <= count.high


@pytest.mark.parametrize("classes", [2, 10, 300])
def test_labels_that_are_random_without_a_voucher_are_not_taken_for_a_choice_of_classes(classes):
    draws, never = torch.Generator().manual_seed(0), torch.zeros(1000, dtype=torch.bool)
    streams = [torch.randint(classes, (1000,), generator=draws) for _ in range(100)]
    tables = [{"prediction": y, "label": y.where(torch.arange(1000) < 50, NONE)} for y in streams]
    assert sum(picked_by_class(rows | {"sample": never}) for rows in tables) <= 3


def test_labels_of_the_easy_images_leave_the_others_in_doubt():
    adapter, (x, y) = online("source"), sample(1000)
    sure = (play(adapter, (x, y), size=250).softmax(1).amax(1) > 0.8).nonzero()[:, 0]
    before = adapter.by_class()[0].count
    adapter.label(sure, y[sure])
    after = adapter.by_class()[0].count
    assert after.high - after.low > 0.7 * (before.high - before.low)


@pytest.mark.parametrize("seed", range(3))
def test_images_of_no_class_are_wrong_and_the_sampled_ones_stand_for_the_rest(seed):
    adapter, (x, y) = online("source"), sample(1000, seed)
    x[::4], y[::4] = x[::4] - clusters.MEANS[y[::4]] + clusters.MEANS[0], OTHER
    truth = clusters.accuracy(play(adapter, (x, y), size=250), (x, y))
    asked = torch.tensor(adapter.review(250))
    named = asked[y[asked] != OTHER]
    adapter.label(named, y[named])
    adapter._engine.label_as_other(asked[y[asked] == OTHER])
    assert clusters.holds(adapter, truth)
    assert adapter.signals["accuracy"] == pytest.approx(truth, abs=0.05)
    found = [record.count.value for record in adapter.by_class()]
    assert found == pytest.approx(y[y != OTHER].bincount().tolist(), rel=0.25)


def test_labels_correct_only_the_counts_of_their_own_epoch():
    adapter, (x, y), clean = online("source"), sample(512), sample(1024, seed=1)
    play(adapter, (x[:, [1, 1, *range(2, 12)]] * (torch.arange(12) > 0) + 6 * torch.eye(12)[-1], y), size=64)
    adapter.label(range(512), y)
    play(adapter, clean, size=64)
    found = [record.count.value for record in adapter.by_class()]
    assert found == pytest.approx((y.bincount() + clean[1].bincount()).tolist(), abs=30)


def test_before_any_image_nothing_is_counted():
    assert [(record.count, record.recall) for record in online().by_class()] == [((0, 0, 0), None)] * 4
