"""What the core would see at two moments of each simulated stream, and what the right answers were."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.fit_core.worlds import Outputs, World
from ofu.core import blend, runs
from ofu.core.fitted import UNADAPTED, Network, gate_weights
from ofu.core.heads import softmax
from ofu.core.reference import Reference
from ofu.core.symptoms import Symptoms
from ofu.engine.records import recording
from ofu.maths.calibration import Calibration
from ofu.maths.estimator import Evidence
from ofu.methods.label_shift.likelihood import LikelihoodTracker

MEMORY, FLOOR = 1024, 0.01
"""As in `auto`."""
ROWS, REMEMBERED = 128, 128
STRETCH = 384
"""A fit is judged on this many rows before it too, since the class mix wins and loses by turns."""


class Moment(NamedTuple):
    """One fit. The terms are (terms, K, rows), and those of the remembered rows lack what moves with time."""

    symptoms: Symptoms
    terms: Tensor
    labels: Tensor
    remembered_terms: Tensor
    remembered_labels: Tensor


def moments(
    stream: Outputs, reference: Reference | None, batch: int, gate: Network | None
) -> Iterator[Moment]:
    """The tracker is given the heads as `gate` blends them, or with None the calibrated scores."""
    features, logits, labels = stream
    classes = logits.shape[1]
    prior = reference.prior if reference else torch.full((classes,), 1 / classes)
    calibration = reference.calibration if reference else Calibration(torch.ones(()), torch.zeros(classes))
    scores, ends = calibration(logits), [0]
    for end in range(batch, len(labels) + 1, batch):
        fitted, since = logits[max(0, ends[-1] - MEMORY) : ends[-1]], logits[ends[-1] : end]
        ends += [end] if blend.is_due(blend.tally(fitted), blend.tally(since), min(end, MEMORY)) else []
    for place in (1 + torch.randperm(len(ends) - 1)[:2]).tolist():
        end, first = ends[place], max(0, ends[place] - MEMORY)
        stop = min([*ends[place + 1 :], len(labels) + batch]) - batch
        heads, symptoms = blend.evidence(
            features[first:end], scores[first:end], prior, calibration.bias, reference
        )
        of_heads = heads(features[first:stop], scores[first:stop])
        weights = (UNADAPTED if gate is None else torch.mul(*gate_weights(gate.on(symptoms))))[
            : len(of_heads)
        ]
        probabilities = softmax(
            torch.tensordot(weights, of_heads, 1) + blend.prior_lost(weights, prior, calibration.bias)
        )
        terms = torch.cat([of_heads, _moving_terms(probabilities, end - first, batch, prior.double())])
        terms[-2:] *= blend.independence(symptoms)
        begin = max(0, end - first - STRETCH)
        own, old = begin + _some(stop - first - begin, ROWS), _some(end - first, REMEMBERED)
        still = terms[:, old]
        still[-2] = terms[-2, -1]
        yield Moment(
            symptoms, _stored(terms[:, own]), labels[first + own], _stored(still), labels[first + old]
        )


def _moving_terms(probabilities: Tensor, fitted: int, batch: int, prior: Tensor) -> Tensor:
    """The terms after the heads. Those that move are 0 before the last `STRETCH` of the `fitted` rows."""
    tracker, lasting, start = LikelihoodTracker(), prior, 0
    tracker.start(prior, 1000)
    terms, votes = torch.zeros(4, *probabilities.shape), runs.lasting_mix(probabilities[:fitted])
    terms[1] = runs.scale(len(prior)) * votes
    while start < len(probabilities):
        # Far from the rows that count, larger batches do as well and are quicker.
        stop = start + (128 if fitted - start > STRETCH + 128 else batch)
        part = probabilities[start:stop].double()
        with recording():  # The update then reuses the work of `peek`.
            if stop >= fitted - STRETCH:
                around = probabilities[max(0, start - runs.REACH) : stop]
                terms[0, start:stop] = runs.log_ratios(runs.excess(around, len(part), votes)[0])
                terms[-2, start:stop] = (lasting / prior).log()
                terms[-1, start:stop] = (tracker.peek(part).lerp(prior, FLOOR) / lasting).log()
            tracker.observe(Evidence(part, part.mean(0)))
        lasting, start = (
            lasting.lerp(tracker.marginal.lerp(prior, FLOOR), len(part) / min(stop, MEMORY)),
            stop,
        )
    return terms


def _some(total: int, count: int) -> Tensor:
    return torch.randperm(total).repeat(math.ceil(count / total))[:count]


def _stored(terms: Tensor) -> Tensor:
    return (terms - terms.mean(2, keepdim=True)).clamp(-200, 200).mT.half()


def examples_of(seed: int, gate: Network | None) -> list[tuple[float, list[Moment]]]:
    """For each of a world's streams, the size of its shift and its moments. Some lack `val`, or features."""
    torch.manual_seed(seed)
    world = World(seed)
    val, references, found = world.val(), {}, []
    counts = val.labels.bincount(minlength=world.classes).double()
    counts = counts.where(counts > 0, counts.sum() / (counts > 0).sum())
    for stream, size in world.streams(5):
        form = world.rng.choice(["whole", "no val", "scores alone"], p=[0.8, 0.12, 0.08])
        if form == "no val":
            stream = stream._replace(logits=stream.logits * math.exp(world.rng.uniform(-0.3, 0.7)))
        elif form not in references:
            seen = val.features if form == "whole" else val.logits
            fields = Reference.fit(seen, val.logits, val.labels, counts / counts.sum())
            references[form] = Reference.placed(fields, torch.device("cpu"))
        stream = stream._replace(features=stream.logits) if form == "scores alone" else stream
        found.append(
            (
                size,
                [
                    tuple(m)
                    for m in moments(stream, references.get(form), int(world.rng.choice([16, 32, 32])), gate)
                ],
            )
        )
    return found
