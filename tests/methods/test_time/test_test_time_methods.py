"""Each test-time method, with and without ODS, against a plain PyTorch loop."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ofu
import toys
from ofu.callbacks import Laplacian
from ofu.methods.test_time.cotta import default_confidence
from ofu.methods.test_time.eata import default_similarity
from ofu.nn.iabn import convert_to_iabn
from ofu.nn.views import on_device, teacher_view
from ofu.seeding import generator

# In float64, since Adam would blow up the rounding error in a gradient that should be zero.
STREAM = [0.7 * x.double() + 0.2 for x in toys.stream(5, size=16)]
CLOSE = {"atol": 2e-5, "rtol": 1e-4, "check_dtype": False}
WITH_ODS = pytest.mark.parametrize("ods", ["none", "so", "do"])


def source():
    return toys.model().double()


def on_batch_statistics():
    model = source()
    for layer in (model[1], model[4]):
        layer.train().momentum = 0.0
    return model


def scales_and_shifts(model):
    return [*model[1].parameters(), *model[4].parameters()]


def plain_ods(kind, x, features, logits):
    """The prediction, and the weight of each class in the loss."""
    p = logits.detach().softmax(1)
    if kind == "none":
        return p, torch.ones(3)
    z = Laplacian()(convert_to_iabn(source())(x), features).exp().detach()
    w = z.mean(0)
    scores = (z * p).sqrt() if kind == "do" else p * (0.96 * w + 0.04 / 3)
    return F.normalize(scores, 1), 3 * (1 - w) / 2


def entropies(logits, weights=1):
    return -(weights * logits.softmax(1) * logits.log_softmax(1)).sum(1)


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def assert_same_weights(adapter, model):
    assert_close(list(adapter.model.parameters()), list(model.parameters()), **CLOSE)
    assert_close(adapter.model[4].running_var, model[4].running_var, **CLOSE)
    assert (model[4].weight - source()[4].weight).abs().max() > 1e-3


@WITH_ODS
@pytest.mark.parametrize(("method", "make"), [("bn", on_batch_statistics), ("source", source)])
def test_methods_without_an_update(method, make, ods):
    adapter, model = ofu.Online(source(), method, ods=ods), make()
    for x in STREAM:
        assert_close(adapter(x).softmax(1), plain_ods(ods, x, model[:-1](x), model(x))[0], **CLOSE)
    assert_close(adapter.model.state_dict(), source().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("options", "make"), [({}, source), ({"norm": "batch"}, on_batch_statistics)])
def test_lame(options, make):
    adapter, model = ofu.Online(source(), "lame", **options), make()
    for x in STREAM:
        assert_close(adapter(x), Laplacian()(model(x), model[:-1](x)), **CLOSE)


@WITH_ODS
def test_tent(ods):
    adapter, model = ofu.Online(source(), "tent", ods=ods), on_batch_statistics()
    optimiser = torch.optim.Adam(scales_and_shifts(model), 1e-3)
    for x in STREAM:
        expected, weights = plain_ods(ods, x, model[:-1](x), model(x))
        assert_close(adapter(x).softmax(1), expected, **CLOSE)
        descend(optimiser, loss := entropies(model(x), weights).mean())
        assert adapter.signals["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_weights(adapter, model)


@pytest.mark.parametrize(("fisher", "ods"), [(0, "none"), (5000, "none"), (5000, "do")])
def test_eata(fisher, ods):
    train, model = toys.labelled(64, seed=3), on_batch_statistics()
    adapter = ofu.Online(source(), "eata", train=train, fisher=fisher, ods=ods)
    parameters = scales_and_shifts(model)
    origins, optimiser = copy.deepcopy(parameters), torch.optim.Adam(parameters, 1e-3)
    logits = model(train[0].double())
    gradients = torch.autograd.grad(F.cross_entropy(logits, logits.argmax(1)), parameters)
    limit, mean, redundant = 0.4 * math.log(3), None, 0
    for x in STREAM:
        logits = model(x)
        expected, weights = plain_ods(ods, x, model[:-1](x), logits)
        assert_close(adapter(x).softmax(1), expected, **CLOSE)
        logits = logits[entropies(logits) < limit]
        if mean is not None:
            novel = F.cosine_similarity(logits.softmax(1), mean[None]) < 0.4 * math.sqrt(10 / 3)
            logits, redundant = logits[novel], redundant + (~novel).sum()
        assert adapter.signals["kept"] == len(logits) / len(x)
        if not len(logits):
            continue
        now = logits.detach().softmax(1).mean(0)
        mean = now if mean is None else 0.9 * mean + 0.1 * now
        loss = (entropies(logits, weights) * (limit - entropies(logits).detach()).exp()).mean()
        for parameter, origin, gradient in zip(parameters, origins, gradients, strict=True):
            loss = loss + fisher * (gradient**2 * (parameter - origin) ** 2).sum()
        descend(optimiser, loss)
        assert adapter.signals["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert redundant
    assert_same_weights(adapter, model)


def test_eata_takes_no_step_when_nothing_is_kept():
    adapter = ofu.Online(source(), "eata", margin=1e-9, val=toys.VAL)
    adapter(STREAM[0])
    assert_close(adapter.model.state_dict(), source().state_dict(), atol=0, rtol=0)


def test_eata_without_source_data_warns_or_refuses():
    with pytest.warns(ofu.OfuWarning, match="without its Fisher term"):
        ofu.Online(source(), "eata")(STREAM[0])
    with pytest.raises(ofu.OfuError, match="train= or val="):
        ofu.Online(source(), "eata", fisher=1)


def test_thresholds_take_the_published_values():
    assert [default_similarity(k) for k in (10, 100, 1000)] == pytest.approx([0.4, 0.1, 0.05])
    assert [default_confidence(k) for k in (10, 100)] == [0.92, 0.72]


@WITH_ODS
def test_cotta(ods):
    student, teacher, anchor = (on_batch_statistics() for _ in range(3))
    optimiser = torch.optim.Adam(student.parameters(), 1e-3)
    # The doubtful batches come first: a new student is at its plain target, with only rounding to learn from.
    batches = sorted((anchor(x).softmax(1).amax(1).mean().item(), i) for i, x in enumerate(STREAM))
    options = {"momentum": 0.8, "restoration": 0.1, "augmentations": 3}
    adapter = ofu.Online(source(), "cotta", ods=ods, confidence=batches[1][0] + 1e-5, **options)
    for clock, x in enumerate(STREAM[i] for _, i in batches):
        target, draw = teacher(x).detach(), generator(0, "views", clock)
        if clock < 2:
            target = sum(teacher(teacher_view(x, draw).double()) for _ in range(3)).detach() / 3
        expected, weights = plain_ods(ods, x, teacher[:-1](x), target)
        assert_close(adapter(x).softmax(1), expected, **CLOSE)
        descend(optimiser, -(weights * target.softmax(1) * student(x).log_softmax(1)).sum(1).mean())
        draw = on_device(generator(0, "restoration", clock), x.device)
        for own, average, origin in zip(*(m.parameters() for m in (student, teacher, anchor)), strict=True):
            average.data = 0.8 * average.data + 0.2 * own.data
            own.data = torch.where(torch.rand(own.shape, generator=draw) < 0.1, origin, own).data
    assert_same_weights(adapter, student)


def test_cotta_augments_pixels_not_normalised_inputs():
    class Unnormalise(nn.Module):
        def forward(self, x):
            return x * 0.1 + 0.2

    model, x = nn.Sequential(Unnormalise(), source()), STREAM[0]
    options = {"confidence": 1.0, "augmentations": 2}
    told = ofu.Online(model, "cotta", mean=0.2, std=0.1, **options)
    assert_close(told((x - 0.2) / 0.1), ofu.Online(source(), "cotta", **options)(x), **CLOSE)
    with pytest.warns(ofu.OfuWarning, match="mean= and std="):
        ofu.Online(model, "cotta", **options)((x - 0.2) / 0.1)


@pytest.mark.parametrize(
    ("method", "ods"), [("note", "none"), ("note", "so"), ("note", "do"), ("note_lame", "none")]
)
def test_note_with_a_memory_that_holds_the_whole_stream(method, ods):
    adapter = ofu.Online(source(), method, memory=80, period=32, lr=1e-3, ods=ods)
    model = convert_to_iabn(source())
    optimiser = torch.optim.Adam(scales_and_shifts(model), 1e-3)
    for count, x in enumerate(STREAM, 1):
        features, logits = model.eval()[:-1](x), model(x)
        expected, weights = plain_ods(ods, x, features, logits)
        if method == "note_lame":
            expected = Laplacian()(logits, features).exp()
        assert_close(adapter(x).softmax(1), expected, **CLOSE)
        if count % 2 == 0:
            for layer in (model[1], model[4]):
                layer.train().momentum = 0.01
            descend(optimiser, entropies(model(torch.cat(STREAM[:count])), weights).mean())
    assert_same_weights(adapter, model)


def test_note_s_memory_holds_stream_images_balanced_by_predicted_class():
    adapter, images = ofu.Online(toys.model(), "note", memory=9, period=1000), torch.cat(toys.stream(30))
    predicted = torch.cat([adapter(x).argmax(1) for x in images.split(7)])
    memory = adapter.state_dict()["adapters"][1]["images"]
    positions = [(images == image).flatten(1).all(1).nonzero().item() for image in memory]
    assert predicted.bincount().max() > 120
    assert predicted[positions].bincount().tolist() == [3, 3, 3]


@pytest.mark.parametrize(
    ("method", "options", "iabn"),
    [
        ("tent", {"norm": "frozen"}, False),
        ("eata", {"norm": "frozen", "fisher": 0}, False),
        ("cotta", {"norm": "frozen", "augmentations": 0, "ods": "do", "ods_optimiser": False}, False),
        ("note", {"period": 16}, True),
    ],
)
def test_exported_model_predicts_as_the_method_does(method, options, iabn):
    adapter = ofu.Online(convert_to_iabn(source()) if iabn else source(), method, lr=0.05, **options)
    for x in STREAM:
        adapter(x)
    assert_close(adapter.export()(x), adapter.predict(x), **CLOSE)
    assert not torch.allclose(adapter.predict(x), source()(x).float(), atol=1e-3)


@pytest.mark.parametrize(
    ("method", "options", "reason"),
    [
        ("tent", {}, "own statistics"),
        ("note", {}, "model.iabn=true"),
        ("lame", {}, "others in its batch"),
        ("cotta", {"norm": "frozen", "augmentations": 1}, "random views"),
        ("source", {"ods": "so"}, "rest of its batch"),
    ],
)
def test_export_is_refused_where_no_weights_predict_alike(method, options, reason):
    adapter = ofu.Online(source(), method, **options)
    adapter(STREAM[0])
    with pytest.raises(ofu.OfuError, match=reason):
        adapter.export()
