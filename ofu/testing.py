"""The promises that every method makes, as checks to run on your own."""

import copy
import functools
import io
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from warnings import catch_warnings

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from ofu.drivers.fleet import Fleet
from ofu.drivers.host.adaptation import make_callbacks
from ofu.drivers.online import Online
from ofu.engine.adapter import Adapter
from ofu.engine.export import ExportMismatch
from ofu.errors import OfuError, first_line
from ofu.maths.estimator import Estimator
from ofu.methods import Choice
from ofu.nn.network import copy_of
from ofu.nn.state import equal, weights_of
from ofu.seeding import seeded

__all__ = ["BrokenContract", "check_method"]


class BrokenContract(AssertionError):
    """A method breaks a promise. The message lists each one that it breaks."""


def check_method(
    method: Choice | Adapter | Callable[[], Any],
    model: nn.Module | None = None,
    batches: Sequence[Tensor] | None = None,
    **keywords: Any,
) -> None:
    """Run the contract suite on a method, and raise `BrokenContract` if it fails any part.

    A method must give finite logits for any batch, depend on nothing but its seed and its stream, learn
    nothing in `predict`, leave the caller's things alone, resume and reset exactly, keep its streams apart,
    work alike in a Trainer, and either export what it predicts or refuse to.

    Args:
        method: A registered name, an estimator, an adapter or a list of them, or a class or function that
            makes one. Objects are copied for each check.
        model: A classifier on the CPU. By default, a small convolutional network with BatchNorm.
        batches: A stream of at least four batches for `model`. By default, `val` in eight parts.
        **keywords: Those of `Online`. For the default model, `val` and `train` are supplied.

    Examples:
        >>> import ofu
        >>> class MovingAverage(ofu.estimators.Estimator):
        ...     def update(self, evidence):
        ...         self.marginal = self.marginal.lerp(evidence.estimate, 0.1)
        >>> ofu.testing.check_method(MovingAverage)
    """
    if model is None:
        model, source, stream = _small_problem()
        keywords, batches = source | keywords, stream if batches is None else batches
    if (
        batches is None
        and isinstance(val := keywords.get("val"), tuple | list)
        and isinstance(val[0], Tensor)
    ):
        batches = val[0].chunk(8)
    if batches is None or len(batches) < 4:
        raise OfuError("check_method needs batches=, a stream of at least four batches that the model takes.")
    subject, failures = _Subject(method, model, list(batches), keywords), []
    subject.online()  # A mistake in the arguments is no breach of the contract.
    for check in CHECKS:
        try:
            with catch_warnings(action="ignore"):
                check(subject)
        except Exception as error:  # The method under test may raise anything.
            cause = first_line(error) if type(error) is AssertionError else f"{type(error).__name__}: {error}"
            failures.append((f"- {check.__doc__} {cause}", error))
    if failures:
        raise BrokenContract("\n".join(["Broken promises:", *(text for text, _ in failures)])) from failures[
            0
        ][1]


@dataclass
class _Subject:
    method: Any
    model: nn.Module
    batches: list[Tensor]
    keywords: dict[str, Any]

    def choice(self) -> Choice:
        """The method, as new objects."""
        is_maker = callable(self.method) and not isinstance(self.method, Adapter | Estimator)
        made = self.method() if is_maker else copy.deepcopy(self.method)
        return [made] if isinstance(made, Adapter) else made

    def online(self) -> Online:
        return Online(self.model, self.choice(), **self.keywords)

    def halfway(self) -> Online:
        adapter = self.online()
        _feed(adapter, self.batches[: len(self.batches) // 2])
        return adapter

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        return _feed(self.online(), self.batches)

    def check_rest(self, adapter: Online, advice: str) -> None:
        half = len(self.batches) // 2
        _check_same(_feed(adapter, self.batches[half:]), self.expected[half:], advice)


def _feed(predict: Callable[[Tensor], Tensor], batches: Sequence[Tensor]) -> list[Tensor]:
    return [predict(x.clone()) for x in batches]


def _require(condition: object, advice: str) -> None:
    if not condition:
        raise AssertionError(advice)


def _check_same(found: Sequence[Tensor], wanted: Sequence[Tensor], advice: str) -> None:
    pairs = zip(found, wanted, strict=True)
    _require(all(torch.allclose(a, b, rtol=1e-5, atol=1e-5) for a, b in pairs), advice)


def _takes_any_batch(subject: _Subject) -> None:
    """It gives finite logits for batches of any size."""
    adapter, first = subject.online(), subject.batches[0]
    for x in (first[:0], first[:1], *subject.batches, first[:1], first[:0]):
        _require(adapter(x.clone()).softmax(1).isfinite().all(), f"A batch of {len(x)} gave NaN or infinity.")
    prior = adapter.prior
    _require(prior.min() >= 0 and abs(float(prior.sum()) - 1) < 1e-4, "`prior` is no distribution.")


def _repeats(subject: _Subject) -> None:
    """Its results depend only on its seed and its stream."""
    _check_same(_feed(subject.online(), subject.batches), subject.expected, "Draw from `context.draw`.")


def _leaves_the_caller_alone(subject: _Subject) -> None:
    """It leaves the caller's model, inputs and random numbers alone."""
    weights, random = copy.deepcopy(weights_of(subject.model)), torch.get_rng_state()
    adapter, buffers, outputs = subject.online(), [x.clone() for x in subject.batches], []
    for buffer, x in zip(buffers, subject.batches, strict=True):
        outputs.append(adapter(buffer))
        _require(torch.equal(buffer, x), "It changes `step.inputs` in place.")
        buffer.zero_()
    _require(equal(weights, weights_of(subject.model)), "It changes the model that it was given.")
    _require(torch.equal(random, torch.get_rng_state()), "Draw from `context.draw`.")
    _check_same(
        outputs, subject.expected, "Clone the inputs that it keeps, since callers reuse their memory."
    )


def _predicts_without_learning(subject: _Subject) -> None:
    """`predict` changes no state, in one thread or in several."""
    adapter, advice = subject.halfway(), "Change state only in `observe`, `learn` and `refit`."
    alone = _feed(adapter.predict, subject.batches)
    with ThreadPoolExecutor(4) as threads:
        _check_same(list(threads.map(adapter.predict, subject.batches)), alone, advice)
    subject.check_rest(adapter, advice)


def _ignores_bad_rows(subject: _Subject) -> None:
    """A row of NaN is as if it were absent."""
    if subject.batches[0].is_floating_point() and "check_finite" not in subject.keywords:
        adapter = subject.online()
        outputs = [adapter(torch.cat([x[:1] * torch.nan, x]))[1:] for x in subject.batches]
        _check_same(outputs, subject.expected, "Other rows or later batches changed.")


def _resumes(subject: _Subject) -> None:
    """A saved state resumes exactly."""
    file, resumed = io.BytesIO(), subject.online()
    torch.save(subject.halfway().state_dict(), file)
    file.seek(0)
    resumed.load_state_dict(torch.load(file, weights_only=True))
    subject.check_rest(resumed, "Name all state in `stateful`, or in an estimator's buffers.")


def _resets(subject: _Subject) -> None:
    """`reset` makes it new."""
    adapter = subject.halfway()
    adapter.reset()
    advice = "Create all state in `start`, and set `changes_weights` if it writes to the model."
    _check_same(_feed(adapter, subject.batches), subject.expected, advice)


def _keeps_streams_apart(subject: _Subject) -> None:
    """The streams of a fleet do not affect one another."""
    fleet, outputs = Fleet(subject.model, subject.choice(), **subject.keywords), []
    for x, other in zip(subject.batches, reversed(subject.batches), strict=True):
        fleet["other"](other.clone())
        outputs.append(fleet["own"](x.clone()))
    advice = "Keep no state in the class, and set `changes_weights` if it writes to the model."
    _check_same(outputs, subject.expected, advice)


class _Host(LightningModule):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Any:
        return self.model(x)


def _hooks(model: nn.Module) -> list[tuple[int, int, bool]]:
    return [(len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m)) for m in model.modules()]


def _works_in_a_trainer(subject: _Subject) -> None:
    """It learns alike in a Trainer, and leaves no hook behind there."""
    keywords = {
        k: v for k, v in subject.keywords.items() if k not in ("precision", "device", "channels_last")
    }
    host, callbacks = _Host(copy_of(subject.model)), make_callbacks(subject.choice(), **keywords)
    before, batches = _hooks(host), (x.clone() for x in subject.batches)
    quiet: dict[str, Any] = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
    Trainer(accelerator="cpu", devices=1, callbacks=callbacks, **quiet).predict(host, batches)
    _require(_hooks(host) == before, "Add hooks in `install`, with their removal in `undo`.")
    adapter = subject.online()
    _feed(adapter, subject.batches)
    adaptation: Any = callbacks[0]
    _require(torch.allclose(adaptation.prior, adapter.prior, atol=5e-3), "Its `prior` differs from Online's.")


def _exports(subject: _Subject) -> None:
    """It exports what it predicts, or refuses to."""
    adapter = subject.halfway()
    try:
        adapter.export()
    except ExportMismatch:
        raise
    except OfuError:
        pass
    subject.check_rest(adapter, "Change only the network that `export` is given.")


CHECKS = (
    _takes_any_batch,
    _repeats,
    _leaves_the_caller_alone,
    _predicts_without_learning,
    _ignores_bad_rows,
    _resumes,
    _resets,
    _keeps_streams_apart,
    _works_in_a_trainer,
    _exports,
)


@functools.cache
def _small_problem() -> tuple[nn.Module, dict[str, Any], list[Tensor]]:
    """A model of three tints under noise, its source data, and a skewed stream that fades half-way."""

    def images(labels: Tensor) -> tuple[Tensor, Tensor]:
        haze = 0.2 * torch.rand(len(labels), 3, 1, 1) + 0.2 * torch.linspace(0, 1, 8)[:, None]
        return 0.4 * torch.rand(len(labels), 3, 8, 8) + haze + 0.15 * F.one_hot(labels, 3)[
            ..., None, None
        ], labels

    with seeded("contract"), torch.inference_mode(False), torch.enable_grad():
        blocks = [(nn.Conv2d(a, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()) for a in (3, 8)]
        model = nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(32, 3))
        optimiser = torch.optim.Adam(model.parameters(), 0.02)
        for x, y in (images(torch.arange(48) % 3) for _ in range(40)):
            F.cross_entropy(model(x), y).backward()
            optimiser.step()
            optimiser.zero_grad()
        source = {part: images(torch.arange(120) % 3) for part in ("val", "train")}
        stream, _ = images(torch.multinomial(torch.tensor([0.7, 0.2, 0.1]), 128, replacement=True))
    return model.eval(), source, list(torch.cat([stream[:48], 0.6 * stream[48:] + 0.3]).split(16))
