"""A new version of the model keeps the class mix, and says what it drops."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import harness
import ofu
import toys
from harness import BATCHES, feed, fresh, keywords, online
from ofu.estimators import FTFWH

pytestmark = pytest.mark.filterwarnings("ignore:Dropped with the old model")
CLEAN = toys.stream(12, size=16)


def next_version(order=(0, 1, 2)):
    """Other weights, and another width of features, for nearly the same function."""
    model = toys.model()
    head, widen = nn.Linear(80, len(order)), nn.Linear(72, 80, bias=False)
    with torch.no_grad():
        widen.weight.copy_(1.5 * torch.eye(80, 72))
        head.weight.copy_(nn.functional.pad(model[-1].weight[list(order)], (0, 8)))
        head.bias.copy_(1.5 * model[-1].bias[list(order)])
    return nn.Sequential(*model[:-1], widen, head)


@pytest.mark.parametrize("case", ["fth", "ftfwh", "flhftl", "rogd", "mlls", "tracker", "auto", "tent-do"])
def test_the_class_mix_is_kept_and_the_stream_goes_on(case):
    old = fresh(case)
    feed(old, CLEAN)
    before = old.prior
    with pytest.warns(ofu.OfuWarning, match="Dropped with the old model: .*past images"):
        new = old.carry_over(next_version(), val=toys.VAL)
    assert_close(new.prior, before, atol=1e-3, rtol=0)
    assert ("the adapted weights" in new.dropped) == (case == "tent-do")
    for adapter in (old, new):
        adapter(CLEAN[0])
    assert_close(new.prior, old.prior, atol=0.1, rtol=0)
    assert new.last.ids == old.last.ids
    new.reset()
    assert torch.equal(feed(new, CLEAN[:2]), feed(online(case, next_version()), CLEAN[:2]))


def test_options_and_source_data_are_kept_unless_given():
    old = online("ftfwh", window=3, seed=4, check_finite="mask")
    feed(old, CLEAN)
    state = old.carry_over(next_version()).state_dict()
    assert state["identity"] == old.state_dict()["identity"]
    assert state["options"]["check_finite"] == "mask"
    wider = old.carry_over(next_version(), window=5)
    assert any("history" in phrase for phrase in wider.dropped)
    assert_close(wider.prior, old.prior, atol=0.03, rtol=0)


def test_with_other_classes_the_mix_goes_by_name_or_is_dropped():
    old = online("flhftl", classes=["cat", "dog", "fox"])
    feed(old, CLEAN)
    val = toys.VAL[0], torch.tensor([2, 0, 1])[toys.VAL[1]]
    new = old.carry_over(next_version((1, 2, 0)), val=val, classes=["dog", "fox", "cat"])
    new(CLEAN[0][:1])
    assert new.prior.argmax() == 2
    unnamed = fresh("flhftl")
    feed(unnamed, CLEAN)
    two = unnamed.carry_over(next_version((0, 1)), val=tuple(part[toys.VAL[1] < 2] for part in toys.VAL))
    assert two.prior.tolist() == [0.5, 0.5]
    assert any("class mix" in phrase for phrase in two.dropped)


def test_a_method_with_no_source_data_or_of_ones_own():
    old = ofu.Online(toys.model(), "tent")
    feed(old, CLEAN)
    assert_close(old.carry_over(next_version()).prior, old.prior)
    own = ofu.Online(toys.model(), FTFWH(window=4), val=toys.VAL)
    feed(own, CLEAN)
    with pytest.raises(ofu.OfuError, match="Pass it again as method="):
        own.carry_over(next_version())
    assert_close(own.carry_over(next_version(), FTFWH(window=4)).prior, own.prior)


def test_a_fleet_carries_every_stream_over_and_a_file_needs_no_old_model(tmp_path):
    fleet = ofu.Fleet(toys.model(), **keywords("flhftl", max_active=1))
    feed(fleet["a"], CLEAN)
    feed(fleet["b"], toys.stream(12, size=16, prior=(0.1, 0.1, 0.8)))
    new = fleet.carry_over(next_version())
    assert [int(new[name].prior.argmax()) for name in new] == [0, 2]
    fleet["b"].save(tmp_path / "b.ckpt")
    with pytest.raises(ofu.OfuError, match="other weights"):
        new.load_stream("c", tmp_path / "b.ckpt")
    assert new.load_stream("c", tmp_path / "b.ckpt", carry_over=True) == new["b"].dropped
    assert torch.equal(new["c"](BATCHES[0]), new["b"](BATCHES[0]))
    assert fleet.load_stream("c", tmp_path / "b.ckpt", carry_over=True) == []
    assert harness.same_weights(fleet["c"].model, toys.model())
