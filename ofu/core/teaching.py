"""Learning from late labels: a temperature and a residual on a method's logits.

The residual is the mode of a Gaussian process classifier (Rasmussen and Williams, 2006, chapter 3) whose
prior mean is the method's own logits. Its kernel is a sum of two. One compares features, and mends the head
where similar images were wrong. The other compares times, and stands for an error in the class mix of the
moment, which would otherwise be blamed on the head.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ofu.core.graph import principal_axes
from ofu.core.review import similarity
from ofu.core.rows import Rows, fold, lengthen, pack, unpack
from ofu.core.sampling import effective
from ofu.maths.simplex import clip

AMPLITUDE = 24.0
"""The prior variance of the residual at an image, in squared logits."""
AXES = 32
"""Labelled images are compared with others along this many principal axes."""
MIX_AMPLITUDE = 12.0
"""The prior variance of the error in the log of a class mix that keeps changing."""
MIX_SPAN = 100
"""The number of images over which such an error lasts."""
WRONG_LABELS = 0.2
"""A label is taken to be a random class with this probability."""
TEMPERATURES = torch.linspace(-0.4, 2.0, 13, dtype=torch.float32).exp()
TAUGHT_CLASSES = 100
"""Of more classes than this, those that the labels say most about get a residual."""
STRENGTHS = torch.tensor([0, 0.25, 0.5, 0.75, 1, 1.5, 2], dtype=torch.float32)
"""The factors on the residual among which held-out labels choose."""
FOLDS, LEAST_TO_HOLD_OUT = 3, 8
ITERATIONS = 10
TRUSTING = 2


class Taught(nn.Module):
    """Adds to a method's logits what labels have taught. `signs` are those that fold the features."""

    signs: Tensor | None
    temperature: Tensor
    centre: Tensor
    axes: Tensor
    anchors: Tensor
    weights: Tensor
    bias: Tensor
    columns: Tensor

    def __init__(self, taught: Rows, signs: Tensor | None) -> None:
        super().__init__()
        self.register_buffer("signs", signs)
        for name, value in taught.items():
            self.register_buffer(name, value.clone())

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        units = _directions(fold(features.float(), self.signs), self.centre, self.axes)
        residual = similarity(units, F.normalize(self.anchors.float(), dim=1)) @ self.weights + self.bias
        return logits / self.temperature + residual.index_select(1, self.columns)


def _directions(features: Tensor, centre: Tensor, axes: Tensor) -> Tensor:
    return F.normalize((features - centre) @ axes, dim=1)


def teach(examples: Rows, recent: Rows, classes: int, now: int) -> Rows:
    """The buffers of `Taught`, from labelled `examples` and the `recent` images of the same epoch."""
    centre, axes, variances, _ = principal_axes(unpack(recent), AXES)
    # The floor keeps an axis along which these images happen not to vary.
    axes = axes * (variances / variances.max().clamp_min(1e-30) + 1e-4) ** 0.25
    anchors = pack(_directions(unpack(examples), centre, axes))["features"]
    units = F.normalize(anchors.float(), dim=1)
    logits, labels = lengthen(examples, "proposed", classes), examples["label"].long()
    temperature = _temperature(logits, labels)
    logits, given, columns = _condensed(logits / temperature, labels)
    alike, unsteady = similarity(units, units), _unsteadiness(recent, classes)
    # Flattened logits are easily overturned, so the residual shrinks with them.
    amplitude = AMPLITUDE / temperature * _locality(alike, logits.softmax(1), given)
    # While the mix moves, a lean of all images toward one class does not last, and is left to the times.
    common = unsteady * alike.sum(0) / alike.sum()
    local = amplitude * (alike - alike.sum(1, keepdim=True) * common)
    age = (now - examples["position"]).float() / MIX_SPAN
    mix_amplitude = MIX_AMPLITUDE / temperature * unsteady**2
    kernel = local + mix_amplitude * (-(age[:, None] - age).abs()).exp()
    weights = mode(kernel, logits, given)
    return {
        "temperature": temperature,
        "centre": centre,
        "axes": axes,
        "anchors": anchors,
        "weights": earned(kernel, local, logits, given) * amplitude * (weights - common @ weights),
        "bias": mix_amplitude * (-age).exp() @ weights,
        "columns": columns,
    }


def fade(taught: Rows, images: int) -> Rows:
    """What was taught, after some more images: the class mix of the moment has moved on."""
    return taught | {"bias": taught["bias"] * torch.tensor(-images / MIX_SPAN).exp()} if taught else taught


def mix_error(examples: Rows, classes: int, now: int, span: int) -> Tensor:
    """(K,): how much more often each class was the label than the method expected, in about `span` images.

    An example counts in inverse proportion to its chance of being chosen, and few examples count for little.
    """
    surprise = F.one_hot(examples["label"].long(), classes) - lengthen(examples, "proposed", classes).exp()
    weights = effective(1 / examples["priority"]) * ((examples["position"] - now) / span).exp()
    return weights @ surprise / (weights.sum() + 10)


def _temperature(logits: Tensor, labels: Tensor) -> Tensor:
    """The posterior mean, on a log scale. `review` chooses by what it sees, so its choice biases nothing."""
    chances = [(logits / t).softmax(1).gather(1, labels[:, None])[:, 0] for t in TEMPERATURES]
    likelihood = (0.95 * torch.stack(chances) + 0.05 / logits.shape[1]).log().sum(1)
    return ((likelihood - 2 * TEMPERATURES.log() ** 2).softmax(0) @ TEMPERATURES.log()).exp()


def _condensed(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, one-hot labels and each class's column. Classes past `TAUGHT_CLASSES` share the last one."""
    classes = logits.shape[1]
    columns = torch.arange(classes)
    if classes > TAUGHT_CLASSES:
        probabilities = logits.softmax(1)
        chosen = (F.one_hot(labels, classes) - probabilities).abs().sum(0).topk(TAUGHT_CLASSES).indices
        columns = torch.full((classes,), TAUGHT_CLASSES).index_put_((chosen,), torch.arange(TAUGHT_CLASSES))
        totals = torch.zeros(len(logits), TAUGHT_CLASSES + 1).index_add_(1, columns, probabilities)
        logits = totals.clamp_min(1e-30).log()
    return logits, F.one_hot(columns[labels], logits.shape[1]).float(), columns


def _locality(alike: Tensor, predicted: Tensor, given: Tensor) -> float:
    """From 0 to 2, by the evidence that similar images are wrong in the same way, from a score test."""
    alike, surprise, squares = alike - alike.diag().diag(), given - predicted, predicted.square()
    overlap = predicted @ predicted.T
    # The inner products of the rows' covariance matrices, diag(p) − p pᵀ.
    noise = overlap - predicted @ squares.T - squares @ predicted.T + overlap.square()
    score = (alike * (surprise @ surprise.T)).sum() / (2 * (alike.square() * noise).sum() + 4e-3).sqrt()
    return float(2 * torch.sigmoid(1.5 * (score - 1)))


def earned(kernel: Tensor, local: Tensor, logits: Tensor, given: Tensor) -> float:
    """The factor on the residual of `local`, the features' part of `kernel`, that held-out labels support.

    The rows are in the stream's order, and each stretch is predicted from the others. So what holds only for
    neighbours in time, such as one patient's cells, earns nothing. The result is a posterior mean about 1.
    """
    if len(logits) < LEAST_TO_HOLD_OUT:
        return 1.0
    folds, belief = torch.arange(len(logits)) * FOLDS // len(logits), -2 * (STRENGTHS - 1).abs()
    for number in range(FOLDS):
        held, rest = folds == number, folds != number
        residual = local[held][:, rest] @ mode(kernel[rest][:, rest], logits[rest], given[rest])
        chances = ((logits[held] + STRENGTHS[:, None, None] * residual).softmax(2) * given[held]).sum(2)
        belief = belief + (0.9 * chances + 0.1 / given.shape[1]).log().sum(1)
    return float(belief.softmax(0) @ STRENGTHS)


def _unsteadiness(recent: Rows, classes: int, block: int = 32) -> float:
    """From 0 to 1: by how much the predicted class mix varies more than chance. A short stream gets 1."""
    predicted = recent["proposed_classes"][:, 0].long()
    predicted = predicted[len(predicted) % block :].view(-1, block)
    if len(predicted) < 8:
        return 1.0
    mixes = torch.zeros(len(predicted), classes).scatter_add_(
        1, predicted, torch.full(predicted.shape, 1 / block)
    )
    by_chance = (1 - mixes.mean(0).square().sum()) / block
    excess = (1 - by_chance / mixes.var(0).sum().clamp_min(1e-9)).clamp(0, 1)
    return max(float(excess), 8 / len(predicted))


def mode(kernel: Tensor, logits: Tensor, given: Tensor) -> Tensor:
    """The weights w for which `logits + kernel @ w` is the posterior's mode.

    These are Newton's steps with one bound on the curvature for all of them. The first few trust every label,
    so that several labels which agree can overrule a confident method.
    """
    factor = torch.linalg.cholesky(torch.eye(len(kernel)) + 0.35 * kernel)
    weights, noisy = torch.zeros_like(logits), given * (1 - WRONG_LABELS) + WRONG_LABELS / given.shape[1]
    for iteration in range(ITERATIONS):
        predicted = (logits + kernel @ weights).softmax(1)
        target = given if iteration < TRUSTING else clip(predicted * noisy)
        weights += torch.cholesky_solve(target - predicted - weights, factor)
    return weights
