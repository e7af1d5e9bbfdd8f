"""The verdict on adapting, the interval of `gain`, and handing the answers back to the frozen model."""

import itertools
import math

import numpy as np
import pytest
import torch

import clusters
import ofu
from clusters import accuracy, holds, online, play, sample
from ofu.core import gain, referee, sampling
from ofu.core.rows import NONE


def coins(count, chance, seed):
    return np.where(np.random.default_rng(seed).random(count) < chance, 1, -1)


def test_the_wealth_is_that_of_bettors_who_join_one_after_another():
    outcomes = coins(30, 0.7, 0)
    unspent = [1, *((1 - referee.FIRST) / math.log2(number + 1) for number in range(1, 31))]
    wanted = [
        unspent[end]
        + sum(
            (unspent[start] - unspent[start + 1]) * np.prod(1 + stake * outcomes[start:end])
            for start in range(end)
            for stake in referee.STAKES
        )
        / len(referee.STAKES)
        for end in range(1, 31)
    ]
    assert np.exp(referee.log_wealth(outcomes)[0]) == pytest.approx(wanted)


def test_a_fair_coin_leaves_the_expected_wealth_at_1():
    paths = itertools.product((1, -1), repeat=8)
    assert np.mean([np.exp(referee.log_wealth(np.array(path))[0]) for path in paths], 0) == pytest.approx(1)


def test_a_fair_coin_seldom_gets_a_verdict_however_long_it_is_watched():
    reached = [referee.log_wealth(coins(1000, 0.5, seed))[0].max() >= math.log(20) for seed in range(600)]
    assert np.mean(reached) <= 0.05


def test_nor_does_it_when_labels_come_out_of_order_and_each_is_looked_at():
    said = []
    for seed in range(100):
        outcomes, judge, verdicts = coins(40, 0.5, seed), referee.Referee(), set()
        order = np.random.default_rng(seed + 1000).permutation(40)
        for count in range(5, 41):
            known = np.sort(order[:count])
            judge.revise(0, known.tolist(), outcomes[known].tolist())
            verdicts.add(judge.verdict)
        said += verdicts
    assert said.count("helps") <= 5
    assert said.count("hurts") <= 5


@pytest.mark.parametrize(("chance", "verdict"), [(0.9, "helps"), (0.1, "hurts")])
def test_a_lopsided_coin_is_soon_found_out(chance, verdict):
    assert [referee.verdict_on(coins(24, chance, seed)) for seed in range(200)].count(verdict) >= 180


@pytest.mark.parametrize(("sign", "before", "after"), [(1, "helps", "hurts"), (-1, "hurts", "helps")])
def test_the_verdict_turns_with_the_evidence(sign, before, after):
    outcomes = sign * np.concatenate([coins(300, 0.9, 0), coins(60, 0.1, 1)])
    assert (referee.verdict_on(outcomes[:300]), referee.verdict_on(outcomes)) == (before, after)


@pytest.mark.parametrize("every", [1, 12])
def test_the_interval_of_the_gain_holds(every):
    held, misses = [], []
    for seed in range(200):
        draws = torch.Generator().manual_seed(seed)
        kind, drawn = torch.rand(2, 1200, generator=draws)
        truth, adapted, frozen = torch.zeros(1200).long(), (kind < 0.05).long(), (kind > 0.8).long()
        chosen = drawn < torch.where(adapted != frozen, 0.3, 0.03)
        rows = {"label": truth.where(chosen, NONE), "adapted": adapted, "frozen": frozen}
        rows |= {"sample": chosen, "reviewed": chosen, "priority": torch.where(adapted != frozen, 4, 0.4)}
        rows |= dict.fromkeys(("expected_gain", "frozen_lead"), torch.zeros(1200))
        rows["frozen_weight"] = torch.full((1200,), every)
        found = gain.compare({name: column[::every] for name, column in rows.items()}, 0).gain
        gained = float((frozen - adapted).float().mean())
        held.append(found.low <= gained <= found.high)
        misses.append(found.value - gained)
    assert np.mean(held) >= 0.86
    assert -0.05 < np.mean(misses) < 0.005  # Few labels lean toward no gain.


def test_the_frozen_model_s_lead_on_some_images_says_nothing_of_the_others():
    """Clean images, on which it is sure in a few disputes, and then a shift with many disputes."""
    disputed, lead = torch.arange(1000) >= 490, torch.zeros(1000)
    lead[490:500] = 0.8
    nothing, never = torch.full((1000,), NONE), torch.zeros(1000, dtype=torch.bool)
    rows = {"label": nothing, "adapted": disputed.long(), "frozen": torch.zeros(1000).long()}
    rows |= {"sample": never, "reviewed": never, "priority": torch.ones(1000), "frozen_lead": lead}
    rows |= {"expected_gain": 0.6 * disputed, "frozen_weight": torch.ones(1000)}
    assert gain.compare(rows, 0).gain.high > 0.4
    assert gain.compare({name: column[:500] for name, column in rows.items()}, 0).gain.high < 0


class Gambler(ofu.Adapter):
    """Gives a wrong class for three images in ten, by a rule that labels cannot learn."""

    def refine(self, step):
        unlucky = (1000 * step.features[:, -1:]).remainder(1) < 0.3
        return torch.where(unlucky, step.logits.roll(1, 1), step.logits)


@pytest.mark.parametrize("val", [None, clusters.VAL], ids=["no val", "val"])
@pytest.mark.parametrize("guard", [False, True])
def test_hurts_hands_back_under_the_guard_and_leaves_a_method_alone_otherwise(guard, val):
    alerts, stream = [], sample(1000)
    adapter = online([Gambler()], guard=guard, val=val, on_alert=alerts.append)
    logits = play(adapter, stream, share=0.1)
    assert adapter.verdict == "hurts"
    assert adapter.signals["verdict"] == -1
    assert adapter.signals["gain_high"] < 0
    assert "adapting_hurts" in [alert.kind for alert in alerts]
    assert torch.equal(logits[-100:], clusters.model()(stream[0][-100:])) == guard


def test_auto_hands_back_until_the_stream_changes():
    """The labels side with the frozen model wherever the two differ."""
    adapter, (x, _) = online("auto"), sample(800, prior=(12, 1, 1, 1), signal=0.4)
    frozen = clusters.model()(x)
    disputed = (play(adapter, (x, None)).argmax(1) != frozen.argmax(1)).nonzero()[:, 0]
    adapter.label(disputed, frozen.argmax(1)[disputed], random=True)
    assert adapter.verdict == "hurts"
    assert torch.equal(adapter.predict(x), frozen)
    assert torch.equal(adapter.export()(x), frozen)
    play(adapter, sample(600, seed=1))
    assert adapter.verdict == "unknown"
    assert not torch.equal(adapter.predict(x), frozen)


def test_a_gain_is_proved_and_measured():
    adapter, stream = online(), sample(1000, prior=(12, 1, 1, 1), signal=0.5)
    gained = accuracy(play(adapter, stream, share=0.06), stream) - accuracy(
        clusters.model()(stream[0]), stream
    )
    assert adapter.verdict == "helps"
    assert holds(adapter, gained, "gain")
    assert adapter.signals["gain_low"] > 0


def test_losses_that_were_picked_out_prove_nothing():
    adapter, (x, y) = online([Gambler()], guard=True), sample(300)
    wrong = (adapter(x).argmax(1) != y).nonzero()[:, 0]
    adapter.label(wrong, y[wrong])
    assert adapter.verdict == "unknown"


def test_mistakes_that_come_back_before_a_review_do_not_leave_it_the_right_answers_alone():
    adapter, (x, y) = clusters.online("source"), clusters.sample(600, signal=0.4)
    wrong = (adapter(x).argmax(1) != y).nonzero()[:, 0]
    adapter.label(wrong, y[wrong])
    ids = adapter.review(100)
    assert adapter.label(ids, y[ids]).accepted == 100
    rows = adapter._engine.monitor._readings().rows
    weights = rows["sample"] / sampling.inclusion(rows, rows["sample"])
    error = weights[rows["label"] != rows["prediction"]].sum() / weights.sum()
    assert abs(error - len(wrong) / 600) < 0.1
