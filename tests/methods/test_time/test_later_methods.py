"""SAR, ROID, RoTTA, TRIBE and T3A, against plain loops written from their equations."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.testing import assert_close

import ofu
import toys
from ofu.callbacks import SAR
from ofu.methods.test_time.rotta import Memory
from ofu.nn.iabn import convert_to_iabn
from ofu.nn.views import teacher_view
from ofu.seeding import generator

# In float64, since Adam would blow up the rounding error in a gradient that should be zero.
STREAM = [0.7 * x.double() + 0.2 for x in toys.stream(6, size=16, prior=(0.6, 0.3, 0.1))]
CLOSE = {"atol": 5e-5, "rtol": 1e-4, "check_dtype": False}
LN_K = math.log(3)
LATER = ["sar", "roid", "rotta", "tribe", "t3a"]


def source():
    return toys.model().double()


def entropy(logits):
    return Categorical(logits=logits).entropy()


def affine(model):
    return [*model[1].parameters(), *model[4].parameters()]


def on_batch_statistics():
    model = source()
    model[1].train(), model[4].train()
    return model


def with_layers(kind, *arguments):
    model = source()
    model[1], model[4] = kind(model[1], *arguments), kind(model[4], *arguments)
    return model


def step_on(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def test_sar():
    adapter, model = ofu.Online(source(), "sar", lr=0.05, margin=0.6, collapse=0), on_batch_statistics()
    optimiser = torch.optim.SGD(affine(model), 0.05, momentum=0.9)
    for x in STREAM:
        logits = model(x)
        assert_close(adapter(x), logits, **CLOSE)
        first = entropy(logits) < 0.6 * LN_K
        assert 0 < first.sum() < len(x)
        gradients = torch.autograd.grad(entropy(logits)[first].mean(), affine(model))
        length = torch.cat(gradients).norm()
        moved = copy.deepcopy(model)
        for parameter, gradient in zip(affine(moved), gradients, strict=True):
            parameter.data += 0.05 * gradient / length
        again = entropy(moved(x))[first]
        there = torch.autograd.grad(again[again < 0.6 * LN_K].mean(), affine(moved))
        for parameter, gradient in zip(affine(model), there, strict=True):
            parameter.grad = gradient
        optimiser.step()
    assert (model[1].weight - source()[1].weight).abs().max() > 0.01


@pytest.mark.parametrize(("options", "resets"), [({"collapse": 1.0}, len(STREAM)), ({"margin": 1e-12}, 0)])
def test_sar_stays_at_the_source_when_it_collapses_or_trusts_no_image(options, resets):
    adapter, plain = ofu.Online(source(), "sar", lr=0.05, **options), ofu.Online(source(), "bn")
    for x in STREAM:
        assert_close(adapter(x), plain(x))
    assert adapter.signals["resets"] == resets
    assert not adapter.state_dict()["adapters"][1]["optimiser"]["state"]


def test_sar_leaves_out_the_last_quarter_of_the_layers_whatever_their_names():
    model = nn.Sequential(*(nn.LayerNorm(4) for _ in range(8)))
    assert {name.split(".")[0] for name in SAR().choose(model)} == set("012345")


@pytest.mark.parametrize("correction", ["multiply", "add", "none"])
def test_roid(correction):
    adapter, model = ofu.Online(source(), "roid", lr=0.01, correction=correction), on_batch_statistics()
    optimiser, recent = torch.optim.Adam(affine(model), 0.01), torch.full((3,), 1 / 3).double()
    for clock, x in enumerate(STREAM):
        logits = model(x)
        p = logits.softmax(1)
        mean = p.detach().mean(0)
        smoothing = (1 / 3) / mean.max()
        prior = (mean + smoothing) / (1 + 3 * smoothing)
        wanted = {"multiply": logits * prior, "add": logits + prior.log(), "none": logits}
        assert_close(adapter(x), wanted[correction], **CLOSE)

        d, c = 1 - p.detach() @ recent / (p.detach().norm(dim=1) * recent.norm()), -entropy(logits).detach()
        d, c = ((v - v.min()) / (v.max() - v.min()) for v in (d, c))
        kept, recent = d >= d.mean(), 0.9 * recent + 0.1 * mean
        p, u = p[kept], p[kept].clamp(max=0.99)
        a = model(teacher_view(x[kept], generator(0, "views", clock), mild=True).double()).softmax(1)
        losses = -(u * (u / (1 - u) + 1e-5).log() + (p * a.log() + a * p.log()) / 2).sum(1)
        step_on(optimiser, ((3 * d * c).exp()[kept] * losses).sum() / len(x))
        for parameter, origin in zip(affine(model), affine(source()), strict=True):
            parameter.data = 0.99 * parameter.data + 0.01 * origin.data


class Robust(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias, self.training = layer.weight, layer.bias, False
        self.mean, self.var = layer.running_mean, layer.running_var

    def statistics(self, x):
        if not self.training:
            return self.mean, self.var
        mean = 0.95 * self.mean + 0.05 * x.mean((0, 2, 3))
        var = 0.95 * self.var + 0.05 * x.var((0, 2, 3), correction=0)
        self.mean, self.var = mean.detach(), var.detach()
        return mean, var

    def forward(self, x):
        mean, var = self.statistics(x)
        return ((x.movedim(1, 3) - mean) / (var + 1e-5).sqrt() * self.weight + self.bias).movedim(3, 1)


def offer(entries, new, capacity):
    """RoTTA's rule on a list of dicts. The newcomer takes the place of the entry that it replaces."""

    def badness(entry):
        return 1 / (1 + math.exp(-entry["age"] / capacity)) + entry["entropy"] / LN_K

    groups = [[e for e in entries if e["label"] == k] for k in range(3)]
    rivals = groups[new["label"]]
    if len(rivals) < capacity / 3:
        fullest = [e for group in groups if len(group) == max(map(len, groups)) for e in group]
        rivals = fullest if len(entries) == capacity else []
    if not rivals:
        entries.append(new)
    elif badness(worst := max(rivals, key=badness)) > badness(new):
        worst.update(new)
    for entry in entries:
        entry["age"] += 1


def test_rotta():
    adapter = ofu.Online(source(), "rotta", lr=0.01, memory=10, period=12, teacher_rate=0.2)
    teacher, student, entries, seen = with_layers(Robust), with_layers(Robust), [], 0
    optimiser = torch.optim.Adam(affine(student), 0.01)
    student[1].train(), student[4].train()
    for clock, x in enumerate(STREAM):
        logits = teacher.eval()(x).detach()
        assert_close(adapter(x), logits, **CLOSE)
        teacher[1].train(), teacher[4].train()
        for image, row in zip(x, logits, strict=True):
            offer(entries, {"image": image, "label": row.argmax(), "entropy": entropy(row), "age": 0}, 10)
            if (seen := seen + 1) % 12:
                continue
            images = torch.stack([e["image"] for e in entries])
            view = teacher_view(images, generator(0, "views", seen, clock)).double()
            losses = F.cross_entropy(student(view), teacher(images).softmax(1).detach(), reduction="none")
            step_on(optimiser, (losses / (1 + torch.tensor([e["age"] / 10 for e in entries]).exp())).mean())
            for average, parameter in zip(affine(teacher), affine(student), strict=True):
                average.data = 0.8 * average.data + 0.2 * parameter.data
    assert len(entries) == 10


def test_rottas_memory_with_more_classes_than_slots():
    memory = Memory(4, 100, [], [], [])
    slots = [memory.offer(label, 0.5, now) for now, label in enumerate([7, 7, 1, 2, 3, 4, 5])]
    assert slots == [0, 0, 1, 2, 3, 0, 1]
    assert memory.labels == [4, 5, 2, 3]


class Balanced(Robust):
    labels = None

    def __init__(self, layer, eta, gamma):
        super().__init__(layer)
        self.eta, self.gamma = eta, gamma
        self.mean, self.var = self.mean.repeat(3, 1), self.var.repeat(3, 1)

    def statistics(self, x):
        if self.labels is not None:
            moves, gains, shares = [], [], []
            for k in self.labels.unique():
                own = x.detach()[self.labels == k] - self.mean[k, :, None, None]
                m = min(self.eta, 1 / len(own))
                d, s = m * own.mean((2, 3)).sum(0), own.square().mean((2, 3)).sum(0)
                self.mean[k] += (1 - self.gamma) * d
                self.var[k] += (1 - self.gamma) * (m * (s - len(own) * self.var[k]) - d**2)
                moves.append(d), gains.append(m * s - d**2), shares.append(m * len(own))
            self.mean += self.gamma * sum(moves) / len(moves)
            self.var += self.gamma * (sum(gains) - sum(shares) * self.var) / len(moves)
        return self.mean.mean(0), self.var.mean(0) + self.mean.var(0)


@pytest.mark.parametrize(("eta", "gamma"), [(0.01, 0.0), (0.2, 0.3)])
def test_tribe(eta, gamma, monkeypatch):
    adapter = ofu.Online(source(), "tribe", lr=0.01, momentum=eta, sharing=gamma, margin=0.5)
    teacher, student, anchor = (with_layers(Balanced, eta, gamma) for _ in range(3))
    for i in (1, 4):
        student[i].weight, student[i].bias = teacher[i].weight, teacher[i].bias
    optimiser = torch.optim.Adam(affine(teacher), 0.01)
    for clock, x in enumerate(STREAM):
        monkeypatch.setattr(Balanced, "labels", None)
        assert_close(adapter(x), logits := teacher(x), **CLOSE)
        monkeypatch.setattr(Balanced, "labels", logits.argmax(1))
        taught, view = teacher(x), teacher_view(x, generator(0, "views", clock)).double()
        kept = entropy(taught) < 0.5 * LN_K
        assert 0 < kept.sum() < len(x)
        loss = F.cross_entropy(student(view)[kept], taught.argmax(1)[kept])
        step_on(optimiser, loss + 0.5 * F.mse_loss(taught[kept], anchor(x).detach()[kept]))


@pytest.mark.parametrize("count", [1, 5, 1000])
def test_t3a(count):
    adapter, model = ofu.Online(source(), "t3a", supports=count), source().requires_grad_(False)
    head = model[-1]
    supports = [[(entropy(head(row)), row)] for row in head.weight]
    for x in STREAM:
        features = model[:-1](x)
        for z in features:
            supports[head(z).argmax()].append((entropy(head(z)), z))
        supports = [sorted(own, key=lambda pair: pair[0])[:count] for own in supports]
        sums = [sum(z / z.norm() for _, z in own) for own in supports]
        assert_close(adapter(x), features @ torch.stack([s / s.norm() for s in sums]).T, **CLOSE)


@pytest.mark.parametrize("method", LATER)
@pytest.mark.filterwarnings("ignore::ofu.OfuWarning")
def test_single_images_repeated_frames_and_a_huge_pixel_poison_nothing(method):
    adapter, huge = ofu.Online(toys.model(), method), toys.VAL[0][:64].clone()
    huge[0, 0, 3, 3] = 1e20
    for x in (toys.VAL[0][:1], toys.VAL[0][:1].repeat(127, 1, 1, 1), huge):
        adapter(x)
    assert all(tensor.isfinite().all() for tensor in adapter.model.state_dict().values())
    assert adapter(toys.TRAIN[0]).isfinite().all()


@pytest.mark.parametrize("method", ["rotta", "tribe"])
def test_a_model_trained_with_iabn_stays_iabn(method):
    """With statistics that stand still, the loss is that of the IABN model's own logits."""
    model, x = convert_to_iabn(source(), 0.1), STREAM[0]
    options = {"period": 16, "memory": 48} if method == "rotta" else {"margin": 1.0}
    adapter = ofu.Online(model, method, momentum=0.0, augment=False, **options)
    adapter(x)
    logits, ages = model(x), torch.arange(16, 0, -1)
    losses = {"rotta": entropy(logits) * torch.sigmoid(-ages / 48), "tribe": -logits.log_softmax(1).amax(1)}
    assert adapter.signals["loss"] == pytest.approx(losses[method].mean().item(), rel=1e-4)


@pytest.mark.parametrize("method", ["roid", "rotta", "tribe"])
def test_inputs_that_are_not_images_need_augment_off(method):
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).eval(), torch.eye(4).repeat(16, 1)
    with pytest.raises(ofu.OfuError, match="augment=false"):
        ofu.Online(model, method)(x)
    adapter = ofu.Online(model, method, augment=False)
    assert not torch.equal(adapter(x), adapter(x))
