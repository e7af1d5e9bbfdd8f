"""Each label-shift method against its equations, worked in NumPy on an imbalanced, asymmetric case."""

import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import softmax
from torch import nn

import ofu
from ofu.estimators import FLHFTL, FTFWH, FTH, ROGD, Evidence
from ofu.maths import simplex
from ofu.methods.label_shift.rogd import difference_gradient

RNG = np.random.default_rng(0)
CENTRES = np.array([[2.0, 0.9, 0.0], [0.0, 1.5, 0.2], [1.0, 0.0, 2.5]])
Q0 = np.array([0.6, 0.3, 0.1])
Y = np.repeat([0, 1, 2], [60, 30, 10])
X = (CENTRES[Y] + RNG.normal(size=(100, 3))).astype(np.float32)
BATCHES = [
    (CENTRES[RNG.choice(3, 6, p=[0.1, 0.2, 0.7])] + RNG.normal(size=(6, 3))).astype(np.float32)
    for _ in range(12)
]
F = softmax(X.astype(float), 1)


def phi(logits, hard=False):
    f = softmax(logits.astype(float), 1)
    return np.eye(3)[f.argmax(1)] if hard else f


def confusion(hard=False):
    return np.stack([phi(X[k == Y], hard).mean(0) for k in range(3)], axis=1)


def estimates(hard=False):
    return [np.linalg.solve(confusion(hard), phi(batch, hard).mean(0)) for batch in BATCHES]


def nearest(v, floor=0.0):
    """The projection onto the simplex, by a general solver."""
    return minimize(
        lambda p: ((p - v) ** 2).sum(),
        np.full(len(v), 1 / len(v)),
        jac=lambda p: 2 * (p - v),
        bounds=[(floor, 1)] * len(v),
        constraints={"type": "eq", "fun": lambda p: p.sum() - 1},
        tol=1e-14,
    ).x


def online(method, model=None, **options):
    return ofu.Online(model or nn.Identity(), method, val=(X, Y), calibration="none", **options)


def marginals(method, **options):
    adapter = online(method, floor=0.0, **options)
    return [(adapter(batch), adapter.prior.numpy())[1] for batch in BATCHES]


def test_the_case_is_asymmetric():
    assert np.abs(confusion() - confusion().T).max() > 0.1
    assert min(s.min() for s in estimates()) < 0


@pytest.mark.parametrize("evidence", ["soft", "hard"])
def test_fth_projects_the_mean_estimate(evidence):
    s = estimates(evidence == "hard")
    expected = [nearest(np.mean(s[: t + 1], 0)) for t in range(len(s))]
    np.testing.assert_allclose(marginals("fth", evidence=evidence), expected, atol=1e-5)


def test_ftfwh_averages_its_window():
    s = estimates()
    expected = [nearest(np.mean(s[max(0, t - 2) : t + 1], 0)) for t in range(len(s))]
    np.testing.assert_allclose(marginals("ftfwh", window=3), expected, atol=1e-5)


def test_clipping_comes_before_the_mean():
    clipped = [s.clip(0) / s.clip(0).sum() for s in estimates()]
    np.testing.assert_allclose(marginals("fth", clip=True)[-1], np.mean(clipped, 0), atol=1e-5)


def test_the_prediction_uses_only_earlier_batches_and_the_floor():
    adapter = online("fth", floor=0.1)
    np.testing.assert_allclose(adapter(BATCHES[0]).softmax(1), phi(BATCHES[0]), atol=1e-6)
    weighted = phi(BATCHES[1]) * (0.9 * nearest(estimates()[0]) + 0.1 * Q0) / Q0
    np.testing.assert_allclose(adapter(BATCHES[1]).softmax(1), weighted / weighted.sum(1)[:, None], atol=1e-5)


def test_update_first_uses_the_current_batch():
    weighted = phi(BATCHES[0]) * (0.9 * nearest(estimates()[0]) + 0.1 * Q0) / Q0
    got = online("fth", floor=0.1, update_first=True)(BATCHES[0]).softmax(1)
    np.testing.assert_allclose(got, weighted / weighted.sum(1)[:, None], atol=1e-5)


def test_flhftl_follows_the_leading_history():
    experts, expected = {1: (Q0, [], 1.0)}, []
    for t, s in enumerate(estimates(), 1):
        # The expert born at step r·2^k lives for 3·2^(k+1) steps.
        experts = {j: e for j, e in experts.items() if t + 1 < j + 6 * (j & -j)}
        experts = {
            j: (np.mean([*seen, s], 0), [*seen, s], v * math.exp(-2 * ((mean - s) ** 2).sum()))
            for j, (mean, seen, v) in experts.items()
        }
        total = sum(v for *_, v in experts.values())
        mixed = sum(mean * v / total for mean, _, v in experts.values())
        experts = {j: (mean, seen, v / total * t / (t + 1)) for j, (mean, seen, v) in experts.items()}
        experts[t + 1] = (mixed, [], 1 / (t + 1))
        expected.append(nearest(mixed))
    assert len(experts) < len(BATCHES)
    np.testing.assert_allclose(marginals("flhftl", alpha=2.0), expected, atol=1e-5)


def class_errors(p, soft):
    g = F * p / Q0
    right = (g / g.sum(1)[:, None])[np.arange(len(Y)), Y] if soft else g.argmax(1) == Y
    return np.array([1 - right[k == Y].mean() for k in range(3)])


def surrogate_slope(p, s):
    steps = 1e-6 * np.eye(3)
    return np.array([s @ (class_errors(p + h, True) - class_errors(p - h, True)) / 2e-6 for h in steps])


def difference_slope(p, s):
    h = 0.1 / 3
    stencil = {1: 3 / 4, 2: -3 / 20, 3: 1 / 60}
    rise = [
        sum(
            c * s @ (class_errors(p + m * e, False) - class_errors(p - m * e, False))
            for m, c in stencil.items()
        )
        for e in h * np.eye(3)
    ]
    return np.array(rise) / h


@pytest.mark.parametrize(
    ("gradient", "slope"), [("surrogate", surrogate_slope), ("differences", difference_slope)]
)
def test_rogd_descends_the_estimated_error(gradient, slope):
    p, expected = Q0, []
    for s in estimates():
        g = slope(p, s)
        p = nearest(p - 0.05 * g * min(1, 2 / np.linalg.norm(g - g.mean())), floor=0.1 / 3)
        expected.append(p)
    assert np.abs(p - Q0).max() > 0.05
    np.testing.assert_allclose(
        marginals("rogd", lr=0.05, lipschitz=2.0, gradient=gradient), expected, atol=1e-4
    )


@pytest.mark.parametrize("seed", range(5))
def test_differences_equal_a_direct_count_of_errors(seed):
    rng = np.random.default_rng(seed)
    p, s = 0.1 + 0.7 * rng.dirichlet([1, 1, 1]), rng.normal(size=3)
    weights = (s / np.bincount(Y))[Y]
    got = difference_gradient(*map(torch.from_numpy, (p, F / Q0, Y, weights)))
    np.testing.assert_allclose(got, difference_slope(p, s), atol=1e-9)


HEAD = np.array([[1.0, 0.1, 0.0, 0.2], [0.0, 1.0, 0.0, 0.0], [0.1, 0.0, 1.0, -0.3]])
DESIGN = np.column_stack([X, np.ones(len(X))])


def linear():
    model = nn.Sequential(nn.Linear(3, 3))
    model.load_state_dict({"0.weight": torch.tensor(HEAD[:, :3]), "0.bias": torch.tensor(HEAD[:, 3])})
    return model


@pytest.mark.parametrize("method", ["uogd", "atlas"])
def test_online_heads_descend_the_reweighted_risk(method):
    horizon, radius = 20, 2 * np.linalg.norm(HEAD)
    f = softmax(DESIGN @ HEAD.T, 1)
    matrix = np.stack([f[k == Y].mean(0) for k in range(3)], axis=1)
    bound = max(np.linalg.norm(np.outer(p - np.eye(3)[y], x)) for p, y, x in zip(f, Y, DESIGN, strict=True))
    rates = [radius / (bound * math.sqrt(horizon))]
    if method == "atlas":
        least = radius * np.linalg.svd(matrix)[1].min() / (2 * bound * math.sqrt(3 * horizon))
        rates = [least * 2**i for i in range(1 + math.ceil(math.log2(1 + 2 * horizon) / 2))]
    heads, risks = [HEAD] * len(rates), np.zeros(len(rates))
    adapter = online(method, linear(), horizon=horizon)
    for batch in BATCHES:
        design = np.column_stack([batch, np.ones(len(batch))])
        mixture = np.tensordot(softmax(-2 * math.sqrt(math.log(len(rates)) / horizon) * risks), heads, 1)
        np.testing.assert_allclose(adapter(batch), design @ mixture.T, atol=2e-4)
        s = np.linalg.solve(matrix, softmax(design @ HEAD.T, 1).mean(0)).clip(0)
        for i, rate in enumerate(rates):
            head = torch.tensor(heads[i], requires_grad=True)
            losses = nn.functional.cross_entropy(
                torch.tensor(DESIGN) @ head.T, torch.tensor(Y), reduction="none"
            )
            risk = sum(s[k] * losses[k == Y].mean() for k in range(3))
            risks[i] += risk.item()
            moved = heads[i] - rate * torch.autograd.grad(risk, head)[0].numpy()
            heads[i] = moved * min(1, radius / np.linalg.norm(moved))
    assert np.abs(mixture - HEAD).max() > 0.2


@pytest.mark.parametrize("seed", range(25))
def test_projection_is_the_nearest_point(seed):
    rng = np.random.default_rng(seed)
    classes = int(rng.integers(2, 12))
    v, floor = rng.normal(size=classes) * rng.choice([0.01, 1, 3]), rng.choice([0, 0.5 / classes])
    p = simplex.project(torch.from_numpy(v), floor)
    np.testing.assert_allclose(p, nearest(v, floor), atol=1e-6)
    torch.testing.assert_close(simplex.project(p, floor), p)


def drive(estimator, prior, stream):
    estimator.start(prior, 100)
    if estimator.uses_examples:
        labels = torch.arange(4 * len(prior)) % len(prior)
        estimator.fit((torch.eye(len(prior))[labels] * 2).softmax(1).double(), labels)
    for s in stream:
        estimator.observe(Evidence(torch.zeros(4, len(prior)), s))
    return estimator.marginal


@pytest.mark.parametrize("kind", [FTH, FTFWH, FLHFTL, ROGD])
@pytest.mark.parametrize("seed", range(5))
def test_renaming_the_classes_renames_the_estimate(kind, seed):
    draw = torch.Generator().manual_seed(seed)
    classes = 2 + 3 * seed
    prior = torch.rand(classes, generator=draw).double().softmax(0)
    stream = 3 * torch.randn(40, classes, generator=draw).double()
    stream += (1 - stream.sum(1, keepdim=True)) / classes
    order = torch.randperm(classes, generator=draw)
    marginal = drive(kind(), prior, stream)
    assert float(marginal.sum()) == pytest.approx(1)
    torch.testing.assert_close(
        drive(kind(), prior[order], stream[:, order]), marginal[order], atol=1e-3, rtol=0
    )


def test_flhftl_keeps_logarithmically_many_experts_and_still_follows_a_jump():
    before, after = torch.eye(2).double()
    estimator = FLHFTL()
    marginal = drive(estimator, (before + after) / 2, [before] * 2000 + [after] * 10)
    assert (estimator.weights > 0).sum() <= 3 * math.log2(2010) + 3
    assert marginal[1] > 0.9
