"""With no `val`, `auto` cannot tell a lasting skew from a bias, and must not act on either guess."""

import numpy as np
import pytest
import torch

import clusters
import ofu
from ofu.core import blend


def shares(logits):
    return logits.argmax(1).bincount(minlength=clusters.CLASSES) / len(logits)


def test_unsure_answers_move_toward_the_shares_of_the_scores_and_sure_ones_stay():
    x, labels = clusters.sample(1000, 0, (6, 2, 1, 1), signal=0.4)
    scores = x[:, : clusters.CLASSES]
    leaning, sure = scores + torch.tensor([1.0, 0, 0, 0]), 10 * torch.eye(clusters.CLASSES)[labels]
    kept = leaning + blend.keeping_shares(leaning, scores)
    before, after = ((shares(logits) - shares(scores)).abs().max() for logits in (leaning, kept))
    assert before > 0.2 and after < before / 3
    assert torch.equal((sure + blend.keeping_shares(sure, scores)).argmax(1), labels)


@pytest.mark.parametrize("prior", [(12, 4, 2, 2), (17, 1, 1, 1)])
def test_the_mix_of_training_is_not_applied_a_second_time(prior):
    """The model is Bayes-optimal for these streams, so there is nothing to gain."""
    model, losses = clusters.model(), []
    model.load_state_dict({"0.weight": 0.6 * clusters.MEANS, "0.bias": torch.tensor(prior).log()})
    for seed in range(6):
        stream = clusters.sample(1000, seed, prior, signal=0.6)
        answers = model(stream[0]), clusters.play(ofu.Online(model), stream)
        losses.append(np.subtract(*(clusters.accuracy(logits, stream) for logits in answers)))
    assert np.mean(losses) < 0.02
