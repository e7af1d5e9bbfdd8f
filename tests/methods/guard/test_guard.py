"""The guard: it catches collapse, and only collapse."""

import logging

import pytest
import torch

import ofu
import toys
from ofu.engine.adapter import Adapter
from ofu.methods.guard import audit

VAL = toys.labelled(300, seed=1)


def run(predict, x, size=32):
    return torch.cat([predict(part) for part in x.split(size)]).detach()


def accuracy(logits, y):
    return (logits.argmax(1) == y).float().mean().item()


class Saboteur(Adapter):
    """Multiplies the head's weights by `factor` at one batch."""

    alters_model = True

    def __init__(self, factor, at=3):
        self.factor, self.at = factor, at

    def learn(self, step):
        if self.context.clock == self.at:
            self.context.network.head.weight.data.mul_(self.factor)


class Stuck(Adapter):
    def refine(self, step):
        return step.logits + torch.tensor([0, 0, 100.0])


@pytest.mark.slow
def test_reckless_tent_collapses_unless_guarded(caplog):
    x, y = toys.labelled(4800, seed=3, prior=(1.0, 1.0, 1.0))
    frozen = accuracy(run(toys.model(), x), y)
    assert accuracy(run(ofu.Online(toys.model(), "tent", lr=3.0), x), y) < frozen - 0.1
    guarded = ofu.Online(toys.model(), "tent", lr=3.0, guard=True)
    with pytest.warns(ofu.OfuWarning, match="collapsed"), caplog.at_level(logging.WARNING):
        assert accuracy(run(guarded, x), y) > frozen - 0.02
    assert guarded.signals["guard_events"] >= 1 and "rolled back" in caplog.text


@pytest.mark.parametrize(
    ("factor", "symptom"), [(0.0, "depends on the image"), (torch.nan, "NaN or infinite")]
)
def test_an_alarm_rolls_back_and_the_frozen_model_answers_through_a_probation(factor, symptom):
    model, x = toys.model(), toys.labelled(640, seed=3)[0]
    adapter = ofu.Online(model, [Saboteur(factor)], guard=True, guard_probation=200)
    with pytest.warns(ofu.OfuWarning) as caught:
        run(adapter, x[:192])
    assert any(symptom in str(warning.message) for warning in caught)
    assert adapter.signals["guard_suspended"] == 1
    assert torch.equal(adapter.model[-1].weight, model[-1].weight)
    torch.testing.assert_close(adapter.export()(x), model(x))
    torch.testing.assert_close(run(adapter, x[192:]), run(model, x[192:]))
    assert adapter.signals["guard_suspended"] == 0 and adapter.signals["guard_events"] == 1


def test_a_stuck_reweighting_is_caught_and_a_resumed_guard_remembers():
    model, x = toys.model(), toys.images(torch.zeros(320, dtype=torch.long))
    adapter, resumed = (ofu.Online(model, [Stuck()], guard=True) for _ in range(2))
    with pytest.warns(ofu.OfuWarning, match="overrules"):
        run(adapter, x[:96])
    resumed.load_state_dict(adapter.state_dict())
    torch.testing.assert_close(run(resumed, x[96:]), run(model, x[96:]))
    assert resumed.signals["guard_events"] > 1


@pytest.mark.parametrize(("name", "options"), toys.METHODS, ids=toys.METHOD_IDS)
@pytest.mark.filterwarnings("ignore::ofu.OfuWarning")
def test_on_a_one_class_stream_the_guard_changes_nothing_unless_the_method_does_harm(name, options):
    y = torch.ones(192, dtype=torch.long)
    x, keywords = toys.images(y, seed=7), {"val": toys.VAL, "train": toys.TRAIN, **options}
    guarded = ofu.Online(toys.model(), name, guard=True, guard_every=1, **keywords)
    found, unguarded = run(guarded, x), run(ofu.Online(toys.model(), name, guard=False, **keywords), x)
    if guarded.signals["guard_events"]:
        assert accuracy(unguarded, y) < accuracy(run(toys.model(), x), y) - 0.25
    else:
        assert torch.equal(found, unguarded)


@pytest.mark.parametrize("name", ["bn", "tent"])
def test_batch_statistics_on_a_stream_of_one_class_are_caught(name):
    y = torch.full((640,), 2)
    x = toys.images(y, seed=7)
    frozen = accuracy(run(toys.model(), x), y)
    assert accuracy(run(ofu.Online(toys.model(), name), x), y) < frozen - 0.4
    with pytest.warns(ofu.OfuWarning, match="scatters"):
        assert accuracy(run(ofu.Online(toys.model(), name, guard=True), x), y) > frozen - 0.08


def test_batch_statistics_may_free_a_model_that_a_shift_has_driven_into_one_class():
    x, y = toys.labelled(640, seed=7)
    adapter = ofu.Online(toys.model(), "tent", guard=True, guard_every=1)
    assert run(toys.model(), 0.15 * x + 0.9).argmax(1).unique().numel() == 1
    assert accuracy(run(adapter, 0.15 * x + 0.9), y) > 0.7 and adapter.signals["guard_events"] == 0


def test_a_guard_before_the_method_is_refused_by_name():
    with pytest.raises(ofu.OfuError, match="put it after Tent"):
        ofu.Online(toys.model(), [ofu.callbacks.Guard(), ofu.callbacks.Tent()])(VAL[0][:8])


@pytest.mark.parametrize("label", range(3))
@pytest.mark.parametrize("name", ["auto", "tent"])
def test_a_long_one_class_stream_of_shifted_images_does_not_trip_it(name, label):
    adapter = ofu.Online(toys.model(), name, val=VAL, guard=True, guard_every=1)
    run(adapter, 0.6 * toys.images(torch.full((1600,), label), seed=8))
    assert adapter.signals["guard_events"] == 0


def test_the_guard_is_on_in_auto_and_off_elsewhere():
    for name in ("auto", "flhftl", "tent"):
        adapter = ofu.Online(toys.model(), name, val=VAL)
        adapter(VAL[0][:8])
        assert ("guard_events" in adapter.signals) == (name == "auto")


def test_overturned_predictions_count_only_where_variety_is_lost():
    spread = torch.eye(4).repeat(10, 1)
    spread[20:] *= 2
    gathered = spread.clone()
    gathered[:20] = torch.tensor([1.0, 0, 0, 0])
    assert audit.unlearning(gathered, spread, True).item() == pytest.approx(15 / 40 / audit.MOST_OVERTURNED)
    assert audit.unlearning(gathered, spread, False) == 0
    assert audit.unlearning(spread, gathered, True) == 0


def test_many_alarms_in_a_row_do_not_suspend_a_method_for_good(monkeypatch):
    adapter = ofu.Online(toys.model(), [Stuck()], guard=True, guard_probation=10)
    x = toys.images(torch.zeros(64 * 12, dtype=torch.long))
    with pytest.warns(ofu.OfuWarning, match="overrules"):
        run(adapter, x)
    assert adapter.signals["guard_events"] >= 10
    monkeypatch.setattr(Stuck, "refine", lambda _, step: step.logits)
    run(adapter, x[:256])
    assert adapter.signals["guard_suspended"] == 0
