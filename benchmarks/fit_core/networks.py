"""Fitting the gate and the forecast to simulated moments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ofu.core import fitted
from ofu.core.fitted import Network

HIDDEN, BATCH = 24, 32
NOISE = 0.15
"""Added to the symptoms, since those of real streams will be somewhat off."""
HARM, TOLERATED = 150, 0.03
"""The price of the squared error beyond the frozen model's, past what chance would cause."""
MILD = 0.2
"""A shift under this size is best met as label shift alone."""
UNSEEN = 0.25
"""The chance that a shift of size 1 also causes `_unseen_errors`."""
GRAPH = (
    "disagreement",
    "fitted disagreement",
    "neighbours in time",
    "persistence",
    "added disagreement",
    "discriminant's loss on val",
)


class Group(NamedTuple):
    """The streams with one number of classes. The second axis of each tensor but `sizes` is the moment."""

    sizes: Tensor
    symptoms: Tensor
    terms: Tensor
    labels: Tensor
    remembered_terms: Tensor
    remembered_labels: Tensor


def grouped(examples: list[Any]) -> tuple[list[str], list[Group]]:
    names = sorted({name for _, moments in examples for moment in moments for name in moment[0]})
    by_classes: dict[int, list[list[Tensor]]] = {}
    for size, moments in examples:
        symptoms = torch.tensor(
            [[moment[0].get(name, 0.0) for name in names] for moment in moments]
        ).nan_to_num()
        columns = [torch.stack(column) for column in zip(*(moment[1:] for moment in moments), strict=True)]
        by_classes.setdefault(columns[0].shape[2], []).append([torch.tensor(size), symptoms, *columns])
    return names, [Group(*map(torch.stack, zip(*rows, strict=True))) for rows in by_classes.values()]


def _trained(
    inputs: list[str], bias: list[float], batches: list[Any], loss: Callable[[Network, Any], Tensor]
) -> Network:
    hidden = torch.randn(HIDDEN, len(inputs) + 1) / (3 * len(inputs)) ** 0.5
    output = F.pad(torch.tensor(bias)[:, None], (HIDDEN, 0))
    optimiser = torch.optim.AdamW(
        [hidden.requires_grad_(), output.requires_grad_()], weight_decay=0.05, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.02, total_steps=len(batches), pct_start=0.1)
    for place in torch.randperm(len(batches)).tolist():
        optimiser.zero_grad()
        kept = F.pad(F.dropout(torch.ones(HIDDEN), 0.1), (0, 1), value=1)
        loss(Network(inputs, hidden, output * kept), batches[place]).backward()
        optimiser.step()
        schedule.step()
    return Network(inputs, hidden.detach(), output.detach())


def averaged(members: list[Network]) -> Network:
    """One wider network that gives the mean of their outputs."""
    outputs = torch.stack([member.output for member in members]) / len(members)
    output = torch.cat([*outputs[..., :-1], outputs[..., -1:].sum(0)], 1)
    return Network(members[0].inputs, torch.cat([member.hidden for member in members]), output)


def _scores(weights: Tensor, terms: Tensor) -> Tensor:
    return (weights[:, :, None] @ terms.flatten(3).float()).view(terms[:, :, 0].shape)


def _noisy(symptoms: Tensor) -> Tensor:
    """Both moments of a stream get the same noise, and a symptom that was not measured gets none."""
    return symptoms + NOISE * torch.randn_like(symptoms[:, :1]) * (symptoms != 0)


def fit_gate(names: list[str], groups: list[Group], epochs: int) -> Network:
    """The loss is a stream's soft error, as a share of the frozen model's, and its harm."""

    def loss(network: Network, batch: tuple[Group, Tensor]) -> Tensor:
        sizes, symptoms, terms, labels = (column[batch[1]] for column in batch[0][:4])
        outputs, labels = network(_noisy(symptoms)), labels[:, :, None]
        weights, factor = fitted.gate_weights(outputs, hedge=0)
        scores, frozen = _scores(weights, terms), terms[:, :, 1].float()
        own, before = (1 - (3 * z).softmax(2).gather(2, labels).mean((1, 2, 3)) for z in (scores, frozen))
        surprise, calibrated = (
            -z.log_softmax(2).gather(2, labels).mean((1, 2, 3))
            for z in (scores, factor[..., None] * scores.detach())
        )
        cost = own + 0.3 * (surprise + calibrated)
        harm = HARM * (own - before - TOLERATED).relu().square()
        unshifted = F.binary_cross_entropy_with_logits(
            outputs[..., -2], (sizes < MILD).float()[:, None].expand(-1, 2), reduction="none"
        )
        return (cost / (before + 0.05) + harm + 0.3 * unshifted.mean(1)).sum() / BATCH

    batches = [
        (group, rows)
        for _ in range(epochs)
        for group in groups
        for rows in torch.randperm(len(group.sizes)).split(BATCH)
    ]
    bias = [1.0, *[0.0] * 4, -2.0, -1.0, -1.0, 0.0, 0.0, -1.0, 0.0]
    return _trained(names, bias, batches, loss)


def _unseen_errors(sizes: Tensor) -> Tensor:
    """The share of right answers lost to what no input shows, such as a class that changes its meaning."""
    happens = torch.rand_like(sizes) < UNSEEN * sizes
    return (happens * sizes * torch.rand_like(sizes)).clamp_max(0.9)[:, None, None]


def fit_forecast(names: list[str], groups: list[Group], gate: Network, epochs: int) -> Network:
    """By maximum likelihood, for the answers of the blend, of the frozen model and of plain reweighting."""
    columns, rows = [place for place, name in enumerate(names) if name not in GRAPH], []
    count = groups[0].remembered_labels.shape[2]
    for group in groups:
        weights, factor = fitted.gate_weights(
            gate(group.symptoms[..., [names.index(name) for name in gate.inputs]])
        )
        for blended, own in (
            (1, factor * weights),
            (1, factor * weights),
            (0, fitted.UNADAPTED),
            (0, fitted.BAYES),
        ):
            confidence, answers = _scores(own.expand_as(weights), group.remembered_terms).softmax(2).max(2)
            odds = confidence.mean(2, keepdim=True).logit(0.003)
            accuracy = ((answers == group.remembered_labels).sum(2, keepdim=True) + 0.5) / (count + 1)
            accuracy = accuracy * (1 - _unseen_errors(group.sizes))
            inputs = group.symptoms[..., columns], odds / 2 - 1, torch.full_like(odds, blended)
            parts = (*inputs, accuracy.logit() - odds, odds)
            rows.append(torch.cat(parts, 2))
    table = torch.cat(rows)

    def loss(network: Network, chosen: Tensor) -> Tensor:
        inputs, gap, odds = table[chosen, :, :-2], table[chosen, :, -2], table[chosen, :, -1]
        offset, spread = fitted.forecast_moments(
            network(torch.cat([_noisy(inputs[..., :-2]), inputs[..., -2:]], 2))
        )
        # The luck of so few rows. Taken from their own accuracy alone, it would discount the lucky ones.
        expected = (odds + (offset.detach() + gap) / 2).sigmoid()
        variance = spread.square() + 1 / (count * expected * (1 - expected) + 0.5)
        return (2.5 * ((gap - offset).square() / variance / 4).log1p() + variance.log() / 2).mean()

    batches = [chosen for _ in range(epochs) for chosen in torch.randperm(len(table)).split(8 * BATCH)]
    return _trained(
        [*(names[place] for place in columns), "confidence", "blended"], [0.0, -1.0], batches, loss
    )
