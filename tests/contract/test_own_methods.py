"""Other people's methods: naming them, and checking them against the contract."""

import pytest
import torch
from torch.testing import assert_close

import harness
import ofu
import toys
from harness import BATCHES, Host, feed
from ofu.testing import BrokenContract, check_method


class Centre(ofu.Adapter):
    """A sound method: it subtracts the running mean of the logits."""

    stateful = ("mean",)

    def __init__(self, rate=0.1):
        self.rate = rate

    def start(self):
        self.mean = torch.zeros(self.context.classes)

    def refine(self, step):
        return step.logits - self.mean

    def observe(self, step):
        self.mean = self.mean.lerp(step.raw.mean(0), self.rate)

    def export(self, network):
        network.rescore(torch.tensor(1.0), -self.mean)


class Average(ofu.estimators.Estimator):
    def __init__(self, rate=0.1):
        super().__init__()
        self.rate = rate

    def update(self, evidence):
        self.marginal = self.marginal.lerp(evidence.estimate, self.rate)


MAKERS = {
    "adapter": (Centre, lambda: [Centre(0.5)]),
    "estimator": (Average, lambda: Average(0.5)),
    "function": (lambda rate=0.1: [Centre(rate)], lambda: [Centre(0.5)]),
    "recipe": (lambda options: [options.make(Centre)], lambda: [Centre(0.5)]),
}


@pytest.mark.parametrize("form", MAKERS)
def test_a_registered_method_has_options_and_loads_by_its_name(form, tmp_path):
    maker, by_hand = MAKERS[form]
    assert ofu.register_method("mine")(maker) is maker
    adapter = ofu.Online(toys.model(), "mine", val=toys.VAL, rate=0.5)
    early = feed(adapter, BATCHES[:4])
    adapter.save(tmp_path / "state.ckpt")
    late = feed(ofu.Online.load(tmp_path / "state.ckpt", toys.model()), BATCHES[4:])
    wanted = feed(ofu.Online(toys.model(), by_hand(), val=toys.VAL))
    assert_close(torch.cat([early, late]), wanted)
    assert_close(harness.predicted(Host(), ofu.make_callbacks("mine", val=toys.VAL, rate=0.5)), wanted)
    with pytest.raises(ofu.OfuError, match="Did you mean 'rate'"):
        ofu.Online(toys.model(), "mine", val=toys.VAL, rte=0.5)


def test_a_name_is_not_taken_by_accident():
    ofu.register_method("mine", Centre)
    ofu.register_method("mine", Average, replace=True)
    for name, maker, reason in [
        ("mine", Centre, "replace=True"),
        ("tent", Centre, "another name"),
        ("a b", Centre, "letters"),
        ("other", Centre(), "a class or a function"),
    ]:
        with pytest.raises(ofu.OfuError, match=reason):
            ofu.register_method(name, maker)


@pytest.mark.slow
@pytest.mark.parametrize("method", [Centre, Average(), "tent"], ids=["class", "object", "name"])
def test_a_sound_method_passes(method):
    assert check_method(method) is None


class Forgetful(Centre):
    stateful = ()


class Noisy(Centre):
    def refine(self, step):
        return step.logits + torch.rand(1)


class LearnsInRefine(Centre):
    def refine(self, step):
        self.observe(step)
        return super().refine(step)


class NeverStarts(Centre):
    def start(self):
        self.mean = getattr(self, "mean", torch.zeros(3))


class WritesSharedWeights(Centre):
    def observe(self, step):
        self.context.network.head.bias[0] += 0.1


class LeavesAHook(Centre):
    def install(self, undo):
        self.context.network.head.register_forward_pre_hook(lambda *_: None)


class ExportsWrongly(Centre):
    def export(self, network):
        pass


class NeedsTwoImages(Centre):
    def refine(self, step):
        return step.logits / step.logits.std(0)


@pytest.mark.parametrize(
    ("method", "promise"),
    [
        (Forgetful, "resumes exactly"),
        (Noisy, "only on its seed"),
        (LearnsInRefine, "`predict` changes no state"),
        (NeverStarts, "`reset` makes it new"),
        (WritesSharedWeights, "streams of a fleet"),
        (LeavesAHook, "no hook behind"),
        (ExportsWrongly, "does not predict as the adapter does"),
        (NeedsTwoImages, "A batch of 1 gave NaN"),
    ],
)
def test_each_broken_promise_is_named(method, promise):
    with pytest.raises(BrokenContract, match=promise):
        check_method(method, toys.model(), BATCHES[:4])
