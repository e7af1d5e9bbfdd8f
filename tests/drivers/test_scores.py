"""Models whose output is not K plain logits: one logit, masks, a sigmoid, a scale. Every driver agrees."""

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

import harness
import ofu
import toys
from harness import BATCHES, Host, feed, predicted

STREAM = torch.cat(BATCHES)
CLOSE = {"atol": 1e-4, "rtol": 0}


class Then(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model(x))


def with_head(weight, bias):
    model = toys.model()
    model[-1] = nn.Linear(72, len(weight))
    model[-1].load_state_dict({"weight": weight, "bias": bias})
    return model


def one_logit():
    """Class 1 against class 0."""
    return with_head(*(p[1:2] - p[:1] for p in toys.model()[-1].parameters()))


def two_logits():
    return with_head(*(torch.cat([0 * p, p]) for p in one_logit()[-1].parameters()))


TWO_CLASSES = tuple(part[toys.VAL[1] < 2] for part in toys.VAL)
BINARY = {
    "column": (lambda z: z, lambda z: z[:, 0]),
    "squeezed": (lambda z: z.squeeze(), lambda z: z),
    "sigmoid": (torch.sigmoid, lambda p: p[:, 0].logit()),
    "scaled, then sigmoid": (lambda z: (z / 2).sigmoid()[:, 0], torch.logit),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", BINARY)
@pytest.mark.parametrize("method", ["flhftl", "auto"])
def test_one_logit_is_two_classes_in_online_and_one_logit_in_a_host_and_an_export(form, method):
    dress, logit_in = BINARY[form]
    options = {"val": TWO_CLASSES, "classes": ["no", "yes"]}
    adapter = ofu.Online(Then(one_logit(), dress), method, **options)
    logits = feed(adapter)
    twin = Then(two_logits(), lambda z: z / 2) if "scaled" in form else two_logits()
    assert_close(logits.softmax(1), feed(ofu.Online(twin, method, **options)).softmax(1), atol=2e-3, rtol=0)
    hosted = predicted(Host(Then(one_logit(), dress)), ofu.make_callbacks(method, **options))
    assert hosted.shape == dress(STREAM[:, 0, 0, :1]).shape
    assert_close(logit_in(hosted).sigmoid(), logits.softmax(1)[:, 1], **CLOSE)
    exported = adapter.export()(STREAM)
    assert exported.shape == hosted.shape
    if method == "flhftl":
        assert_close(logit_in(exported).sigmoid(), adapter.predict(STREAM).softmax(1)[:, 1], **CLOSE)
    assert adapter(STREAM[:1]).shape == (1, 2)


@pytest.mark.parametrize("case", ["tent-do", "uogd", "t3a", "atlas-entropy"])
def test_methods_that_learn_take_one_logit(case):
    logits = feed(harness.online(case, one_logit(), val=TWO_CLASSES, train=None))
    assert logits.shape == (len(STREAM), 2)
    assert (logits.argmax(1) == two_logits()(STREAM).argmax(1)).float().mean() > 0.7


def test_a_black_box_may_give_one_logit():
    box = one_logit().requires_grad_(False)
    adapter = ofu.Online(nn.Identity(), "fth", val=(box(TWO_CLASSES[0]), TWO_CLASSES[1]))
    assert_close(feed(adapter, map(box, BATCHES)), feed(ofu.Online(box, "fth", val=TWO_CLASSES)), **CLOSE)


def test_a_black_box_that_gives_one_probability_is_noticed():
    with pytest.warns(ofu.OfuWarning, match="as a sigmoid's do"):
        ofu.Online(nn.Identity(), "fth", val=(one_logit()(TWO_CLASSES[0]).sigmoid(), TWO_CLASSES[1]))


def masked_in_the_bias():
    model = toys.model()
    model[-1].bias.data[2] = -torch.inf
    return model


def masked_afterwards():
    return Then(toys.model(), lambda z: z.masked_fill(torch.arange(3) == 2, -torch.inf))


@pytest.mark.slow
@pytest.mark.parametrize("model", [masked_in_the_bias, masked_afterwards])
@pytest.mark.parametrize("method", ["source", "flhftl", "tracker", "uogd", "rogd", "tent"])
@pytest.mark.filterwarnings("error::ofu.OfuWarning")
def test_masked_classes_are_never_predicted_and_the_rest_are_as_in_a_smaller_model(model, method):
    options = {"norm": "frozen"} if method == "tent" else {}
    adapter = ofu.Online(model(), method, val=toys.VAL, **options)
    logits = feed(adapter)
    assert logits[:, 2].isneginf().all()
    smaller = with_head(*(p[:2] for p in toys.model()[-1].parameters()))
    wanted = feed(ofu.Online(smaller, method, val=TWO_CLASSES, **options))
    assert (logits[:, :2].softmax(1) - wanted.softmax(1)).abs().mean() < 0.02
    assert adapter.signals["skipped"] == 0
    assert_close(predicted(Host(model()), ofu.make_callbacks(method, val=toys.VAL, **options)), logits)
    assert_close(adapter.export()(STREAM[:1]).softmax(1), adapter.predict(STREAM[:1]).softmax(1), **CLOSE)


@pytest.mark.parametrize("method", ["auto", "lame", "t3a", "note", "eata"])
def test_other_methods_work_around_a_mask(method):
    logits = feed(ofu.Online(masked_afterwards(), method, val=toys.VAL))
    assert logits[:, 2].isneginf().all()
    assert (logits.argmax(1) == masked_afterwards()(STREAM).argmax(1)).float().mean() > 0.7


def test_a_black_box_may_mask_classes_but_a_row_of_masks_alone_is_bad():
    box = masked_afterwards().requires_grad_(False)
    adapter = ofu.Online(nn.Identity(), "fth", val=(box(toys.VAL[0]), toys.VAL[1]))
    assert_close(feed(adapter, map(box, BATCHES)), feed(ofu.Online(box, "fth", val=toys.VAL)), **CLOSE)
    with pytest.warns(ofu.OfuWarning, match="skipped"):
        logits = adapter(torch.tensor([[0, 1, -torch.inf], [-torch.inf] * 3]))
    assert logits.isnan().all(1).tolist() == [False, True]


@pytest.mark.parametrize("ending", [torch.sigmoid, lambda z: (2 * z).sigmoid_()])
def test_a_sigmoid_over_several_outputs_is_warned_about_and_undone(ending):
    model = Then(toys.model(), ending)
    with pytest.warns(ofu.OfuWarning, match="sigmoid over several outputs"):
        logits = ofu.Online(model, "source")(STREAM)
    assert_close(logits.sigmoid(), model(STREAM), **CLOSE)


class TwoHeads(nn.Module):
    """It averages two heads, as DeiT does, and answers in a dict."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.other = toys.model()[:-1], toys.model()[-1], toys.model()[-1]
        self.other.weight.data *= torch.linspace(0, 2, 72)

    def forward(self, x):
        features = self.body(x)
        return {"features": features, "logits": (self.head(features) + self.other(features)) / 2}


def computed_weight(apply):
    model = toys.model()
    apply(model[-1])
    return model


def no_bias():
    model = toys.model()
    model[-1].bias = None
    return model


ODD_HEADS = {
    "scaled": (lambda: Then(toys.model(), lambda z: z / 2.5), None),
    "scaled and named": (lambda: Then(toys.model(), lambda z: z / 2.5), "model.8"),
    "shifted log-softmax": (lambda: Then(toys.model(), lambda z: (z + torch.arange(3)).log_softmax(1)), None),
    "bent": (lambda: Then(toys.model(), lambda z: 3 * z.tanh()), "model.8"),
    "averaged": (TwoHeads, "head"),
    "weight_norm": (lambda: computed_weight(weight_norm), None),
    "old weight_norm": (lambda: computed_weight(nn.utils.weight_norm), None),
    "no bias": (no_bias, None),
}


def scores(result):
    return result["logits"] if isinstance(result, dict) else result


@pytest.mark.parametrize("kind", ODD_HEADS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_what_follows_the_head_is_kept_by_online_a_host_and_an_export(kind):
    class Picks(Host):
        def scores(self, x):
            return scores(self(x))

    model, head = ODD_HEADS[kind]
    assert_close(ofu.Online(model(), "source", head=head)(STREAM), scores(model()(STREAM)))
    adapter = ofu.Online(model(), "flhftl", val=toys.VAL, head=head)
    callbacks = ofu.make_callbacks("flhftl", val=toys.VAL, head=head and f"net.{head}")
    assert_close(predicted(Picks(model()), callbacks), feed(adapter), **CLOSE)
    for exported in (adapter.export(), callbacks[0].export()):
        assert_close(scores(exported(STREAM)).softmax(1), adapter.predict(STREAM).softmax(1), **CLOSE)


def test_a_method_that_learns_a_head_takes_a_scale_and_refuses_what_is_not_linear():
    halved = with_head(*(p / 2 for p in toys.model()[-1].parameters()))
    scaled = harness.online("atlas-entropy", Then(toys.model(), lambda z: z / 2), ssl_lr=0)
    assert_close(feed(scaled), feed(harness.online("atlas-entropy", halved, ssl_lr=0)), atol=1e-3, rtol=0)
    assert_close(scaled.export()(STREAM), scaled.predict(STREAM), **CLOSE)
    with pytest.raises(ofu.OfuError, match="does more to the output of 'head'"):
        harness.online("uogd", TwoHeads(), head="head")


class Picture(torch.Tensor):
    """Like the tensor classes of fastai and MONAI."""


@pytest.mark.parametrize("case", ["auto", "note", "flhftl"])
def test_a_subclass_of_tensor_is_as_a_plain_one(case, tmp_path):
    adapter, pictures = harness.fresh(case), [x.as_subclass(Picture) for x in BATCHES]
    early = feed(adapter, pictures[:4])
    adapter.save(tmp_path / "state.ckpt")
    late = feed(ofu.Online.load(tmp_path / "state.ckpt", toys.model()), pictures[4:])
    hosted = predicted(Host(), ofu.make_callbacks(**harness.keywords(case)), pictures)
    for logits in (torch.cat([early, late]), hosted):
        assert type(logits) is torch.Tensor
        assert torch.equal(logits, harness.expected(case))
